"""Sort rows that come in any order into slices, within a fixed amount of memory.

Rows wait in memory, by slice. A dump in time order leaves each slice behind for good, and the slice is then
written at once. Rows that come in another order are spilled to the staging folder and merged at the end.
"""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

from gputelemetry.core.arrays import run_ends, run_starts
from gputelemetry.core.heap import return_freed_memory
from gputelemetry.core.tally import Tally
from gputelemetry.samples.spill import Spill, write_spills
from gputelemetry.store.manifest import STAGING, SliceEntry
from gputelemetry.store.slice_merge import SliceMerge

BUFFER_ROWS = 3_200_000
_WORTH_WRITING_ROWS = 500_000
_WRITES_PER_RETURN = 12  # memory that was returned has to be faulted in again
_SPILL_OVERHEAD_ROWS = 100  # what a frame costs in memory besides its rows


class Sorter:
    """Takes batches of rows. With `may_write` off, as on a worker that sees only some files, it only spills."""

    def __init__(self, root: Path, slice_length: int, slices: list[SliceEntry], *, may_write: bool) -> None:
        self.tally = Tally()
        self.spills: dict[int, list[Spill]] = defaultdict(list)
        self._root, self._length, self._may_write = root, slice_length, may_write
        self._slices: dict[int, list[SliceEntry]] = defaultdict(list)
        for entry in slices:
            self._slices[entry.start - entry.start % slice_length].append(entry)
        self._arrivals: list[pl.DataFrame] = []
        self._arrived_rows = 0
        self._waiting: dict[int, list[pl.DataFrame]] = defaultdict(list)
        self._rows: dict[int, int] = defaultdict(int)
        self._written: set[int] = set()
        self._writes = 0
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[tuple[int, list[SliceEntry], Tally]] | None = None

    def __enter__(self) -> "Sorter":
        return self

    def __exit__(self, *error: object) -> None:
        self._writer.shutdown()
        return_freed_memory()

    @property
    def slices(self) -> list[SliceEntry]:
        return [entry for start in sorted(self._slices) for entry in self._slices[start]]

    def add(self, batch: pl.DataFrame) -> None:
        """Small batches, as from a file for each node, are sorted into periods together."""
        self._arrivals.append(batch)
        self._arrived_rows += batch.height + _SPILL_OVERHEAD_ROWS
        if self._arrived_rows >= BUFFER_ROWS // 64:
            self._sort_arrivals()

    def _sort_arrivals(self) -> None:
        if not self._arrivals:
            return
        parts = _by_period(pl.concat(self._arrivals, how="diagonal").rechunk(), self._length)
        self._arrivals, self._arrived_rows = [], 0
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
        self._sort_arrivals()
        starts = list(self._waiting)
        frames = (pl.concat(self._take(start), how="diagonal") for start in starts)
        for start, spill in zip(starts, write_spills(frames, self._root / STAGING), strict=True):
            self.spills[start].append(spill)

    def unwritten(self) -> list[SliceMerge]:
        """The periods that still have rows waiting. Give what their `write` returns to `record`."""
        self._sort_arrivals()
        self._finish_writing()
        if self.spills and self._waiting:
            self.spill()  # makes room for merging
        return [self._period(start) for start in sorted({*self._waiting, *self.spills})]

    def record(self, start: int, slices: list[SliceEntry], tally: Tally) -> None:
        self._slices[start] = slices
        self.tally.add(tally)
        self._writes += 1
        if self._writes % _WRITES_PER_RETURN == 0:
            return_freed_memory()

    def _finish_writing(self) -> None:
        if self._writing:
            self.record(*self._writing.result())
            self._writing = None

    def _take(self, start: int) -> list[pl.DataFrame]:
        self._rows.pop(start, None)
        return self._waiting.pop(start, [])

    def _period(self, start: int) -> SliceMerge:
        spills = self.spills.pop(start, [])
        return SliceMerge(self._root, start, start + self._length, self._slices[start], spills, self._take(start))


def _by_period(batch: pl.DataFrame, length: int) -> dict[int, pl.DataFrame]:
    period = batch["time"].to_numpy() // length
    if period.min() == period.max():
        return {int(period[0]) * length: batch}
    # Each part gets memory of its own: a view would keep the whole batch alive for as long as it waits.
    order = np.argsort(period, kind="stable")
    starts = run_starts(period[order])
    return {
        int(period[order[first]]) * length: batch[order[first:end]]
        for first, end in zip(starts, run_ends(starts, len(order)), strict=True)
    }
