"""One job's samples boiled down to what a plot can show, in memory that does not grow with the job's length."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import polars as pl

from gputelemetry.core.schema import DIRECT_ACTIVITY, PIPES, SAMPLES, conform

_MOST_BINS = 240
_MOST_POINTS = 6000
MEASURES = ("activity", "pipe", "dram_active", "power_w", "hbm_used_mib")


@dataclass(frozen=True)
class Picture:
    """`cells` has the mean of each of `MEASURES` by `node`, `gpu` and `bin`; `points` has a sample of the samples."""

    cells: pl.DataFrame
    points: pl.DataFrame
    bins: int
    bin_s: float


def picture_of(frames: Iterable[pl.DataFrame], start: int, end: int, interval: int, samples: float) -> Picture:
    """`samples` is about how many the frames hold."""
    # Narrower bins would come out empty wherever jitter moves a sample across their edge.
    width = max(-(-(end - start) // _MOST_BINS), 2 * interval if end - start > 4 * interval else interval)
    bins = max((end - start - interval) // width + 1, 1)  # a sliver at the end joins the bin before it
    number = ((pl.col("time") - start) // width).clip(upper_bound=bins - 1)
    pipe = pl.max_horizontal(PIPES)
    activity = pl.coalesce(*DIRECT_ACTIVITY, pl.max_horizontal(pipe, "dram_active"))
    sums, points = [], []
    for frame in chain([SAMPLES.to_frame()], frames):
        rows = conform(frame, SAMPLES).with_columns(activity=activity, pipe=pipe, bin=number)
        values = pl.col(MEASURES).cast(pl.Float64)
        sums.append(rows.group_by("node", "gpu", "bin").agg(values.sum(), values.count().name.suffix("_count")))
        placed = rows.select("pipe", "dram_active").filter(pl.col("pipe") > 0, pl.col("dram_active") > 0)
        points.append(placed.sample(fraction=min(_MOST_POINTS / max(samples, 1), 1), seed=0))
        if len(sums) > 64:
            sums = [pl.concat(sums).group_by("node", "gpu", "bin").sum()]
    cells = pl.concat(sums).group_by("node", "gpu", "bin").sum()
    means = ((pl.col(name) / pl.col(f"{name}_count")).fill_nan(None) for name in MEASURES)
    cells = cells.select(pl.col("node").cast(pl.String), "gpu", "bin", *means)
    return Picture(cells, pl.concat(points), bins, width / 1e6)
