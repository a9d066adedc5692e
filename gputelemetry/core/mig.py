"""The share of a card's compute and memory that a MIG instance has."""

import re
from typing import NamedTuple

from gputelemetry.core.hardware import find_model

PROFILE = r"(?i)([1-7])g[._]([0-9]{1,3})gb"  # 3g.20gb: three compute slices and 20 GB. Python and polars both read it
# These cards have four compute slices, and all others seven. An A30 is also known by its profiles.
_FOUR_SLICES = re.compile(r"(?i)\bA30\b|RTX|1g[._]6gb|2g[._]12gb|4g[._]24gb")


class Share(NamedTuple):
    """A MIG instance's fractions of its card: of the multiprocessors, and of the memory and its bandwidth."""

    compute: float
    memory: float


def share_that_weighs(counter: str) -> str:
    """Name the field of `Share` that weighs an instance's counter in the value for its whole card."""
    return "memory" if counter == "dram_active" else "compute"


def share_of_slices(slices: int, card: str | None) -> Share:
    """Give the share of a MIG instance with so many compute slices. `card` is any text that names its model or profile.

    >>> share_of_slices(2, "NVIDIA A30"), share_of_slices(3, "NVIDIA A100").memory
    (Share(compute=0.5, memory=0.5), 0.5)
    """
    if _FOUR_SLICES.search(card or ""):
        return Share(slices / 4, slices / 4)
    # Memory comes in eighths, of which 3 and 7 slices get one more than their number.
    return Share(slices / 7, (slices + (slices in (3, 7))) / 8)


def share_of_profile(name: str | None, model: str | None = None) -> Share | None:
    """Give the share of the MIG profile that `name` contains, or None. A known `model` makes its memory exact.

    >>> share_of_profile("1g.10gb").memory, share_of_profile("1g.10gb", "A100-SXM4-40GB").memory
    (0.125, 0.25)
    """
    if not (profile := re.search(PROFILE, name or "")):
        return None
    share, card = share_of_slices(int(profile[1]), f"{name} {model or ''}"), find_model(model)
    return share._replace(memory=round(8 * 1024 * int(profile[2]) / card.hbm_mib) / 8) if card else share
