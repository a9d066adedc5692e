"""What the sampler needs of a GPU, whatever reads it."""

from collections.abc import Callable
from dataclasses import dataclass

from gputelemetry.readers.trace_format import Values

Note = Callable[[str], object]


@dataclass(frozen=True)
class Probe:
    """`read` gives the counters that are known now. `facts` are for the trace's description of the GPU."""

    index: int
    model: str | None
    facts: dict[str, object]
    read: Callable[[], Values]
    uuid: str | None = None
    bus_id: str | None = None
    minor: int | None = None
