"""One job's samples boiled down to what a plot can show, in memory that does not grow with the job's length."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import polars as pl

from gputelemetry.core.schema import COUNTERS, DIRECT_ACTIVITY, PIPES, SAMPLES, conform
from gputelemetry.metrics.symptoms import _POWER_CAP_BIT, _SLOWDOWN_BITS

_MOST_BINS = 240
_MOST_POINTS = 6000
_GPU = ("node", "gpu")
_MEASURES = (*COUNTERS, "activity", "pipe", "is_capped", "is_slowed")


@dataclass(frozen=True)
class Picture:
    """`points` is a random choice of the samples that have a place on the roofline.

    `cells` has a row for each `node`, `gpu` and `bin` of time, with the mean of each counter that the job has, of
    `activity` and of the busiest `pipe`. Two counters have no mean: `energy_j` is what was used since the job's start,
    and `throttle_reasons` is the share of samples that were capped (`is_capped`) or slowed (`is_slowed`).
    """

    cells: pl.DataFrame
    points: pl.DataFrame
    bins: int
    bin_s: float


def picture_of(frames: Iterable[pl.DataFrame], start: int, end: int, interval: int, samples: float) -> Picture:
    """Each GPU's samples come in order of time. `samples` is about how many the frames hold."""
    # Narrower bins would come out empty wherever jitter moves a sample across their edge.
    width = max(-(-(end - start) // _MOST_BINS), 2 * interval if end - start > 4 * interval else interval)
    bins = max((end - start - interval) // width + 1, 1)  # a sliver at the end joins the bin before it
    number = ((pl.col("time") - start) // width).clip(upper_bound=bins - 1)
    sums: list[pl.DataFrame] = []
    points, latest = [], SAMPLES.to_frame()
    for frame in chain([latest], frames):
        rows = conform(frame, SAMPLES)
        points.append(_roofline_points(rows).sample(fraction=min(_MOST_POINTS / max(samples, 1), 1), seed=0))
        rows, latest = _with_energy_steps(rows, latest)
        sums.append(_sums(rows.with_columns(*_derived(), bin=number)))
        if len(sums) > 64:
            sums = [_merged(sums)]
    return Picture(_means(_merged(sums)), pl.concat(points), bins, width / 1e6)


def _derived() -> list[pl.Expr]:
    pipe = pl.max_horizontal(PIPES)
    is_capped, is_slowed = ((pl.col("throttle_reasons") & bits) > 0 for bits in (_POWER_CAP_BIT, _SLOWDOWN_BITS))
    return [
        pl.coalesce(*DIRECT_ACTIVITY, pl.max_horizontal(pipe, "dram_active")).alias("activity"),
        pipe.alias("pipe"),
        is_capped.alias("is_capped"),
        is_slowed.alias("is_slowed"),
        (is_capped | is_slowed).alias("throttle_reasons"),
    ]


def _roofline_points(rows: pl.DataFrame) -> pl.DataFrame:
    pipe, dram = pl.max_horizontal(PIPES), pl.col("dram_active")
    return rows.filter(pipe > 0, dram > 0).select(
        *PIPES,
        dram,
        pl.col("gpu_model").cast(pl.String),
        hbm_capacity_mib=pl.col("hbm_total_mib").cast(pl.Float64),
        bound=pl.when(pipe > dram).then(pl.lit("compute")).otherwise(pl.lit("memory")),
        intensity=pipe / dram,
        rate=pipe,
    )


def _with_energy_steps(rows: pl.DataFrame, latest: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Make `energy_j` the joules of the step to each sample. `latest` has each GPU's reading before these rows."""
    if not rows["energy_j"].count():
        return rows, latest
    both = pl.concat([latest, rows], how="vertical").with_columns(is_new=pl.int_range(pl.len()) >= latest.height)
    both = both.sort("time", maintain_order=True)
    latest = both.drop_nulls("energy_j").unique(_GPU, keep="last").drop("is_new")
    joules = (pl.col("energy_j") - pl.col("energy_j").forward_fill().shift()).clip(0).over(_GPU)
    return both.with_columns(energy_j=joules).filter("is_new"), latest


def _sums(rows: pl.DataFrame) -> pl.DataFrame:
    values = pl.col([name for name in _MEASURES if rows[name].count()]).cast(pl.Float32)
    return rows.group_by(*_GPU, "bin").agg(values.sum(), values.count().name.suffix("_count"))


def _merged(sums: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(sums, how="diagonal").group_by(*_GPU, "bin").sum()


def _means(sums: pl.DataFrame) -> pl.DataFrame:
    def mean(name: str) -> pl.Expr:
        total, count = pl.col(name), pl.col(f"{name}_count")
        value = total.cum_sum().over(_GPU, order_by="bin") if name == "energy_j" else total / count
        return pl.when(count > 0).then(value)

    return sums.select(
        pl.col("node").cast(pl.String), "gpu", "bin", *(mean(name) for name in _MEASURES if name in sums)
    )
