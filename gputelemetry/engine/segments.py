"""Attribute samples to jobs without a join: in sorted samples, what a job held is a stretch of rows."""

from dataclasses import dataclass

import numpy as np

from gputelemetry.core import limits
from gputelemetry.core.arrays import Array, Floats, Ints, ranges, run_ends, run_sums, search_within, union
from gputelemetry.engine.chunk import Chunk, Readings


@dataclass(frozen=True)
class Pieces:
    """Stretches of time in which one job held one GPU, sorted by series and time.

    `columns` has `piece`, `job`, `series`, `from`, `to`, and the job's `start` and `window`.
    """

    columns: dict[str, Ints]
    node_ids: dict[str, int]


class Segments:
    """The pieces that have samples in a chunk, each as rows `first` up to but not including `end`."""

    def __init__(self, chunk: Chunk, pieces: Pieces) -> None:
        self.rows = len(chunk.time)
        node_ids = np.array([pieces.node_ids.get(node, -1) for node in chunk.node_names])[chunk.nodes]
        series = node_ids * limits.GPUS_PER_NODE + chunk.gpus
        lowest = np.searchsorted(pieces.columns["series"], series)
        counts = np.searchsorted(pieces.columns["series"], series, side="right") - lowest
        piece = ranges(lowest, counts)
        lower, upper = (
            np.tile(np.repeat(rows, counts), 2) for rows in (chunk.starts, run_ends(chunk.starts, self.rows))
        )
        times = np.append(pieces.columns["from"][piece], pieces.columns["to"][piece])
        first, end = search_within(chunk.time, lower, upper, times).reshape(2, -1)

        has_samples = end > first
        self.first, self.end = first[has_samples], end[has_samples]
        self.piece = {name: column[piece[has_samples]] for name, column in pieces.columns.items()}
        # `reduceat` covers every row, so the stretches that belong to no job are reduced too, then dropped.
        self.cuts = union(chunk.starts[:1], self.first, self.end[self.end < self.rows])
        self._lengths = self.end - self.first
        self._owned = np.searchsorted(self.cuts, self.first)

    def __len__(self) -> int:
        return len(self.first)

    def sum(self, values: Array) -> Floats:
        return run_sums(values, self.cuts)[self._owned]

    def count(self, missing: Ints) -> Ints:
        """How many rows each segment has besides the sorted rows `missing`."""
        if not len(missing):
            return self._lengths
        return self._lengths - self.count_among(missing)

    def count_among(self, rows: Ints) -> Ints:
        """How many of the sorted `rows` each segment has."""
        return rows.searchsorted(self.end) - rows.searchsorted(self.first)

    def max(self, readings: Readings) -> Floats:
        """The largest of readings that are not negative; NaN where there are none."""
        # Floats that are not negative have the order of their bits, and integers compare much faster.
        peaks = np.maximum.reduceat(readings.values.view(np.int32), self.cuts)[self._owned].view(np.float32)
        return np.where(self.count(readings.missing) > 0, peaks.astype(np.float64), np.nan)

    def spread(self, per_segment: Ints, elsewhere: int) -> Ints:
        """Repeat each segment's value over its rows."""
        per_cut = np.full(len(self.cuts), elsewhere)
        per_cut[self._owned] = per_segment
        return np.repeat(per_cut, np.diff(self.cuts, append=self.rows))
