"""A heterogeneous job has a record for each of its parts, `50+0` and `50+1`, and is also one job, `50`."""

from dataclasses import replace

import polars as pl

from gputelemetry.core.schema import conform
from gputelemetry.jobs.allocation import Allocation
from gputelemetry.jobs.gpu_log import whole_job_id


def as_one(parts: Allocation, records: pl.DataFrame) -> Allocation:
    """Make one job of the parts. If one of them is `ambiguous`, so is the whole."""
    if parts.jobs.height < 2:
        return parts
    is_known = "ambiguous" not in parts.jobs["attribution"]
    whole = parts.jobs.with_columns(
        pl.col("job", "start").min(),
        pl.col("end", "elapsed_us", "is_open", "open_runs", "obstacle", "is_stale").max(),
        pl.sum("open_gpus"),
        pl.when(~pl.col("gpu_time").has_nulls()).then(pl.sum("gpu_time")),
        pl.when(pl.n_unique("gpu_model") == 1).then("gpu_model"),
        job_id=whole_job_id(),
        nodes=records["hosts"].explode().n_unique(),
        gpus=pl.sum("gpus"),
        attribution=pl.lit("exact" if is_known else "ambiguous"),
    ).head(1)
    holdings = parts.holdings.with_columns(job=pl.lit(whole["job"][0], pl.UInt32))
    return replace(parts, jobs=conform(whole, parts.jobs.schema), holdings=holdings if is_known else holdings.clear())
