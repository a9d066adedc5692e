"""Keep some space in a file of no content, since a prune must write before it can delete, even on a full disk."""

import os
from contextlib import suppress
from pathlib import Path

from gputelemetry.files.output import give_access_of
from gputelemetry.store.state.manifest import MANIFEST, Manifest

RESERVE = "reserve"
_FOR_ANY_STORE = 600_000  # a few days of the history, which a small store writes again as it cuts its slice
_MOST_FOR_A_CUT = 1_500_000  # a larger store has whole slices that can go first
_PER_GPU = 3000  # its census, its last samples, and the sums of the job that holds it


def release(root: Path) -> None:
    (root / RESERVE).unlink(missing_ok=True)


def top_up(root: Path, manifest: Manifest, gpus: int) -> None:
    """Give the reserve the size that a prune needs, as far as there is room."""
    if not manifest.slices:
        return
    cut = min(2 * manifest.slices[0].bytes, _MOST_FOR_A_CUT)
    wanted = _FOR_ANY_STORE + cut + _PER_GPU * gpus + 2 * (root / MANIFEST).stat().st_size
    with suppress(OSError), (root / RESERVE).open("ab") as reserve:
        give_access_of(root, [root / RESERVE])
        reserve.write(os.urandom(max(wanted - reserve.tell(), 0)))  # zeros take no room on a disk that compresses
