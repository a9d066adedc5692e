"""Merge new rows into the slices of a stretch of time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path

import polars as pl

from gputelemetry.core.tally import Tally
from gputelemetry.samples.consolidate import consolidate
from gputelemetry.samples.spill import Spill, between, even_cuts, read_spills
from gputelemetry.store.state.manifest import SliceEntry
from gputelemetry.store.state.slices import OnReady, SliceFile, write_slice

SLICE_ROWS = 3_200_000  # more rows are cut into several slices


@dataclass
class SliceMerge:
    """The task that writes one or more whole periods of a `length` anew, from their slices and their new rows."""

    root: Path
    start: int
    end: int
    length: int
    slices: list[SliceEntry]
    spills: list[Spill] = field(default_factory=list)
    batches: list[pl.DataFrame] = field(default_factory=list)

    def write(self, on_ready: OnReady | None) -> tuple[list[SliceEntry], Tally]:
        """Merge it all into new slices; or keep the old ones, if nothing was new."""
        tally = Tally()
        rows = sum(entry.rows for entry in self.slices) + sum(spill.rows for spill in self.spills)
        rows += sum(map(len, self.batches))
        everything = chain(self._stored(self.start, self.end), self._arrivals(self.start, self.end, keep=True))
        cuts = even_cuts(everything, rows, SLICE_ROWS, self.start, self.end)
        if rows * self.length < (self.end - self.start) * SLICE_ROWS / 4:  # periods are small enough to stay whole
            cuts = sorted({cut - cut % self.length for cut in cuts})
        written, is_changed = [], len(cuts) - 1 < len(self.slices)
        for start, end in pairwise(cuts):
            frames = list(self._within(start, end, self._stored(start, end)))
            stored_rows = sum(map(len, frames))
            frames += self._within(start, end, self._arrivals(start, end, keep=end < self.end))
            if any(map(len, frames)):
                samples = consolidate(frames, tally)
                is_changed = is_changed or samples.height > stored_rows or not self._is_stored(start, end, samples)
                if is_changed or end < self.end:  # a later part may yet change
                    written.append(write_slice(self.root, start, end, samples, on_ready if is_changed else None))
                del samples
        return written if is_changed else self.slices, tally

    def _stored(self, start: int, end: int) -> Iterator[pl.DataFrame]:
        for entry in self.slices:
            if entry.start < end and entry.end > start:
                yield from SliceFile(self.root, entry).frames()

    def _arrivals(self, start: int, end: int, *, keep: bool) -> Iterator[pl.DataFrame]:
        """Give the new rows of a stretch.

        Without `keep`, let go of them, so that sorting can free each column in turn.
        """
        yield from read_spills(self.spills, start, end)
        yield from self.batches
        if not keep:
            self.batches = []

    def _within(self, start: int, end: int, frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        return frames if (start, end) == (self.start, self.end) else between(frames, start, end)

    def _is_stored(self, start: int, end: int, samples: pl.DataFrame) -> bool:
        return consolidate(list(self._within(start, end, self._stored(start, end))), Tally()).equals(samples)
