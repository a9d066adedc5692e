"""A term of a chunk, handed from polars to numpy."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, Ints

# polars' `to_numpy` is slow with nulls. Arrow shows the buffers as they are, but takes 40 ms to import.
_ROWS_WORTH_ARROW = 50_000
_TYPES = {pl.Float32(): np.float32, pl.Int64(): np.int64, pl.Boolean(): np.uint8}
_NO_ROWS = np.empty(0, np.intp)


@dataclass(frozen=True)
class Column:
    """Numbers or truth values, of which those in the few rows that are `missing` mean nothing."""

    values: Array
    missing: Ints

    @classmethod
    def of(cls, term: pl.Series) -> "Column":
        if len(term) < _ROWS_WORTH_ARROW:
            values = term.cast(pl.Float64).to_numpy()
            return cls(values, np.isnan(values).nonzero()[0] if term.has_nulls() else _NO_ROWS)
        values, validity, offset = _buffers(term)
        rows = _unset_bits(validity) - offset
        return cls(values, rows[rows.searchsorted(0) : rows.searchsorted(len(term))])

    def filled(self, value: float, *, wide: bool = True) -> Array:
        """`wide` is 64 bits: in 32, a long sum is percents off. `reduceat` can cast, but then holds the GIL."""
        values = self.values.astype(np.float64 if wide else self.values.dtype, copy=bool(len(self.missing)))
        if len(self.missing):
            values[self.missing] = value
        return values


def has_many_nulls(term: pl.Series) -> bool:
    return len(term) >= _ROWS_WORTH_ARROW and term.null_count() > len(term) / 8


def known_rows(term: pl.Series) -> tuple[Ints, Column]:
    """Those of a term that has nulls, and a column of them alone."""
    values, validity, offset = _buffers(term)
    rows = _unpacked(validity)[offset : offset + len(term)].nonzero()[0]
    return rows, Column(values.take(rows), _NO_ROWS)


def _buffers(term: pl.Series) -> tuple[Array, Array, int]:
    """The values, the bitmap of those that are known, and the place of the first row in that."""
    array = (term if term.dtype in _TYPES else term.cast(pl.Float64)).to_arrow()
    validity, data = array.buffers()
    values = np.frombuffer(data, _TYPES.get(term.dtype, np.float64))
    values = (_unpacked(values) if term.dtype == pl.Boolean else values)[array.offset : array.offset + len(array)]
    return values, np.frombuffer(validity if term.has_nulls() else b"", np.uint8), array.offset


def _unpacked(bitmap: Array) -> Array:
    return np.unpackbits(bitmap, bitorder="little").view(bool)


def _unset_bits(bitmap: Array) -> Ints:
    """Nulls are few, so only the bytes that have any are unpacked.

    >>> _unset_bits(np.array([0b11111101, 0b11111111, 0b11111110], np.uint8))
    array([ 1, 16])
    """
    at = (bitmap != 0xFF).nonzero()[0]
    bits = _unpacked(~bitmap[at]).nonzero()[0]
    rows: Ints = at[bits >> 3] * 8 + (bits & 7)
    return rows
