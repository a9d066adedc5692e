"""A term of a chunk, handed from polars to numpy."""

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, Ints

# polars' `to_numpy` is slow with nulls. Arrow shows the buffers as they are, but takes 40 ms to import.
_ROWS_WORTH_ARROW = 50_000


class Column:
    """Floats, of which those in the few rows that are `missing` mean nothing."""

    def __init__(self, term: pl.Series) -> None:
        if not term.dtype.is_float():
            term = term.cast(pl.Float64)
        if not term.has_nulls() or len(term) < _ROWS_WORTH_ARROW:
            self._values = term.to_numpy()
            self.missing = np.isnan(self._values).nonzero()[0] if term.has_nulls() else np.empty(0, np.intp)
            return
        array = term.to_arrow()
        validity, values = array.buffers()
        self._values = np.frombuffer(values, f"f{array.type.byte_width}")[array.offset : array.offset + len(array)]
        rows = _unset_bits(np.frombuffer(validity, np.uint8)) - array.offset
        self.missing = rows[rows.searchsorted(0) : rows.searchsorted(len(array))]

    def filled(self, value: float, *, wide: bool = True) -> Array:
        """`wide` is 64 bits: in 32, a long sum is percents off. `reduceat` can cast, but then holds the GIL."""
        values = self._values.astype(np.float64 if wide else self._values.dtype, copy=bool(len(self.missing)))
        if len(self.missing):
            values[self.missing] = value
        return values


def _unset_bits(bitmap: Array) -> Ints:
    """Nulls are few, so only the bytes that have any are unpacked.

    >>> _unset_bits(np.array([0b11111101, 0b11111111, 0b11111110], np.uint8))
    array([ 1, 16])
    """
    at = (bitmap != 0xFF).nonzero()[0]
    bits = np.unpackbits(~bitmap[at], bitorder="little").view(bool).nonzero()[0]
    rows: Ints = at[bits >> 3] * 8 + (bits & 7)
    return rows
