"""A trace's parts as the slices that the engine takes."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import polars as pl

from gputelemetry.core.arrays import run_starts
from gputelemetry.engine.chunk import Chunk, chunk_of
from gputelemetry.readers.trace import Trace
from gputelemetry.samples.census import Census, merge_censuses, take_census
from gputelemetry.samples.consolidate import series_starts
from gputelemetry.samples.parts import PART_ROWS, TracePart


@dataclass(frozen=True)
class TraceSlice:
    part: TracePart

    @property
    def start(self) -> int:
        return self.part.start

    @property
    def end(self) -> int:
        return self.part.end

    def chunks(self, nodes: Sequence[str], columns: Collection[str]) -> Iterator[Chunk]:
        starts = series_starts(samples := self.part.samples())
        for first, end in pairwise([*starts[run_starts(starts // PART_ROWS)].tolist(), samples.height]):
            yield chunk_of(samples[first:end], columns)


def census_of(trace: Trace) -> Census:
    censuses = [take_census(part.samples()) for part in trace.parts]
    return merge_censuses(censuses) if len(censuses) > 1 else censuses[0]


def frames_of(trace: Trace) -> Iterator[pl.DataFrame]:
    """All the samples, a few at a time. Each GPU's come in order."""
    return (frame for part in trace.parts for frame in part.samples().iter_slices(PART_ROWS))
