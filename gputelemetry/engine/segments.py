"""Attribute samples to jobs without a join: in sorted samples, what a job held is a stretch of rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, Ints, stretches_of
from gputelemetry.engine.chunk import Chunk
from gputelemetry.engine.column import Column
from gputelemetry.metrics.definitions import WEIGHTED
from gputelemetry.metrics.plan import Folds


@dataclass(frozen=True)
class Pieces:
    """Stretches of time in which one job held one GPU, sorted by series and time.

    `columns` has `piece`, `job`, `series`, `from`, `to`, `interval`, `longest_step_us`, the `SAMPLE_FACTS`, and
    the job's `start` and `window_us`. Where the rate changes, a piece goes on in another row.
    """

    columns: dict[str, Ints]
    node_ids: dict[str, int]


@dataclass(frozen=True)
class Segments:
    """Stretches of rows in order, each from `first` up to but not including `end`, and the `piece` that each is of."""

    first: Ints
    end: Ints
    piece: dict[str, Ints]

    @classmethod
    def of(cls, chunk: Chunk, pieces: Pieces) -> "Segments":
        """Those of the pieces that have samples in a chunk."""
        wanted, ends = pieces.columns["series"], [pieces.columns["from"], pieces.columns["to"]]
        piece, (first, end) = stretches_of(chunk.series(pieces.node_ids), chunk.starts, chunk.time, wanted, ends)
        found = end > first
        return cls(first[found], end[found], {name: column[piece[found]] for name, column in pieces.columns.items()})

    def __len__(self) -> int:
        return len(self.first)

    def folds(self, folds: Folds, terms: pl.DataFrame, weights: Array | int = 1) -> dict[str, Array]:
        """NaN stands for null. The folds of a term that is all null are left out."""
        known = (term for term in map(terms.get_column, folds) if term.null_count() < terms.height)
        columns, results = {term.name: Column.of(term) for term in known}, {}
        time = terms.get_column("time").to_physical().to_numpy()
        # One kind for all terms at a time: a pass over a column drives Python's own code out of the cache.
        for how in ("count", "sum", "max", "min"):
            for name in (name for name in columns if how in folds[name]):
                column = columns[name]
                if how in WEIGHTED:
                    values = (column.counts if how == "count" else column.sums)(self.bounds) * weights
                elif np.may_share_memory(column.values, time):  # as `when(condition).then(time)` does
                    values = column.outermost(how, self.bounds)
                else:
                    values = column.extremes(how, self.bounds)
                results[f"{name}_{how}"] = values
        return results

    def fact(self, name: str, rows: int) -> pl.Expr:
        """A column of the pieces, for each row. Nearly always all have one value, which then costs nothing."""
        values = self.piece[name]
        return pl.lit(values[0].item() if (values == values[0]).all() else self.spread(values, 0, rows)).alias(name)

    def spread(self, per_segment: Array, elsewhere: int, rows: int) -> Ints:
        """Repeat each segment's value over its rows."""
        values = np.full(len(self.bounds) + 1, elsewhere, per_segment.dtype)
        values[1::2] = per_segment
        return np.repeat(values, np.diff(self.bounds, prepend=0, append=rows))

    @cached_property
    def bounds(self) -> Ints:
        return np.column_stack([self.first, self.end]).ravel()
