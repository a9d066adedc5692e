"""A term of a chunk, handed from polars to numpy, and folded there over stretches of rows."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, Ints
from gputelemetry.metrics.definitions import Fold

# polars' `to_numpy` is slow with nulls. Arrow shows the buffers as they are, but takes 40 ms to import.
_ROWS_WORTH_ARROW = 50_000
_TYPES: dict[type, Any] = {pl.Float32: np.float32, pl.Float64: np.float64, pl.Int64: np.int64, pl.Boolean: bool}
_NO_ROWS = np.empty(0, np.intp)


@dataclass(frozen=True)
class Column:
    """Numbers or truth values, of which those in the rows that are `missing` mean nothing."""

    values: Array
    missing: Ints

    @classmethod
    def of(cls, term: pl.Series) -> "Column":
        if len(term) < _ROWS_WORTH_ARROW:
            values = term.cast(pl.Float64).to_numpy()
            return cls(values, np.isnan(values).nonzero()[0] if term.has_nulls() else _NO_ROWS)
        values, validity, offset = _buffers(term)
        return cls(values, _set_bits(~validity, offset, len(values)) if len(validity) else _NO_ROWS)

    def filled(self, value: float, dtype: Any = np.float64) -> Array:
        """A copy with one more row, so that `reduceat` can be given the end."""
        values = np.empty(len(self.values) + 1, dtype)
        values[:-1] = self.values
        values[self.missing] = values[-1] = value
        return values


def folds_of(term: pl.Series, hows: Collection[Fold], bounds: Ints) -> dict[Fold, Array]:
    """`bounds` has the first row and the end of each stretch in turn. NaN stands for null."""
    if len(term) >= _ROWS_WORTH_ARROW and term.null_count() > len(term) / 2:
        values, validity, offset = _buffers(term)
        known = _set_bits(validity, offset, len(values))
        column, bounds = Column(values.take(known), _NO_ROWS), known.searchsorted(bounds)
    else:
        column = Column.of(term)
    counts = _within(bounds - column.missing.searchsorted(bounds))

    def fold(how: Fold) -> Array:
        if how == "count":
            return counts
        if how == "sum" and column.values.dtype == bool:
            return _within(column.filled(False, bool).nonzero()[0].searchsorted(bounds))
        if how == "sum":  # in 32 bits it would be percents off. `reduceat` can cast, but then holds the GIL
            return np.where(counts, np.add.reduceat(column.filled(0), bounds)[::2], 0)
        function, worst = (np.maximum, -np.inf) if how == "max" else (np.minimum, np.inf)
        values = column.filled(worst, np.promote_types(column.values.dtype, np.float32))
        return np.where(counts, function.reduceat(values, bounds)[::2], np.nan)

    return {how: fold(how) for how in hows}


def _within(rows_before: Ints) -> Ints:
    return rows_before[1::2] - rows_before[::2]


def _buffers(term: pl.Series) -> tuple[Array, Array, int]:
    """The values; the bitmap of those that are known, unless all are; and the place of the first row in that."""
    dtype = _TYPES.get(type(term.dtype))
    array = (term if dtype else term.cast(pl.Float64)).to_arrow()
    (validity, data), offset = array.buffers(), array.offset
    values = _unpacked(np.frombuffer(data, np.uint8)) if dtype is bool else np.frombuffer(data, dtype or np.float64)
    return values[offset : offset + len(array)], np.frombuffer(validity if array.null_count else b"", np.uint8), offset


def _unpacked(bitmap: Array) -> Array:
    return np.unpackbits(bitmap, bitorder="little").view(bool)


def _set_bits(bitmap: Array, offset: int, rows: int) -> Ints:
    """They are few, so only the bytes that have any are unpacked.

    >>> _set_bits(np.array([0b00000011, 0, 0b00000011], np.uint8), offset=1, rows=16)
    array([ 0, 15])
    """
    at = (bitmap != 0).nonzero()[0]
    bits = _unpacked(bitmap[at]).nonzero()[0]
    found: Ints = (at * 8 - offset)[bits >> 3] + (bits & 7)
    return found[found.searchsorted(0) : found.searchsorted(rows)]
