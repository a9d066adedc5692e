"""What a prune or an erase took from a store."""

from dataclasses import dataclass
from datetime import datetime

from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure


@dataclass(frozen=True)
class Removal:
    """How many `samples` went, or would go, and the `bytes` that they took. None of them was as late as `until`."""

    samples: int = 0
    bytes: int = 0
    until: datetime | None = None

    def __str__(self) -> str:
        return f"{counted(self.samples, 'sample')} ({figure(self.bytes / 1e6)} MB)"
