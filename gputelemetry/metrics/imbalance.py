"""Imbalance between a job's GPUs, window by window, and over time.

A *cell* is one GPU in one window. A window is named by its end.
"""

import numpy as np
import polars as pl

from gputelemetry.arrays import Array, changes, ranges, run_ends
from gputelemetry.chunk import Readings
from gputelemetry.metrics.segments import Segments
from gputelemetry.settings import Settings

CELLS = pl.Schema({"job": pl.UInt32, "series": pl.Int64, "window": pl.Int64, "sum": pl.Float64, "count": pl.Int64})
WINDOWS = pl.Schema({"job": pl.UInt32, "window": pl.Int64, "sum": pl.Float64, "gpus": pl.Int64, "peak": pl.Float64})


def reduce(time: Array, segments: Segments, activity: Readings) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the open cells, which another segment may add to, and the windows of all the other cells."""
    job, start, length = (segments.piece[name] for name in ("job", "start", "window"))
    # Dividing by one number is several times faster than by an array, and nearly all jobs share it.
    lengths = length[0] if (length == length[0]).all() else segments.spread(length, 1)
    number = segments.spread(start, 0)
    np.floor_divide(np.subtract(time, number, out=number), lengths, out=number)

    is_first = changes(number)
    is_first[segments.cuts] = True
    starts = np.flatnonzero(is_first)
    sums = np.add.reduceat(activity.values, starts, dtype=np.float64)
    counts = run_ends(starts, len(time)) - starts
    np.subtract.at(counts, np.searchsorted(starts, activity.missing, side="right") - 1, 1)

    first_cell, last_cell = np.searchsorted(starts, segments.first), np.searchsorted(starts, segments.end) - 1
    spans_two = np.flatnonzero(last_cell > first_cell)
    owner: Array = np.append(np.arange(len(segments)), spans_two)
    cell: Array = np.append(first_cell, last_cell[spans_two])
    open_cells = {
        "job": job[owner],
        "series": segments.piece["series"][owner],
        "window": start[owner] + (number[starts[cell]] + 1) * length[owner],
        "sum": sums[cell],
        "count": counts[cell],
    }

    inner = np.maximum(last_cell - first_cell - 1, 0)
    owner, cell = np.repeat(np.arange(len(segments)), inner), ranges(first_cell + 1, inner)
    if len(activity.missing):
        owner, cell = owner[counts[cell] > 0], cell[counts[cell] > 0]
    return open_cells, _windows(segments, owner, number[starts[cell]], sums[cell] / counts[cell])


def _windows(segments: Segments, owner: Array, number: Array, means: Array) -> dict[str, Array]:
    """Total the cells of each job and window, in a small grid: counting into bins beats any group-by."""
    jobs, example, row = np.unique(segments.piece["job"], return_index=True, return_inverse=True)
    first_number = np.full(len(jobs), np.iinfo(np.int64).max)
    row = row[owner]
    np.minimum.at(first_number, row, number)
    column = number - first_number[row]
    width = int(column.max(initial=0)) + 1
    key = row * width + column
    if len(jobs) * width > 16 * len(key):  # long gaps would make the grid huge and empty
        keys, key = np.unique(key, return_inverse=True)
    else:
        keys = np.arange(len(jobs) * width)

    gpus, peaks = np.bincount(key, minlength=len(keys)), np.zeros(len(keys))
    np.maximum.at(peaks, key, means)
    filled = np.flatnonzero(gpus)
    row, column = np.divmod(keys[filled], width)
    start, length = segments.piece["start"][example][row], segments.piece["window"][example][row]
    return {
        "job": jobs[row],
        "window": start + (first_number[row] + column + 1) * length,
        "sum": np.bincount(key, means, len(keys))[filled].astype(np.float64),
        "gpus": gpus[filled],
        "peak": peaks[filled],
    }


def close_cells(cells: pl.DataFrame) -> pl.DataFrame:
    """Turn cells that nothing more will be added to into rows of `WINDOWS`."""
    mean = pl.col("sum") / pl.col("count")
    return (
        cells.lazy()
        .group_by("job", "series", "window")
        .agg(pl.col("sum", "count").sum())
        .filter(pl.col("count") > 0)
        .select("job", "window", mean=mean)
        .group_by("job", "window")
        .agg(sum=pl.col("mean").sum(), gpus=pl.len().cast(pl.Int64), peak=pl.col("mean").max())
        .collect()
    )


def whole_windows(windows: pl.LazyFrame) -> pl.LazyFrame:
    """Bring together the rows that different chunks and slices gave for one window."""
    return windows.group_by("job", "window").agg(pl.col("sum", "gpus").sum(), pl.col("peak").max())


def spatial(windows: pl.LazyFrame, settings: Settings) -> pl.LazyFrame:
    """1 − mean / max over the GPUs in each window, averaged over the windows in which any GPU works.

    >>> one_of_four = pl.LazyFrame({"job": 0, "window": 0, "sum": 0.8, "gpus": 4, "peak": 0.8})
    >>> spatial(one_of_four, Settings()).collect()["spatial"].item()
    0.75
    """
    return (
        windows.filter(pl.col("peak") > settings.window_active_above)
        .select("job", spatial=1 - pl.col("sum") / pl.col("gpus") / pl.col("peak"))
        .group_by("job")
        .mean()
    )


def per_gpu() -> list[pl.Expr]:
    return [pl.when("used").then(1 - pl.col("activity_mean") / pl.col("activity_peak")).alias("temporal")]


def per_job() -> list[pl.Expr]:
    return [pl.col("temporal").max()]


def columns() -> list[pl.Expr]:
    # A frozen sampler repeats its last values, which would pass for perfectly steady work.
    temporal = pl.when(~pl.col("mostly_stale")).then(pl.col("temporal").clip(0, 1))
    return [
        pl.when(pl.col("used") > 0).then(pl.col("spatial").clip(0, 1)).alias("spatial_imbalance"),
        temporal.alias("temporal_imbalance"),
        (1 - temporal).alias("steadiness"),
    ]
