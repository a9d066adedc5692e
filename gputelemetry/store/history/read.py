"""Get jobs' rows from the history."""

import polars as pl

from gputelemetry.core.schema import DAY
from gputelemetry.files.period import Period
from gputelemetry.store.history import rows
from gputelemetry.store.history.days import START, days_in
from gputelemetry.store.manifest import DayEntry
from gputelemetry.store.snapshot import Snapshot


def rows_in(store: Snapshot, period: Period) -> pl.DataFrame:
    """Those of the jobs that ran in a period, in no order."""
    return _read(store, days_in(_days(store), period)).filter(period.overlaps)


def spans_before(store: Snapshot, until: int) -> pl.DataFrame:
    """The `start` and `end` of the jobs that started before then."""
    return rows.read_columns(store.root, days_in(_days(store), Period(until=until)), "start", "end").filter(
        START < until
    )


def row_of_run(store: Snapshot, job: pl.DataFrame) -> pl.DataFrame:
    """That of one job of an allocation, or none. A pruned job is filed under the start that its record once had."""
    run, start = job.select(rows.RUN.alias("run"), START).row(0)
    slack = 0 if store.manifest.pruned_before is None else DAY
    near = [day for day in _days(store) if start - DAY - slack < day.start <= start + slack]
    return _read(store, near).filter(run=run)


def row_of_pruned_label(store: Snapshot, label: str) -> pl.DataFrame:
    """The latest of the pruned jobs with that label, or none. The census has forgotten those."""
    days, is_meant = (
        store.manifest.history.pruned_jobs,
        (pl.col("job_id") == label) & (pl.col("attribution") != "exact"),
    )
    for day in reversed(days):
        if rows.read_columns(store.root, [day], "job_id", "attribution").filter(is_meant).height:
            return _read(store, [day]).filter(is_meant).sort("start").tail(1)
    return _read(store, [])


def _days(store: Snapshot) -> list[DayEntry]:
    return [*store.manifest.history.pruned_jobs, *store.manifest.history.jobs]


def _read(store: Snapshot, days: list[DayEntry]) -> pl.DataFrame:
    return pl.concat([rows.read_day(store.root, day) for day in days] or [rows.row_schema().to_frame()])
