"""How busy each GPU was, and whether it was used at all."""

from dataclasses import dataclass
from functools import reduce as fold

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, Ints
from gputelemetry.core.schema import AVERAGED, DIRECT_ACTIVITY, PIPES
from gputelemetry.core.settings import Settings
from gputelemetry.engine.chunk import Chunk, Readings
from gputelemetry.engine.segments import Segments

SUMS = (*(f"{name}_{part}" for name in ("activity", *AVERAGED) for part in ("sum", "count")), "direct_count")
PEAKS = ("activity_peak",)


@dataclass(frozen=True)
class Activity(Readings):
    """`indirect` lists the rows that have none of the three direct counters."""

    indirect: Ints


def largest(counters: list[Readings], rows: int) -> Readings:
    """The largest known value in each row."""
    if not counters:
        return Readings(np.zeros(rows, np.float32), np.arange(rows))
    missing = counters[0].missing
    for counter in counters[1:]:
        missing = missing[counter.is_missing(missing)]
    return Readings(fold(np.maximum, (counter.values for counter in counters)), missing)


def first_known(counters: list[Readings], rows: int) -> Readings:
    """The first known value in each row."""
    first = largest(counters[:1], rows)
    if not len(first.missing) or len(counters) < 2:
        return first
    values, missing = first.values.copy(), first.missing
    for counter in counters[1:]:
        values[missing] = counter.values[missing]
        missing = missing[counter.is_missing(missing)]
    return Readings(values, missing)


def of(chunk: Chunk) -> Activity:
    """Each sample's first known direct counter; failing that, the largest of its pipes and DRAM."""
    counters = [chunk.counters[name] for name in DIRECT_ACTIVITY if name in chunk.counters]
    direct = first_known(counters, len(chunk.time))
    values, missing, indirect = direct.values, direct.missing, direct.missing
    if not len(indirect):
        return Activity(values, missing, indirect)
    values = values.copy()
    for counter in (chunk.counters[name] for name in (*PIPES, "dram_active") if name in chunk.counters):
        values[indirect] = np.maximum(values[indirect], counter.values[indirect])
        missing = missing[counter.is_missing(missing)]
    return Activity(values, missing, indirect)


def reduce(chunk: Chunk, segments: Segments, activity: Activity) -> dict[str, Array]:
    columns = {"activity_peak": segments.max(activity), "direct_count": segments.count(activity.indirect)}
    sums: dict[int, Array] = {}  # the activity is usually one of the counters, whose sum then serves for both
    for name in ("activity", *AVERAGED):
        if readings := activity if name == "activity" else chunk.counters.get(name):
            if id(readings.values) not in sums:
                sums[id(readings.values)] = segments.sum(readings.values)
            columns[f"{name}_sum"] = sums[id(readings.values)]
            columns[f"{name}_count"] = segments.count(readings.missing)
    return columns


def per_gpu(settings: Settings) -> list[pl.Expr]:
    names = ("activity", *AVERAGED)
    return [
        *(ratio(pl.col(f"{name}_sum"), pl.col(f"{name}_count")).alias(f"{name}_mean") for name in names),
        (pl.col("power_limit_w") / 2).fill_null(settings.idle_power_below_w).alias("idle_below_w"),
    ]


def usage(settings: Settings) -> list[pl.Expr]:
    """Whether a GPU is `used`, `unused` or `doubtful`; all null without activity readings.

    A GPU that seems to do nothing is only called unused on direct evidence, and at the power of an idle one.
    """
    used = pl.col("activity_mean") > settings.used_above
    believable = (pl.col("direct_count") > 0) & (pl.col("power_w_mean") < pl.col("idle_below_w")).fill_null(True)
    return [
        used.alias("used"),
        pl.when(used.is_not_null()).then(~used & believable).alias("unused"),
        pl.when(used.is_not_null()).then(~used & ~believable).alias("doubtful"),
    ]


def per_job() -> list[pl.Expr]:
    return [
        pl.col(f"{name}_mean" for name in ("activity", *AVERAGED)).mean(),
        pl.col("used", "unused", "doubtful").sum(),
        pl.col("activity_count").sum(),
    ]


def columns() -> list[pl.Expr]:
    observed = pl.col("activity_count").fill_null(0) * pl.col("interval").fill_null(0)
    return [
        ratio(observed, pl.col("gpu_time")).clip(upper_bound=1).fill_null(0).alias("coverage"),
        pl.when(pl.col("activity_count") > 0).then("unused").alias("unused_gpus"),
    ]


def ratio(numerator: pl.Expr, denominator: pl.Expr) -> pl.Expr:
    """A quotient that is null, not infinite or NaN, when there is nothing to divide by."""
    return pl.when(denominator > 0).then(numerator / denominator)
