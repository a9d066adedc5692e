"""Get jobs' rows from the history."""

import polars as pl

from gputelemetry.core.schema import DAY
from gputelemetry.files.period import Period
from gputelemetry.store.history import rows
from gputelemetry.store.history.days import START, days_in
from gputelemetry.store.snapshot import Snapshot


def rows_in(store: Snapshot, period: Period) -> pl.DataFrame:
    """Those of the jobs that ran in a period, in no order."""
    return rows.read_days(store.root, days_in(store.history.all_jobs, period)).filter(period.overlaps)


def row_of_run(store: Snapshot, job: pl.DataFrame) -> pl.DataFrame:
    """That of one job of an allocation, or none. A pruned job is filed under the start that its record once had."""
    run, start = job.select(rows.RUN.alias("run"), START).row(0)
    slack = 0 if store.pruned_before is None else DAY
    near = [day for day in store.history.all_jobs if start - DAY - slack < day.start <= start + slack]
    return rows.read_days(store.root, near).filter(run=run)


def row_of_pruned_label(store: Snapshot, label: str) -> pl.DataFrame | None:
    """The latest of the pruned jobs with that label. The census has forgotten those."""
    is_meant = (pl.col("job_id") == label) & (pl.col("attribution") != "exact")
    for day in reversed(store.history.pruned_jobs):
        if rows.read_columns(store.root, [day], "job_id", "attribution").filter(is_meant).height:
            return rows.read_days(store.root, [day]).filter(is_meant).sort("start").tail(1)
    return None
