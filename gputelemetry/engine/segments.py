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

    def folds(
        self, folds: Folds, terms: pl.DataFrame, weights: Array | int = 1, repeats: Ints | None = None
    ) -> dict[str, Array]:
        """`weights` are for each segment, and `repeats` say how often each row counts.

        NaN stands for null. The folds of a term that is all null are left out.
        """
        # Each loop does one thing for all terms: a pass over a column drives Python's own code out of the cache.
        known = {name: term for name in folds if (term := terms.get_column(name)).null_count() < terms.height}
        columns = {name: Column.of(term) for name, term in known.items()}
        added = {name: (column, self.bounds) for name, column in columns.items() if folds[name].intersection(WEIGHTED)}
        for name in added:
            if known[name].null_count() > terms.height / 2:
                added[name] = columns[name].without_nulls(self.bounds)
        totals = {
            f"{name}_count": column.counts(bounds)
            if repeats is None
            else Column(repeats, columns[name].validity).sums(self.bounds)
            for name, (column, bounds) in added.items()
            if "count" in folds[name]
        }
        totals |= {
            f"{name}_sum": column.sums(bounds) for name, (column, bounds) in added.items() if "sum" in folds[name]
        }
        results = {name: values * weights for name, values in totals.items()}
        time = terms.get_column("time").to_physical().to_numpy()
        for name, column in columns.items():
            # A term such as `when(condition).then(time)` is the times themselves, with other nulls.
            fold = column.outermost if np.may_share_memory(column.values, time) else column.extremes
            results |= {f"{name}_{how}": fold(how, self.bounds) for how in folds[name].difference(WEIGHTED)}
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
