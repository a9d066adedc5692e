"""Fold a term by window: its mean on each GPU, and then the sum, peak and number of those means.

A *cell* is one GPU in one window. A window is named by its end.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, Floats, Ints, changes, run_ends, run_starts
from gputelemetry.metrics.folding.segments import Segments
from gputelemetry.metrics.folding.term_values import TermValues

_WINDOW = {"job": pl.UInt32, "window_end": pl.Int64, "sum": pl.Float64}
CELLS = pl.Schema({**_WINDOW, "series": pl.Int64, "count": pl.Int64})
WINDOWS = pl.Schema({**_WINDOW, "gpus": pl.Int64, "peak": pl.Float64})
_NO_JOB = -(2**62)  # an origin that puts a row past every bin


def reduce(
    time: Ints, segments: Segments, term: TermValues, weights: Floats
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Give each segment's first and last cell, which other segments may add to, and the windows of all other cells."""
    bins, length = _Bins(time, segments), segments.piece["window_us"]
    # Dividing by one number is several times faster than by an array, and nearly all jobs share it.
    lengths = length[0] if (length == length[0]).all() else segments.spread(length, 1, len(time))
    row_bins = segments.spread(bins.origins, _NO_JOB, len(time))
    np.floor_divide(np.subtract(time, row_bins, out=row_bins), lengths, out=row_bins)

    is_first = changes(row_bins)
    is_first[segments.first] = True
    starts = np.flatnonzero(is_first)
    cell_bins, sums = row_bins[starts], np.add.reduceat(term.weighted(weights), starts)
    # Cells have few rows, so differences of a running sum are quicker than a sum of each. Whole numbers stay exact.
    known = TermValues(weights, term.validity).filled() if len(term.missing) else weights
    counts = np.diff(np.cumsum(known, dtype=np.int64)[run_ends(starts, len(time)) - 1], prepend=0)

    first_cell, last_cell = np.searchsorted(starts, segments.first), np.searchsorted(starts, segments.end) - 1
    has_two_cells = np.flatnonzero(last_cell > first_cell)
    owner: Array = np.append(np.arange(len(segments)), has_two_cells)
    cell: Array = np.append(first_cell, last_cell[has_two_cells])
    open_cells = {
        "job": segments.piece["job"][owner],
        "series": segments.piece["series"][owner],
        "window_end": bins.origins[owner] + (cell_bins[cell] + 1) * length[owner],
        "sum": sums[cell],
        "count": counts[cell],
    }

    empty = np.flatnonzero(counts == 0)
    cell_bins[cell] = cell_bins[empty] = bins.count
    counts[empty] = 1
    return open_cells, bins.totals(np.minimum(cell_bins, bins.count, out=cell_bins), sums / counts)


class _Bins:
    """Bins number each window of each job in a chunk, since counting into bins is faster than any group-by.

    A row's bin is (time − its segment's origin) // window. The bin `count` takes what is not wanted.
    """

    def __init__(self, time: Array, segments: Segments) -> None:
        self._jobs, example, job = np.unique(segments.piece["job"], return_index=True, return_inverse=True)
        start, self._length = (segments.piece[name][example] for name in ("start", "window_us"))
        earliest, latest = time[segments.first[example]], time[segments.first[example]]
        np.minimum.at(earliest, job, time[segments.first])
        np.maximum.at(latest, job, time[segments.end - 1])
        first, last = (earliest - start) // self._length, (latest - start) // self._length
        self._ends = np.cumsum(last - first + 1)
        self._origins = start + (last + 1 - self._ends) * self._length
        self.origins, self.count = self._origins[job], int(self._ends[-1])

    def totals(self, bins: Array, means: Array) -> dict[str, Array]:
        if self.count > 16 * len(bins):  # long gaps would leave nearly all of a huge array empty
            numbers, bins = np.unique(bins, return_inverse=True)
        else:
            numbers = np.arange(self.count + 1)
        gpus, peaks = np.bincount(bins, minlength=len(numbers)), np.zeros(len(numbers))
        np.maximum.at(peaks, bins, means)
        filled = np.flatnonzero((gpus > 0) & (numbers < self.count))
        job = np.searchsorted(self._ends, numbers[filled], side="right")
        return {
            "job": self._jobs[job],
            "window_end": self._origins[job] + (numbers[filled] + 1) * self._length[job],
            "sum": np.bincount(bins, means, len(numbers))[filled],
            "gpus": gpus[filled],
            "peak": peaks[filled],
        }


def close_cells(cells: pl.DataFrame) -> pl.DataFrame:
    """Turn cells that nothing more will be added to into rows of `WINDOWS`, one for each."""
    mean = pl.col("sum") / pl.col("count")
    return (
        cells.lazy()
        .group_by("job", "series", "window_end")
        .agg(pl.col("sum", "count").sum())
        .filter(pl.col("count") > 0)
        .select("job", "window_end", sum=mean, gpus=pl.lit(1, pl.Int64), peak=mean)
        .collect(engine="in-memory")
    )


def joined_windows(parts: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Merge the parts into one row for each window, in order. They are mostly sorted, so sorting beats hashing."""
    if (rows := pl.concat(parts, rechunk=True)).is_empty():
        return rows
    job, end = rows["job"].to_numpy(), rows["window_end"].to_numpy()
    order = np.argsort(job + 1j * end, kind="stable")  # complex numbers sort by one part and then by the other
    starts = run_starts(job[order], end[order])
    folded = {
        name: fold.reduceat(rows[name].to_numpy()[order], starts)
        for name, fold in (("sum", np.add), ("gpus", np.add), ("peak", np.maximum))
    }
    return pl.DataFrame({"job": job[order[starts]], "window_end": end[order[starts]], **folded}, WINDOWS)


def whole_windows(parts: pl.DataFrame, cells: pl.DataFrame, timing: pl.DataFrame) -> pl.LazyFrame:
    """Give the windows of jobs that have ended, each with its `window_start`. `timing` has those jobs."""
    rows, timing = joined_windows([parts, close_cells(cells)]).filter(pl.col("gpus") > 0), timing.sort("job")
    own = timing.select("window_us", "end")[timing["job"].to_numpy().searchsorted(rows["job"].to_numpy())]
    end = pl.col("window_end")
    bounds = {"window_start": end - own["window_us"], "window_end": pl.min_horizontal(end, own["end"])}
    return rows.with_columns(**bounds).set_sorted("job").lazy()
