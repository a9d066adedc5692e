"""Sort rows that come in any order into slices, within a fixed amount of memory.

Rows wait in memory, by period. A dump in time order leaves each period behind for good, and those are written as soon
as they fill a slice. Rows that come in another order are spilled to the staging folder and merged at the end.
"""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

from gputelemetry.core.arrays import return_freed_memory, run_ends, run_starts
from gputelemetry.core.schema import FOREVER
from gputelemetry.core.tally import Tally
from gputelemetry.samples.spill import Spill, write_spills
from gputelemetry.store.ingest.slice_merge import SliceMerge
from gputelemetry.store.ingest.slice_plans import FULL_ROWS, SlicePlan, due_plans
from gputelemetry.store.state.manifest import STAGING, SliceEntry
from gputelemetry.store.state.slices import OnReady

BUFFER_ROWS = 3_200_000
_ROWS_PER_CHUNK = 4000  # smaller pieces of a column cost more to handle than to copy together
# Memory that was returned has to be faulted in again. That is worth it after a large slice, and else only now and then.
_ROWS_WORTH_RETURN, _WRITES_PER_RETURN = 1_500_000, 12
_SPILL_OVERHEAD_ROWS = 100  # what a frame costs in memory besides its rows


class Sorter:
    """Sorts batches of rows into slices.

    Without `may_write`, as on a worker that sees only some files, it only spills.
    """

    def __init__(
        self,
        root: Path,
        slice_length: int,
        slices: list[SliceEntry],
        *,
        may_write: bool,
        on_ready: OnReady | None = None,
    ) -> None:
        self.tally = Tally()
        self.spills: dict[int, list[Spill]] = defaultdict(list)
        self._root, self._length, self._may_write, self._on_ready = root, slice_length, may_write, on_ready
        self.slices = list(slices)
        self._arrivals: list[pl.DataFrame] = []
        self._arrived_rows = 0
        self._waiting: dict[int, list[pl.DataFrame]] = defaultdict(list)
        self._rows: dict[int, int] = defaultdict(int)
        self._written_until = -FOREVER
        self._writes = 0
        self._writer = ThreadPoolExecutor(1)
        self._writing: list[tuple[SliceMerge, Future[tuple[list[SliceEntry], Tally]]]] = []

    def __enter__(self) -> "Sorter":
        return self

    def __exit__(self, *error: object) -> None:
        self._writer.shutdown()
        return_freed_memory()

    def add(self, batch: pl.DataFrame) -> None:
        """Take a batch of rows.

        Small batches, as from a file for each node, wait to be sorted into periods together.
        """
        self._arrivals.append(batch)
        self._arrived_rows += batch.height + _SPILL_OVERHEAD_ROWS
        if self._arrived_rows >= BUFFER_ROWS // 64:
            self._sort_arrivals()

    def _sort_arrivals(self) -> None:
        if not self._arrivals:
            return
        arrived = pl.concat(self._arrivals, how="diagonal")
        is_in_crumbs = max(arrived.n_chunks("all")) * _ROWS_PER_CHUNK > arrived.height
        parts = _by_period(arrived.rechunk() if is_in_crumbs else arrived, self._length)
        self._arrivals, self._arrived_rows = [], 0
        for start, rows in parts.items():
            self._waiting[start].append(rows)
            self._rows[start] += rows.height + _SPILL_OVERHEAD_ROWS
        earliest, is_full = min(parts), sum(self._rows.values()) > BUFFER_ROWS
        behind = {start: rows for start, rows in self._rows.items() if self._written_until <= start < earliest}
        behind = {start: rows for start, rows in behind.items() if start not in self.spills}
        if self._may_write and behind and (is_full or sum(behind.values()) >= FULL_ROWS):
            self._finish_writing()
            plans = due_plans(self.slices, behind, self._length, joins_all=False)
            # A last plan that is not full waits for the periods after it.
            for plan in plans if is_full or plans[-1].rows >= FULL_ROWS else plans[:-1]:
                merge, self._written_until = self._merge(plan), plan.end
                self._writing.append((merge, self._writer.submit(merge.write, self._on_ready)))
        if sum(self._rows.values()) > BUFFER_ROWS:
            self.spill()

    def spill(self) -> None:
        self._sort_arrivals()
        starts = list(self._waiting)
        frames = (pl.concat(self._take(start), how="diagonal") for start in starts)
        for start, spill in zip(starts, write_spills(frames, self._root / STAGING), strict=True):
            self.spills[start].append(spill)

    def unwritten(self, *, joins_all: bool) -> list[SliceMerge]:
        """Give the merges of the rows that still wait. Pass what each one's `write` returns to `record`."""
        self._sort_arrivals()
        self._finish_writing()
        if self.spills and self._waiting:
            self.spill()  # makes room for merging
        rows = self._rows | {start: sum(spill.rows for spill in spills) for start, spills in self.spills.items()}
        return [self._merge(plan) for plan in due_plans(self.slices, rows, self._length, joins_all=joins_all)]

    def record(self, merge: SliceMerge, slices: list[SliceEntry], tally: Tally) -> None:
        others = (entry for entry in self.slices if not merge.start <= entry.start < merge.end)
        self.slices = sorted([*others, *slices], key=lambda entry: entry.start)
        self.tally.add(tally)
        self._writes += 1
        if self._writes % _WRITES_PER_RETURN == 0 or sum(entry.rows for entry in slices) > _ROWS_WORTH_RETURN:
            return_freed_memory()

    def _finish_writing(self) -> None:
        for merge, writing in self._writing:
            self.record(merge, *writing.result())
        self._writing = []

    def _take(self, start: int) -> list[pl.DataFrame]:
        self._rows.pop(start, None)
        return self._waiting.pop(start, [])

    def _merge(self, plan: SlicePlan) -> SliceMerge:
        def within(starts: Iterable[int]) -> list[int]:
            return sorted(start for start in starts if plan.start <= start < plan.end)

        slices = [entry for entry in self.slices if plan.start <= entry.start < plan.end]
        spills = [spill for start in within(self.spills) for spill in self.spills.pop(start)]
        batches = [batch for start in within(self._waiting) for batch in self._take(start)]
        return SliceMerge(self._root, plan.start, plan.end, self._length, slices, spills, batches)


def _by_period(batch: pl.DataFrame, length: int) -> dict[int, pl.DataFrame]:
    period = batch["time"].to_numpy() // length
    if period.min() == period.max():
        return {int(period[0]) * length: batch}
    # A batch in order of time is cut into views. Otherwise each part gets memory of its own: a view would keep the
    # whole batch alive for as long as it waits.
    if (period[1:] >= period[:-1]).all():
        starts = run_starts(period)
        return {
            int(period[first]) * length: batch[first:end]
            for first, end in zip(starts.tolist(), run_ends(starts, len(period)).tolist(), strict=True)
        }
    order = np.argsort(period, kind="stable")
    starts = run_starts(period[order])
    return {
        int(period[order[first]]) * length: batch[order[first:end]]
        for first, end in zip(starts, run_ends(starts, len(order)), strict=True)
    }
