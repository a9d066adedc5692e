"""Small numpy tools for sorted arrays that are cut into runs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Bools = NDArray[np.bool_]
Array = NDArray[Any]


def changes(*keys: Array) -> Bools:
    """Mark the first row, and each row at which any key differs from the row before."""
    changed = np.zeros(len(keys[0]), bool)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return changed


def run_starts(*keys: Array) -> Ints:
    """Find where each run of equal keys starts.

    >>> run_starts(np.array([7, 7, 3, 3, 3, 7]))
    array([0, 2, 5])
    """
    return np.flatnonzero(changes(*keys))


def run_ends(starts: Ints, rows: int) -> Ints:
    """Find where each run ends, which is one past its last row."""
    return np.append(starts[1:], rows)[: len(starts)]


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Join many `range(start, start + length)`.

    >>> ranges(np.array([10, 0]), np.array([2, 3]))
    array([10, 11,  0,  1,  2])
    """
    offsets = np.cumsum(lengths) - lengths
    return np.repeat(starts - offsets, lengths) + np.arange(lengths.sum())


def search_within(values: Ints, lower: Ints, upper: Ints, targets: Ints) -> Ints:
    """Do `searchsorted` for each target in its own sorted, non-empty stretch `values[lower:upper]`.

    >>> search_within(np.array([1, 5, 9, 2, 4]), np.array([0, 3]), np.array([3, 5]), np.array([5, 7]))
    array([1, 5])
    """
    lower, upper = (
        np.where(targets > values[upper - 1], upper, lower),
        np.where(targets <= values[lower], lower, upper),
    )
    while len(open_ := np.flatnonzero(lower < upper)):
        middle = (lower[open_] + upper[open_]) // 2
        below = values[middle] < targets[open_]
        lower[open_[below]] = middle[below] + 1
        upper[open_[~below]] = middle[~below]
    return lower
