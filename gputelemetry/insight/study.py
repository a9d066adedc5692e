"""The study of a fleet: every analysis of a job table, or the reason why it cannot be made."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import polars as pl

from gputelemetry.core.errors import TelemetryError
from gputelemetry.insight import accounting, class_energy, workload
from gputelemetry.insight.headlines import headlines
from gputelemetry.insight.job_table import load_job_table
from gputelemetry.metrics.columns import JOB_TABLE

Analysis = Callable[[pl.DataFrame], pl.DataFrame]
MIN_DURATION_S = 180

_OF_ALL_JOBS: dict[str, Analysis] = {
    "hours": accounting.hours,
    "allocation": accounting.allocation,
    "findings": accounting.findings,
    "users": partial(accounting.ranking, who="user"),
    "accounts": partial(accounting.ranking, who="account"),
    "daily": accounting.daily,
    "coverage": accounting.coverage,
    "suspect_gpus": accounting.suspect_gpus,
}
_OF_KEPT_JOBS: dict[str, Analysis] = {
    "sizes": workload.sizes,
    "pipes": workload.pipes,
    "classes": workload.classes,
    "roofline": workload.roofline,
    "imbalance": workload.imbalance,
    "unused": workload.unused,
    "memory": workload.memory,
    "memory_requests": workload.memory_requests,
    "correlations": workload.correlations,
    "energy_by_size": class_energy.by_size,
    "energy_by_model": class_energy.by_model,
    "energy_ratio": class_energy.ratio,
}


class Study:
    """The tables of a fleet. `FleetStudy` describes the attributes, and adds the report."""

    def __init__(self, table: Any, min_duration: float = MIN_DURATION_S, anonymize: bool = False) -> None:
        if not (math.isfinite(min_duration) and min_duration >= 0):
            raise TelemetryError(f"--min-duration is {min_duration}.", "Give seconds, 0 or more.")
        jobs = load_job_table(table)
        self.jobs = jobs = _anonymized(jobs) if anonymize else jobs
        self.kept, filters = _filtered(jobs, min_duration)
        self.tables: dict[str, pl.DataFrame] = {"filters": filters}
        self.omitted: dict[str, str] = {}
        for analyses, rows in ((_OF_ALL_JOBS, jobs), (_OF_KEPT_JOBS, self.kept)):
            for name, analysis in analyses.items():
                try:
                    self.tables[name] = analysis(rows.select(JOB_TABLE.names()))  # the user's own may clash
                except workload.CannotTellError as reason:
                    self.omitted[name] = str(reason) if rows.height else "no job passed the filters (--min-duration)"
        self._inferred_jobs = jobs.filter(~workload.is_direct(), pl.col("activity_mean").is_not_null()).height
        recoverable = jobs.select(accounting.recoverable().sum()).item()
        self.headlines = headlines(self.tables, recoverable, is_lower_bound=self._inferred_jobs > 0)
        vars(self).update({name: pl.DataFrame() for name in self.omitted} | self.tables)

    def __getattr__(self, name: str) -> pl.DataFrame:
        raise AttributeError(f"a study has no table {name!r}; see its `tables`")


def _filtered(jobs: pl.DataFrame, min_duration: float) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Apply the paper's filters in turn, and count what each one takes."""
    filters = {
        f"shorter than {min_duration:g} s": pl.col("duration_s") < min_duration,
        "coverage under 50%, or not known": pl.col("coverage").fill_null(0) < 0.5,
        "mean activity under 1%": pl.col("activity_mean").fill_null(0) < 0.01,
    }
    rows = []
    for name, condition in filters.items():
        rows.append(jobs.filter(condition).select(pl.lit(name).alias("filter"), *workload.totals()))
        jobs = jobs.remove(condition)
    rows.append(jobs.select(pl.lit("kept").alias("filter"), *workload.totals()))
    return jobs, workload.with_shares(pl.concat(rows))


def _anonymized(jobs: pl.DataFrame) -> pl.DataFrame:
    """Number names in order of first appearance, which unlike a hash or a sort says nothing of the name."""
    prefixes = {"user": "user", "account": "account", "name": "job-name"}
    for column, prefix in prefixes.items():
        names = jobs[column].drop_nulls().unique(maintain_order=True)
        jobs = jobs.with_columns(pl.col(column).replace(names, [f"{prefix}-{n}" for n in range(1, len(names) + 1)]))
    return jobs
