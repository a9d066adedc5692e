"""Compute-bound or memory-bound.

A sample's arithmetic intensity is (pipe activity × peak FLOP/s) / (DRAM activity × peak bandwidth), and the
ridge is peak FLOP/s / peak bandwidth. The peaks cancel: on any GPU, a sample lies right of the ridge exactly
when its busiest pipe exceeds its DRAM activity.
"""

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, union
from gputelemetry.core.schema import PIPES
from gputelemetry.core.settings import Settings
from gputelemetry.engine.chunk import Chunk
from gputelemetry.engine.segments import Segments
from gputelemetry.metrics.activity import Activity, largest, ratio

SUMS = ("roofline_count", "weight", "compute_weight", "direct_work", "direct_activity")


def reduce(chunk: Chunk, segments: Segments, activity: Activity, settings: Settings) -> dict[str, Array]:
    pipes = [chunk.counters[name] for name in settings.roofline_pipes if name in chunk.counters]
    if not pipes or "dram_active" not in chunk.counters:
        return {}
    pipe, dram = largest(pipes, segments.rows), chunk.counters["dram_active"]
    unplaced = union(pipe.missing, dram.missing)
    work = np.maximum(pipe.values, dram.values)
    work[unplaced] = 0

    weight = work if settings.weigh_by_work else (work > 0).astype(np.float32)
    columns = {
        "roofline_count": segments.count(unplaced),
        "weight": segments.sum(weight),
        "compute_weight": segments.sum(weight * (pipe.values > dram.values)),
    }
    busy = activity.values.copy()
    busy[unplaced] = busy[activity.indirect] = 0
    is_same = weight is work and not work[activity.indirect].any()
    work[activity.indirect] = 0
    return columns | {
        "direct_work": columns["weight"] if is_same else segments.sum(work),
        "direct_activity": segments.sum(busy),
    }


def per_job() -> list[pl.Expr]:
    return [pl.col(SUMS).sum()]


def columns(settings: Settings) -> list[pl.Expr]:
    in_use = pl.col("used") > 0
    roof = pl.when(in_use).then(ratio(pl.col("direct_work"), pl.col("direct_activity")).clip(upper_bound=1))
    is_near_a_roof = (roof >= settings.min_roof_fraction).fill_null(True)
    share = pl.when(in_use & is_near_a_roof).then(ratio(pl.col("compute_weight"), pl.col("weight")))

    names = [pipe.removesuffix("_active") for pipe in PIPES]
    means = [pl.col(f"{pipe}_mean") for pipe in PIPES]
    busiest = pl.max_horizontal(means)
    named = list(zip(map(pl.lit, names), means, strict=True))
    used_pipes = pl.concat_list(pl.when(mean > settings.pipe_used_above).then(name) for name, mean in named)
    on_roofline = pl.max_horizontal(f"{pipe}_mean" for pipe in settings.roofline_pipes)
    return [
        roof.alias("roof_fraction"),
        share.alias("compute_share"),
        pl.when(busiest.is_not_null()).then(used_pipes.list.drop_nulls()).alias("pipes"),
        pl.coalesce(pl.when(mean == busiest, mean > 0).then(name) for name, mean in named).alias("dominant_pipe"),
        ratio(on_roofline, pl.col("dram_active_mean")).alias("intensity_ratio"),
    ]


def verdict(settings: Settings) -> list[pl.Expr]:
    """`bound` and `bound_reason`, from the first case that applies."""
    share, none_used = pl.col("compute_share"), (pl.col("activity_count") > 0) & (pl.col("used") == 0)
    pipes = "fp64_active" if tuple(settings.roofline_pipes) == ("fp64_active",) else "a pipe counter"
    of_what = "of its work" if settings.weigh_by_work else "of its working samples"
    cases: list[tuple[pl.Expr, str, str | pl.Expr]] = [
        (
            pl.col("attribution") == "ambiguous",
            "unknown",
            "The job held only some of its nodes' GPUs, and its record does not say which."
            " Add a prolog log or scontrol -d output to the job records, or classify a trace of just those GPUs.",
        ),
        (
            pl.col("observed_time").is_null(),
            "unknown",
            "There are no samples from the job's GPUs while it ran."
            " Check that the dumps cover its nodes and time, and the time zone of its record.",
        ),
        (
            none_used & (pl.col("doubtful") > 0),
            "unknown",
            "The counters show almost no activity, but a high power draw or the lack of a utilization counter"
            " leaves that in doubt. Collect gpu_util and power (DCGM fields 203 and 155) with the pipes.",
        ),
        (none_used, "idle", f"No GPU's mean activity was above {100 * settings.used_above:g}%."),
        (
            pl.col("roofline_count") == 0,
            "unknown",
            f"No sample has both dram_active and {pipes}, and utilization alone cannot tell the classes apart."
            " On a data-centre GPU, record DCGM fields 1004 to 1008, or use gputelemetry collect.",
        ),
        (
            pl.col("weight") == 0,
            "unknown",
            "The GPUs were busy, but the pipe and DRAM counters stayed at zero."
            " Check that DCGM profiling works, and collect all of fields 1004 to 1008.",
        ),
        (
            share.is_null(),
            "unknown",
            f"While busy, the job reached under {100 * settings.min_roof_fraction:g}% of either roof, so neither"
            " limits it. Collect all of DCGM fields 1004 to 1008, or profile it for latency.",
        ),
        (
            share > 0.5,
            "compute",
            pl.format(
                f"In {{}}% {of_what}, an arithmetic pipe was busier than the memory interface.",
                _percent(share),
            ),
        ),
        (
            pl.lit(True),
            "memory",
            pl.format(
                f"In {{}}% {of_what}, the memory interface was at least as busy as any arithmetic pipe measured.",
                _percent(1 - share),
            ),
        ),
    ]
    return [
        pl.coalesce(pl.when(case).then(pl.lit(bound)) for case, bound, _ in cases).alias("bound"),
        pl.coalesce(
            pl.when(case).then(pl.lit(reason) if isinstance(reason, str) else reason) for case, _, reason in cases
        ).alias("bound_reason"),
    ]


def _percent(share: pl.Expr) -> pl.Expr:
    # Rounded twice, so that the last bits of a sum cannot tip 62.5% one way or the other.
    return (100 * share).round(6).round().cast(pl.Int32)
