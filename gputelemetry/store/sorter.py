"""Sort rows that come in any order into slices, within a fixed amount of memory.

Rows wait in memory, by slice. A dump in time order leaves each slice behind for good, and the slice is then
written at once. Rows that come in another order are spilled to the staging folder and merged at the end.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from gputelemetry.arrays import run_ends, run_starts
from gputelemetry.samples import consolidate
from gputelemetry.store.manifest import STAGING, SliceEntry, unique_suffix
from gputelemetry.store.slices import SliceFile, write_slice
from gputelemetry.tally import Tally

BUFFER_ROWS = 3_200_000
SLICE_ROWS = 3_200_000  # a fuller period is cut into several slices
_WORTH_WRITING_ROWS = 500_000
_SPILL_OVERHEAD_ROWS = 100  # what a frame costs in memory besides its rows


@dataclass(frozen=True)
class Spill:
    """Rows of one period, somewhere in a staging file."""

    path: Path
    offset: int
    size: int
    rows: int

    def frames(self) -> Iterator[pl.DataFrame]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            yield pl.read_ipc_stream(file.read(self.size))


@dataclass
class Period:
    """One slice length of time: the slices that it has, and the rows that are to join them."""

    root: Path
    start: int
    end: int
    slices: list[SliceEntry]
    spills: list[Spill] = field(default_factory=list)
    batches: list[pl.DataFrame] = field(default_factory=list)

    def write(self) -> tuple[int, list[SliceEntry], Tally]:
        """Merge it all into new slices; or keep the old one, if nothing was new."""
        tally = Tally()
        rows = sum(entry.rows for entry in self.slices) + sum(spill.rows for spill in self.spills)
        rows += sum(map(len, self.batches))
        if rows <= SLICE_ROWS:
            return self.start, self._write_part(self.start, self.end, tally, is_whole=True), tally
        cuts = self._cuts(math.ceil(rows / SLICE_ROWS))
        parts = [self._write_part(start, end, tally, is_whole=False) for start, end in pairwise(cuts)]
        return self.start, [entry for part in parts for entry in part], tally

    def _cuts(self, parts: int) -> list[int]:
        """Cut where the rows are, which may be a few minutes of the period."""
        frames = self._frames(self.start, self.end)
        step = max(1, SLICE_ROWS // 3001) | 1
        times = np.concatenate([frame["time"].gather_every(step).to_numpy().copy() for frame in frames])
        inner = np.sort(times)[np.arange(1, parts) * len(times) // parts]
        return sorted({self.start, *inner.tolist(), self.end})

    def _frames(self, start: int, end: int) -> Iterator[pl.DataFrame]:
        for entry in self.slices:
            if entry.start < end and entry.end > start:
                yield from SliceFile(self.root, entry).frames()
        for spill in self.spills:
            yield from spill.frames()
        yield from self.batches

    def _write_part(self, start: int, end: int, tally: Tally, *, is_whole: bool) -> list[SliceEntry]:
        is_inside = pl.col("time").is_between(start, end, closed="left")
        frames = [frame if is_whole else frame.filter(is_inside) for frame in self._frames(start, end)]
        if is_whole:
            self.batches = []  # `frames` now holds the only references, and `consolidate` lets go of them
        if not any(map(len, frames)):
            return []
        samples = consolidate(frames, tally)
        if is_whole and [entry.rows for entry in self.slices] == [samples.height]:
            stored = pl.concat(SliceFile(self.root, self.slices[0]).frames())
            if stored.equals(samples):
                return self.slices
        return [write_slice(self.root, start, end, samples)]


class Sorter:
    """Takes batches of rows. With `may_write` off, as on a worker that sees only some files, it only spills."""

    def __init__(self, root: Path, slice_length: int, slices: list[SliceEntry], *, may_write: bool) -> None:
        self.tally = Tally()
        self.spills: dict[int, list[Spill]] = defaultdict(list)
        self._root, self._length, self._may_write = root, slice_length, may_write
        self._slices: dict[int, list[SliceEntry]] = defaultdict(list)
        for entry in slices:
            self._slices[entry.start - entry.start % slice_length].append(entry)
        self._waiting: dict[int, list[pl.DataFrame]] = defaultdict(list)
        self._rows: dict[int, int] = defaultdict(int)
        self._written: set[int] = set()
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[tuple[int, list[SliceEntry], Tally]] | None = None

    def __enter__(self) -> "Sorter":
        return self

    def __exit__(self, *error: object) -> None:
        self._writer.shutdown()

    @property
    def slices(self) -> list[SliceEntry]:
        return [entry for start in sorted(self._slices) for entry in self._slices[start]]

    def add(self, batch: pl.DataFrame) -> None:
        parts = _by_period(batch, self._length)
        for start, rows in parts.items():
            self._waiting[start].append(rows)
            self._rows[start] += rows.height + _SPILL_OVERHEAD_ROWS
        is_full = sum(self._rows.values()) > BUFFER_ROWS
        for start in [start for start in self._waiting if start < min(parts)] if self._may_write else []:
            is_first_time = start not in self._written and start not in self.spills
            if is_first_time and (is_full or self._rows[start] >= _WORTH_WRITING_ROWS):
                self._finish_writing()
                self._written.add(start)
                self._writing = self._writer.submit(self._period(start).write)
        if sum(self._rows.values()) > BUFFER_ROWS:
            self.spill()

    def spill(self) -> None:
        path = self._root / STAGING / f"rows-{unique_suffix()}.arrows"
        with path.open("wb") as file:
            for start in list(self._waiting):
                rows, offset = pl.concat(self._take(start), how="diagonal"), file.tell()
                file.write(rows.write_ipc_stream(None, compression="lz4").getbuffer())
                self.spills[start].append(Spill(path, offset, file.tell() - offset, rows.height))

    def unwritten(self) -> list[Period]:
        """The periods that still have rows waiting. Give what their `write` returns to `record`."""
        self._finish_writing()
        if self.spills and self._waiting:
            self.spill()  # makes room for merging
        return [self._period(start) for start in sorted({*self._waiting, *self.spills})]

    def record(self, start: int, slices: list[SliceEntry], tally: Tally) -> None:
        self._slices[start] = slices
        self.tally.add(tally)

    def _finish_writing(self) -> None:
        if self._writing:
            self.record(*self._writing.result())
            self._writing = None

    def _take(self, start: int) -> list[pl.DataFrame]:
        self._rows.pop(start, None)
        return self._waiting.pop(start, [])

    def _period(self, start: int) -> Period:
        spills = self.spills.pop(start, [])
        return Period(self._root, start, start + self._length, self._slices[start], spills, self._take(start))


def _by_period(batch: pl.DataFrame, length: int) -> dict[int, pl.DataFrame]:
    period = batch["time"].to_numpy() // length
    if period.min() == period.max():
        return {int(period[0]) * length: batch}
    # Each part gets memory of its own: a view would keep the whole batch alive for as long as it waits.
    order = np.argsort(period, kind="stable")
    starts = run_starts(period[order])
    batch = batch.rechunk()
    return {
        int(period[order[first]]) * length: batch[order[first:end]]
        for first, end in zip(starts, run_ends(starts, len(order)), strict=True)
    }
