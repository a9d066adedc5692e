"""Where a job's GPU-hours went: seven parts that add up to its allocation.

A window keeps only the sum, count and peak of its GPUs' activities, because which GPUs count as used is not known
until the job ends. Each window's time is therefore shared out in proportion to the job's observed time on used,
unused and doubtful GPUs. That is exact unless the job has both gaps and GPUs that it did not use.
"""

import polars as pl

from gputelemetry.core.schema import HOUR
from gputelemetry.core.settings import Settings
from gputelemetry.metrics.activity import ratio


def phases(windows: pl.LazyFrame, timing: pl.LazyFrame, settings: Settings) -> pl.LazyFrame:
    """Total each job's windows before, between and after the first and the last in which a GPU works."""
    window, length = pl.col("window"), pl.col("length")
    edges = (
        windows.filter(pl.col("peak") > settings.window_active_above)
        .group_by("job")
        .agg(first_active=window.min(), last_active=window.max())
    )
    duration = (pl.min_horizontal(window, "end") - (window - length)).cast(pl.Float64)
    is_before = (window < pl.col("first_active")).fill_null(True)
    is_after = (window > pl.col("last_active")).fill_null(False)
    working = duration * (~is_before & ~is_after)
    totals = (
        windows.join(timing.select("job", "end", length="window").join(edges, on="job", how="left"), on="job")
        .select(
            "job",
            before_time=duration * is_before * pl.col("gpus"),
            after_time=duration * is_after * pl.col("gpus"),
            working_time=working * pl.col("gpus"),
            peak_time=working * pl.col("gpus") * pl.col("peak"),
            busy_time=working * pl.col("sum"),
        )
        .group_by("job")
        .sum()
    )
    spans = edges.join(timing, on="job").select(
        "job", work_from=pl.col("first_active") - window, work_until=pl.min_horizontal("last_active", "end")
    )
    return totals.join(spans, on="job", how="left")


def per_gpu() -> list[pl.Expr]:
    seen = pl.col("activity_count") * pl.col("node_interval")
    return [
        seen.alias("seen"),
        (seen * pl.col("used")).alias("seen_used"),
        (seen * pl.col("unused")).alias("seen_unused"),
        (seen * ~pl.col("used") * pl.col("activity_mean")).alias("stray_activity"),
    ]


def per_job() -> list[pl.Expr]:
    return [pl.col("seen", "seen_used", "seen_unused", "stray_activity").sum()]


def columns() -> list[pl.Expr]:
    observed = pl.sum_horizontal("before_time", "working_time", "after_time")
    # A window that a suspension cuts is counted whole, which can add up to more than the job held.
    scale = ratio(pl.col("gpu_time"), observed).clip(upper_bound=1) / HOUR
    used, unused, stray = (
        ratio(pl.col(name), pl.col("seen")) for name in ("seen_used", "seen_unused", "stray_activity")
    )
    peak = used * pl.col("peak_time")
    busy = pl.min_horizontal(pl.col("busy_time") - stray * pl.col("working_time"), peak).clip(0)
    times = {
        "hours_busy": busy,
        "hours_imbalance": peak - busy,
        "hours_stalled": used * pl.col("working_time") - peak,
        "hours_startup": used * pl.col("before_time"),
        "hours_tail": used * pl.col("after_time"),
        "hours_unused": unused * observed,
    }
    return [(time * scale).fill_null(0).clip(0).alias(name) for name, time in times.items()]


def unobserved() -> pl.Expr:
    """What `columns` leaves over."""
    rest = pl.col("gpu_hours") - pl.sum_horizontal(pl.col("^hours_.*$"))
    return pl.when(rest > 1e-12 * pl.col("gpu_hours")).then(rest).otherwise(0.0).alias("hours_unobserved")
