"""Whom to talk to: each user's and each account's totals, and the largest causes of their lost hours."""

import polars as pl

from gputelemetry.diagnosis.rule import at_stake
from gputelemetry.fleet.accounting import each_finding
from gputelemetry.fleet.workload import having, totals

_MOST_CAUSES = 3  # nobody acts on more at once


def summaries(jobs: pl.DataFrame, who: str, changes: pl.DataFrame | None) -> pl.DataFrame:
    """Give a row for each user or account, with its totals, its largest `causes`, and its row of `changes`."""
    jobs = having(jobs, who, f"a record that names its {who}")
    jobs = jobs.with_columns(recoverable_gpu_hours=at_stake("job"), hours_held_up=at_stake("hardware"))
    table = jobs.group_by(who).agg(
        *totals(),
        pl.col("recoverable_gpu_hours", "hours_held_up", "hours_busy", "hours_unobserved").sum(),
        cut_jobs=(pl.col("share") < 1).sum(),
    )
    advice = each_finding(jobs).filter(pl.col("about") == "job").with_columns(pl.col("gpu_hours").fill_null(0))
    causes = (
        advice.sort("gpu_hours", "job_id", descending=True)
        .group_by(who, "id")
        .agg(pl.col("gpu_hours").sum(), pl.col("job_id", "name", "evidence", "advice").first(), jobs=pl.len())
        .sort("gpu_hours", "jobs", "id", descending=True)
        .group_by(who)
        .agg(causes=pl.struct(pl.exclude(who)).head(_MOST_CAUSES))
    )
    table = table.join(causes, on=who, how="left")
    if changes is not None:
        own = changes.filter(level=who).select(pl.col("name").alias(who), change=pl.struct(pl.all()))
        table = table.join(own, on=who, how="left")
    return table.sort("recoverable_gpu_hours", who, descending=[True, False])


def ranking(summaries: pl.DataFrame, who: str) -> pl.DataFrame:
    """Keep the users or accounts that have recoverable GPU-hours, each with the finding that costs it most."""
    recoverable = pl.col("recoverable_gpu_hours")
    return summaries.filter(recoverable > 0).select(
        *(who, "jobs", "gpu_hours", recoverable),
        recoverable_share=recoverable / pl.col("gpu_hours"),
        main_finding=pl.col("causes").list.first().struct["id"],
    )
