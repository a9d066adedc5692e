"""Small numpy tools for sorted arrays that are cut into runs of equal keys, and for the memory that arrays free."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Bools = NDArray[np.bool_]
Array = NDArray[Any]


def changes(*keys: Array) -> Bools:
    """Mark the first row, and each row at which any key differs from the row before."""
    changed = np.empty(len(keys[0]), bool)
    changed[:1] = True
    np.not_equal(keys[0][1:], keys[0][:-1], out=changed[1:])
    for key in keys[1:]:
        changed[1:] |= key[1:] != key[:-1]
    return changed


def run_starts(*keys: Array) -> Ints:
    """Find where each run of equal keys starts.

    >>> run_starts(np.array([7, 7, 3, 3, 3, 7]))
    array([0, 2, 5])
    """
    return changes(*keys).nonzero()[0]


def run_ends(starts: Ints, rows: int) -> Ints:
    """Find where each run ends, which is one past its last row."""
    return np.append(starts[1:], rows)[: len(starts)]


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Concatenate `range(start, start + length)` for each start and length.

    >>> ranges(np.array([10, 0]), np.array([2, 3]))
    array([10, 11,  0,  1,  2])
    """
    offsets = np.cumsum(lengths) - lengths
    joined: Ints = np.repeat(starts - offsets, lengths) + np.arange(lengths.sum())
    return joined


def search_within(values: Ints, lower: Ints, upper: Ints, targets: Ints) -> Ints:
    """Do `searchsorted` for each target in its own sorted, non-empty part `values[lower:upper]`.

    >>> search_within(np.array([1, 5, 9, 2, 4]), np.array([0, 3]), np.array([3, 5]), np.array([5, 7]))
    array([1, 5])
    """
    found = np.where(targets > values[upper - 1], upper, lower)
    inside = ((targets > values[lower]) & (found < upper)).nonzero()[0]
    below, last, targets = lower[inside], upper[inside] - 1, targets[inside]
    # All the searches take each halving step together. `below` stays on a value under its target.
    for power in reversed(range(int((last - below).max(initial=0)).bit_length())):
        ahead = np.minimum(below + (1 << power), last)
        below = np.where(values[ahead] < targets, ahead, below)
    found[inside] = below + 1
    return found


def stretches_of(series: Ints, starts: Ints, time: Ints, wanted: Ints, moments: Sequence[Ints]) -> tuple[Ints, Ints]:
    """Find the rows at which given moments fall in series that lie one after another, each sorted by `time`.

    `series` has their ids and `starts` their first rows. `wanted` is sorted, and names the series of each moment.
    Returns the places in `wanted` whose series exists; and for each list of moments, the first row at or after each.

    >>> stretches_of(np.array([7, 9]), np.array([0, 2]), np.array([1, 5, 2, 4]), np.array([8, 9]), [np.array([0, 3])])
    (array([1]), array([[3]]))
    """
    lowest = wanted.searchsorted(series)
    counts = wanted.searchsorted(series, side="right") - lowest
    found = ranges(lowest, counts)
    lower, upper = (np.tile(np.repeat(rows, counts), len(moments)) for rows in (starts, run_ends(starts, len(time))))
    rows = search_within(time, lower, upper, np.concatenate([moment[found] for moment in moments]))
    return found, rows.reshape(len(moments), -1)


def union(*parts: Ints) -> Ints:
    """Give the distinct values in order. For small arrays this is much quicker than `np.unique`."""
    values = np.sort(np.concatenate(parts))
    return values[changes(values)]


def keep_freed_memory() -> None:
    """Have glibc reuse freed arrays of a few megabytes, where it would return them and fault them in again.

    glibc reuses blocks up to the size of the largest one freed so far, 32 MiB at most, so this frees one that large.
    The block is never touched, so it costs nothing, and the kernels run a third faster.
    """
    np.empty(31 * 2**20, np.uint8)


def return_freed_memory() -> None:
    """Return the free gaps in glibc's heaps to the system.

    They grow with time, and polars and pyarrow cannot use them.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
