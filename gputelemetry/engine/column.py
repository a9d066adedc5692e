"""A term of a chunk, handed from polars to numpy, and folded there over stretches of rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, Ints, union
from gputelemetry.metrics.definitions import Fold

# polars' `to_numpy` is slow with nulls. Arrow shows the buffers as they are, but takes 40 ms to import.
_ROWS_WORTH_ARROW = 50_000
_TYPES: dict[type, Any] = {pl.Float32: np.float32, pl.Float64: np.float64, pl.Int64: np.int64, pl.Boolean: bool}


@dataclass(frozen=True)
class Column:
    """Numbers or truth values, and a bitmap of the rows in which they are known. It is empty if all are."""

    values: Array
    validity: Array

    @classmethod
    def of(cls, term: pl.Series) -> "Column":
        if len(term) < _ROWS_WORTH_ARROW:
            values = term.cast(pl.Float64).to_numpy()
            return cls(values, np.packbits(~np.isnan(values), bitorder="little"))
        dtype = _TYPES.get(type(term.dtype))
        array = (term if dtype else term.cast(pl.Float64)).to_arrow()
        (validity, data), start = array.buffers(), array.offset
        values = _unpacked(np.frombuffer(data, np.uint8)) if dtype is bool else np.frombuffer(data, dtype or np.float64)
        validity = np.frombuffer(validity if array.null_count else b"", np.uint8)
        if start:
            validity = np.packbits(_unpacked(validity)[start:], bitorder="little")
        return cls(values[start : start + len(array)], validity)

    @cached_property
    def missing(self) -> Ints:
        return _set_bits(~self.validity, len(self.values))

    def filled(self, dtype: Any = np.float64) -> Array:
        """A copy with zeros for nulls, and one more at the end, so that `reduceat` can be given the end."""
        values = np.empty(len(self.values) + 1, dtype)
        values[:-1] = self.values
        values[self.missing] = values[-1] = 0
        return values

    def without_nulls(self, bounds: Ints) -> tuple["Column", Ints]:
        """The known rows alone, and the bounds among those."""
        known = _set_bits(self.validity, len(self.values))
        return Column(self.values.take(known), self.validity[:0]), known.searchsorted(bounds)

    def counts(self, bounds: Ints) -> Ints:
        """`bounds` has the first row and the end of each stretch in turn."""
        return _within(bounds - self.missing.searchsorted(bounds))

    def sums(self, bounds: Ints) -> Array:
        """In 32 bits, a long sum would be percents off. `reduceat` can cast, but then holds the GIL."""
        if self.values.dtype == bool:
            return _within(self.filled(bool).nonzero()[0].searchsorted(bounds))
        return np.where(_within(bounds), np.add.reduceat(self.filled(), bounds)[::2], 0)

    def extremes(self, how: Fold, bounds: Ints) -> Array:
        """Those of each run of known rows come first, which needs no copy."""
        in_run, of_runs = (np.maximum, np.fmax) if how == "max" else (np.minimum, np.fmin)
        cuts = union(bounds, self._run_bounds)
        cuts = cuts[cuts < len(self.values)]
        runs = np.where(self._run_bounds.searchsorted(cuts, "right") % 2, in_run.reduceat(self.values, cuts), np.nan)
        extremes = of_runs.reduceat(np.append(runs, np.nan), cuts.searchsorted(bounds))[::2]
        return np.where(_within(bounds), extremes, np.nan)

    def outermost(self, how: Fold, bounds: Ints) -> Array:
        """The `extremes` of values that rise within each stretch: its first or its last that is known."""
        first, end, runs = bounds[::2], bounds[1::2], self._run_bounds
        if how == "max":
            at = runs.searchsorted(end)
            rows = np.where(at % 2, end, np.append(0, runs)[at]) - 1
        else:
            at = runs.searchsorted(first, "right")
            rows = np.where(at % 2, first, np.append(runs, len(self.values))[at])
        return np.where((rows >= first) & (rows < end), self.values.take(rows, mode="clip"), np.nan)

    @cached_property
    def _run_bounds(self) -> Ints:
        """The first row and the end of each run of known rows, in turn."""
        if not len(self.validity):
            return np.array([0, len(self.values)])
        return np.diff(_unpacked(self.validity)[: len(self.values)], prepend=False, append=False).nonzero()[0]


def _within(rows_before: Ints) -> Ints:
    return rows_before[1::2] - rows_before[::2]


def _unpacked(bitmap: Array) -> Array:
    return np.unpackbits(bitmap, bitorder="little").view(bool)


def _set_bits(bitmap: Array, rows: int) -> Ints:
    """They are few, so only the bytes that have any are unpacked.

    >>> _set_bits(np.array([0b00000010, 0, 0b00000011], np.uint8), rows=17)
    array([ 1, 16])
    """
    at = (bitmap != 0).nonzero()[0]
    bits = _unpacked(bitmap[at]).nonzero()[0]
    found: Ints = (at * 8)[bits >> 3] + (bits & 7)
    return found[: found.searchsorted(rows)]
