"""What to buy: which part of a GPU really held jobs back, and how much memory they needed."""

import polars as pl

from gputelemetry.diagnosis.time_shares import WORKING_HOURS
from gputelemetry.fleet.workload import having, totals, with_shares

NO_NEED, NOT_KNOWN = "none of them", "not known"
_NEEDS = ["bandwidth", "fp64", "fp32", "fp16", "tensor", "int", "links", NO_NEED, NOT_KNOWN]
_HBM_SIZES_GB = (16, 24, 32, 40, 48, 80, 96, 141, 192, 288)


def hardware_needs(jobs: pl.DataFrame) -> pl.DataFrame:
    """Total the GPU-hours by the hardware that limited them. Classes would mislead: most jobs are far from a roof."""
    limiter = pl.col("limiter").fill_null("unknown")
    of_limiter = {"bandwidth": "bandwidth", "communication": "links", "transfer": "links", "unknown": NOT_KNOWN}
    need = (
        pl.when(limiter == "compute")
        .then(pl.col("dominant_pipe").fill_null(NOT_KNOWN))
        .otherwise(limiter.replace_strict(of_limiter, default=NO_NEED))
    )
    having(jobs, "limiter", "a limiter, which the tables of version 0.1 lack")
    # Only working time has a limiter. A job is counted once, under that; and whole, if its hours are not split.
    waits = pl.sum_horizontal("hours_unused", "hours_startup", "hours_tail")
    unobserved, is_split = pl.col("hours_unobserved"), pl.col("hours_unobserved") < pl.col("gpu_hours")
    parts = pl.concat(
        jobs.select(limited_by=key, jobs=pl.lit(count, pl.UInt32), gpu_hours=hours)
        for key, count, hours in (
            (need, 1, pl.when(is_split).then(WORKING_HOURS).otherwise("gpu_hours")),
            (pl.lit(NO_NEED), 0, waits),
            (pl.lit(NOT_KNOWN), 0, unobserved * is_split),
        )
    )
    table, found = pl.DataFrame({"limited_by": _NEEDS}), parts.group_by("limited_by").sum()
    return with_shares(table.join(found, on="limited_by", how="left", maintain_order="left").fill_null(0))


def hbm_fit(jobs: pl.DataFrame) -> pl.DataFrame:
    """Total, for each size that cards come in, the jobs whose peak fits.

    The last size is the first to hold them all.
    """
    known = having(
        jobs.select("bound", "gpu_hours", "hbm_peak_mib").remove(bound="idle"), "hbm_peak_mib", "readings of HBM use"
    )
    rows = []
    for size in _HBM_SIZES_GB:
        fitting = known.filter(pl.col("hbm_peak_mib") <= size * 1024)
        rows.append(fitting.select(pl.lit(size).alias("hbm_gib"), *totals()))
        if fitting.height == known.height:
            break
    return pl.concat(rows).with_columns(
        job_share=pl.col("jobs") / known.height,
        gpu_hour_share=(pl.col("gpu_hours") / known["gpu_hours"].sum()).fill_nan(None),
    )
