"""Attribute samples to jobs without a join: in sorted samples, what a job held is a stretch of rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, Ints, stretches_of
from gputelemetry.engine.chunk import Chunk
from gputelemetry.engine.column import Column, has_many_nulls, known_rows
from gputelemetry.metrics.definitions import WEIGHTED, Fold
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
        results = {}
        for name, hows in folds.items():
            if (term := terms.get_column(name)).null_count() < terms.height:
                segments, column = self._without_nulls(term) if has_many_nulls(term) else (self, Column.of(term))
                for how in hows:
                    values = segments._fold(how, column)
                    results[f"{name}_{how}"] = values * weights if how in WEIGHTED else values
        return results

    def fact(self, name: str, rows: int) -> pl.Expr:
        """A column of the pieces, for each row. Nearly always all have one value, which then costs nothing."""
        values = self.piece[name]
        return pl.lit(values[0].item() if (values == values[0]).all() else self.spread(values, 0, rows)).alias(name)

    def count_among(self, rows: Ints) -> Ints:
        """How many of the sorted `rows` each segment has."""
        return np.diff(rows.searchsorted(self._bounds))[::2]

    def spread(self, per_segment: Array, elsewhere: int, rows: int) -> Ints:
        """Repeat each segment's value over its rows."""
        values = np.full(len(self._bounds) + 1, elsewhere, per_segment.dtype)
        values[1::2] = per_segment
        return np.repeat(values, np.diff(self._bounds, prepend=0, append=rows))

    @cached_property
    def _bounds(self) -> Ints:
        return np.column_stack([self.first, self.end]).ravel()

    def _without_nulls(self, term: pl.Series) -> tuple["Segments", Column]:
        rows, column = known_rows(term)
        return Segments(rows.searchsorted(self.first), rows.searchsorted(self.end), self.piece), column

    def _fold(self, how: Fold, column: Column) -> Array:
        if how == "count":
            return self.end - self.first - self.count_among(column.missing)
        if how == "sum" and column.values.dtype == bool:
            return self.count_among(column.filled(False, wide=False).nonzero()[0])
        if how == "sum":
            return self._reduce(np.add, column.filled(0), 0)
        function, worst = (np.maximum, -np.inf) if how == "max" else (np.minimum, np.inf)
        extremes = self._reduce(function, column.filled(worst, wide=column.values.dtype.kind != "f"), worst)
        return np.where(extremes == worst, np.nan, extremes)

    def _reduce(self, function: np.ufunc, values: Array, of_nothing: float) -> Array:
        """`reduceat` covers the rows between segments too, and those results are dropped."""
        results = np.full(len(self._bounds), of_nothing, np.float64)
        inside = self._bounds[self._bounds < len(values)]
        results[: len(inside)] = function.reduceat(values, inside)
        return np.where(self.end > self.first, results[::2], of_nothing)
