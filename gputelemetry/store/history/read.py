"""Get jobs' rows from the history."""

from collections.abc import Iterator

import polars as pl

from gputelemetry.core.schema import DAY, FOREVER
from gputelemetry.core.settings import measuring_method
from gputelemetry.files.period import Period
from gputelemetry.store.state import job_rows
from gputelemetry.store.state.days import START, days_in
from gputelemetry.store.state.method import kept_settings
from gputelemetry.store.state.records import UNDATED, WEEK
from gputelemetry.store.state.snapshot import Snapshot

_ROWS_PER_PART = 50_000
_DAYS_PER_READ = 8


def rows_in(store: Snapshot, period: Period, *, until: int) -> Iterator[pl.DataFrame]:
    """Read the rows of the jobs that ran in a period and began before `until`, in one or more parts by their start."""
    days = days_in(store.history.all_jobs, period.within(period.since, until))
    starts, waiting = sorted({day.start for day in days}), [job_rows.row_schema().to_frame()]
    for at in range(0, len(starts), _DAYS_PER_READ):
        if sum(part.height for part in waiting) >= _ROWS_PER_PART:
            yield _with_method(store, pl.concat(waiting, rechunk=True))
            del waiting[1:]
        some = [day for day in days if day.start in starts[at : at + _DAYS_PER_READ]]
        waiting.append(job_rows.read_days(store.root, some).filter(period.overlaps, START < until))
    yield _with_method(store, pl.concat(waiting, rechunk=True))


def _with_method(store: Snapshot, found: pl.DataFrame) -> pl.DataFrame:
    """Format 2 names no method in its rows. A job without samples fits any."""
    method = pl.col("method").fill_null(measuring_method(kept_settings(store.history)))
    return found.with_columns(pl.when(pl.col("sampled_gpu_us").is_not_null()).then(method).alias("method"))


def row_of_run(store: Snapshot, job: pl.DataFrame) -> pl.DataFrame:
    """Read the row of an allocation's only job, or none. Format 2 files a pruned job under its earlier start."""
    run, start = job.select(job_rows.RUN.alias("run"), START).row(0)
    slack = DAY if store.history.pruned_jobs else 0
    near = [day for day in store.history.all_jobs if start - DAY - slack < day.start <= start + slack]
    return _with_method(store, job_rows.read_days(store.root, near).filter(run=run))


def row_of_pruned_label(store: Snapshot, label: str) -> pl.DataFrame | None:
    """The latest of the pruned jobs with that label. The census has forgotten those."""
    is_meant = (pl.col("job_id") == label) & (pl.col("attribution") != "exact")
    days = [day for day in store.history.all_jobs if day.start < (store.pruned_before or 0)]
    # Labels are of the time before the first record, and years of other days would be slow to read.
    first_record = min((week.start for week in store.manifest.records if week.start != UNDATED), default=FOREVER)
    for day in sorted((day for day in days if day.start < first_record + WEEK), key=lambda day: -day.start):
        if job_rows.read_columns(store.root, [day], "job_id", "attribution").filter(is_meant).height:
            return _with_method(store, job_rows.read_days(store.root, [day]).filter(is_meant).sort("start").tail(1))
    return None
