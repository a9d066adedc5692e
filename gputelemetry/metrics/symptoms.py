"""What the findings need to know of each GPU, beyond the job table's own columns."""

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, Bools, Ints, changes
from gputelemetry.core.schema import PIPES, SECOND
from gputelemetry.engine.chunk import Chunk
from gputelemetry.engine.segments import Segments
from gputelemetry.metrics.activity import Activity, first_known, largest, ratio

SUMS = ("activity_squares", "spinning", "spinning_power", "spinning_power_count", "masks", "slowed", "capped")
# Partials keep maxima, so a first time is kept as its negative.
PEAKS = ("last_work", "minus_first_throttled")

_SPINNING_ABOVE, _WORKING_ABOVE = 0.9, 0.01
_SLOWDOWN_BITS = 0x8 | 0x20 | 0x40 | 0x80  # hardware slowdown, software and hardware thermal, power brake
_POWER_CAP_BIT = 0x4
_MOST_GPUS_NAMED = 16


def reduce(chunk: Chunk, segments: Segments, activity: Activity) -> dict[str, Array]:
    columns = {"activity_squares": segments.sum(np.square(activity.values))}
    return columns | _spinning(chunk, segments, activity) | _throttling(chunk, segments)


def _spinning(chunk: Chunk, segments: Segments, activity: Activity) -> dict[str, Array]:
    """A GPU that waits in a collective runs a kernel all the time, yet moves and computes nothing."""
    if not (sources := [chunk.counters[name] for name in ("dram_active", "mem_util") if name in chunk.counters]):
        return {}
    traffic = first_known(sources, segments.rows)
    pipes = [chunk.counters[name] for name in PIPES if name in chunk.counters]
    works = largest([traffic, *pipes], segments.rows).values > _WORKING_ABOVE
    spins = ((activity.values > _SPINNING_ABOVE) > works).nonzero()[0]
    spins = spins[~traffic.is_missing(spins)]
    columns = {"spinning": segments.count_among(spins), "last_work": _last_time(works, chunk.time, segments)}
    if power := chunk.counters.get("power_w"):
        spins = spins[~power.is_missing(spins)]
        running = np.append(0, np.cumsum(power.values[spins], dtype=np.float64))
        columns["spinning_power"] = (
            running[spins.searchsorted(segments.end)] - running[spins.searchsorted(segments.first)]
        )
        columns["spinning_power_count"] = segments.count_among(spins)
    return columns


def _last_time(holds: Bools, time: Ints, segments: Segments) -> Array:
    """When something last held in each segment; NaN if it never did."""
    flips, last = changes(holds).nonzero()[0], segments.end - 1
    row = np.where(holds[last], last, flips[flips.searchsorted(last, side="right") - 1] - 1)
    return np.where(row >= segments.first, time[row], np.nan)


def _throttling(chunk: Chunk, segments: Segments) -> dict[str, Array]:
    if (masks := chunk.counters.get("throttle_reasons")) is None:
        return {}
    bits = masks.values.astype(np.uint8)
    rows = ((bits & (_SLOWDOWN_BITS | _POWER_CAP_BIT)) > 0).nonzero()[0]
    slowed = rows[(bits[rows] & _SLOWDOWN_BITS) > 0]
    first = np.append(slowed, segments.rows)[slowed.searchsorted(segments.first)]
    return {
        "masks": segments.count(masks.missing),
        "slowed": segments.count_among(slowed),
        "capped": segments.count_among(rows[(bits[rows] & _POWER_CAP_BIT) > 0]),
        "minus_first_throttled": np.where(first < segments.end, -chunk.time.take(first, mode="clip"), np.nan),
    }


def per_gpu() -> list[pl.Expr]:
    profiling = [pl.col(f"{name}_mean") for name in ("gr_active", "sm_active", "sm_occupancy", "dram_active", *PIPES)]
    is_zeroed = (
        (pl.col("gpu_util_mean") > 0.1) & (pl.col("dram_active_mean") == 0) & (pl.max_horizontal(profiling) == 0)
    )
    counted_w = ratio(pl.col("joules"), pl.col("measured_time") / SECOND)
    is_comparable = (pl.col("measured_time") >= 300 * SECOND) & pl.col("stale_from").is_null()
    # The counter spans gaps and the power readings do not, so after a long gap they may rightly differ.
    is_comparable &= pl.col("power_w_count") * pl.col("node_interval") >= 0.8 * pl.col("measured_time")
    return [
        # The mean weighted by itself: the level at which the GPU runs when it runs, whatever its rare spikes.
        pl.when("used").then(pl.col("activity_squares") / pl.col("activity_sum")).alias("running_level"),
        pl.when("used").then("activity_mean").alias("used_activity"),
        (is_zeroed | (pl.col("doubtful") & (pl.col("direct_count") > 0))).fill_null(False).alias("dead"),
        (pl.col("used") & (pl.col("direct_count") == 0)).alias("only_inferred"),
        (pl.col("spinning") * pl.col("node_interval")).alias("spinning_time"),
        ratio(pl.col("slowed"), pl.col("masks")).alias("slowed_share"),
        ratio(pl.col("capped"), pl.col("masks")).alias("capped_share"),
        pl.when(is_comparable).then(ratio(counted_w, pl.col("power_w_mean")) - 1).abs().alias("energy_misfit"),
    ]


def per_job() -> list[pl.Expr]:
    return [
        pl.col("running_level", "used_activity", "dead", "only_inferred", "spinning_time").sum(),
        pl.col("spinning_power", "spinning_power_count").sum(),
        pl.col(*PEAKS, "slowed_share", "capped_share", "energy_misfit", "idle_below_w", "last_sample").max(),
        pl.col("used_activity").min().alias("least_activity"),
        pl.col("used_activity").max().alias("most_activity"),
        pl.col("stale_from").min(),
    ]


def places(gpus: pl.LazyFrame, jobs: pl.LazyFrame) -> pl.LazyFrame:
    """Add to each job's summary the names of the GPUs that each finding would point at."""

    def worst(name: str, floor: float) -> pl.Expr:
        return (pl.col(name) > floor) & (pl.col(name) >= pl.col(name).max().over("job") / 2)

    level = pl.col("used_activity")
    is_uneven = level.min().over("job") < 0.9 * level.max().over("job")
    is_above = level > (level.min().over("job") + level.max().over("job")) / 2
    # Of the busier and the quieter GPUs, the smaller group is the one to look at.
    stands_out = is_above == (is_above.mean().over("job") <= 0.5)
    conditions = {
        "unused_at": pl.col("unused"),
        "dead_at": pl.col("dead"),
        "stale_at": pl.col("stale_from").is_not_null(),
        "uneven_at": is_uneven & stands_out,
        "slowed_at": worst("slowed_share", 0),
        "misfit_at": worst("energy_misfit", 0.05),
        "fullest_at": pl.col("hbm_peak_fraction") >= (pl.col("hbm_peak_fraction").max().over("job") - 0.01).clip(0.5),
    }
    for name, condition in conditions.items():
        named = (
            gpus.filter(condition)
            .sort("series")
            .group_by("job")
            .agg(pl.col("gpu_name").head(_MOST_GPUS_NAMED).alias(name))
        )
        jobs = jobs.join(named, on="job", how="left")
    return jobs
