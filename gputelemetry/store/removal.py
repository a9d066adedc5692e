"""What a prune or an erase took from a store."""

from dataclasses import dataclass
from datetime import datetime

from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure


@dataclass(frozen=True)
class Removal:
    """How many `samples` went, or would go, and the `bytes` that they took.

    They lay from `since` up to but not including `until`, which are None if there were none. If a prune stopped short
    of its line, `held_back` says why.
    """

    samples: int = 0
    bytes: int = 0
    until: datetime | None = None
    since: datetime | None = None
    held_back: str | None = None

    def __str__(self) -> str:
        amount = f"{counted(self.samples, 'sample')} ({figure(self.bytes / 1e6)} MB)"
        ends = (f"{end:%Y-%m-%d %H:%M:%S}".removesuffix(":00") for end in (self.since, self.until) if end)
        return f"{amount} from {' to before '.join(ends)} UTC" if self.until else amount
