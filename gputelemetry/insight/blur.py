"""Blur the times and lengths by which a job could be found in the scheduler's accounting."""

import polars as pl
import polars.selectors as cs

from gputelemetry.core.errors import quoted, warn
from gputelemetry.core.schema import HOURS, TIME
from gputelemetry.files.period import Period
from gputelemetry.insight.cutting import Source
from gputelemetry.metrics.busy_hours import BUSY_HOURS
from gputelemetry.metrics.columns import JOB_TABLE

_DIGITS = 2
_GROW_WITH_TIME = ("gpu_hours", *HOURS, *BUSY_HOURS, "energy_j", "recoverable_gpu_hours")


def blurred_jobs(jobs: pl.DataFrame) -> pl.DataFrame:
    """Widen the times of a job table with pseudonyms to whole days, and round its lengths. Rates and shares stay.

    The rows are sorted anew, since their order tells that of the starts.
    """
    # In hours, so that the jobs that end at a round time limit are not all moved the same way.
    hours = pl.coalesce(pl.col("duration_s") / 3600, pl.col("gpu_hours") / pl.col("gpus"))
    rounded = hours.round_sig_figs(_DIGITS)
    scale = (rounded / hours).fill_nan(1).fill_null(1)
    own = jobs.drop(JOB_TABLE.names())  # set aside, since their names may be those of our working columns
    jobs = jobs.select(JOB_TABLE.names()).with_row_index("row").with_columns(scale=scale)
    finding = pl.col("finding_details").struct.with_fields(
        _day(pl.field("since")), pl.field("gpu_hours") * pl.col("scale")
    )
    details = jobs.select("row", "scale", "finding_details").explode("finding_details").drop_nulls("finding_details")
    return (
        jobs.update(
            details.with_columns(finding).group_by("row").agg("finding_details"), on="row", maintain_order="left"
        )
        .with_columns(
            pl.col(_GROW_WITH_TIME) * pl.col("scale"),
            duration_s=(rounded * 3600).round_sig_figs(12),
            start=_day(pl.col("start")),
            end=_day(pl.col("end") - pl.duration(microseconds=1)) + pl.duration(days=1),
        )
        .drop("row", "scale")
        .hstack(own)
        .sort("start", "job_id")
    )


def blurred_rows(table: pl.DataFrame) -> pl.DataFrame:
    """Round the amounts in each row of a study's table that is about one job, which would give its exact length."""
    amounts = table.select(cs.float() & cs.matches("hours|kwh|share")).columns
    if not (counts := table.select(cs.matches("^jobs(_before)?$")).columns):
        return table
    is_one_job = pl.any_horizontal(pl.col(counts) == 1)
    return table.with_columns(
        pl.when(is_one_job).then(pl.col(name).round_sig_figs(_DIGITS)).otherwise(name) for name in amounts
    )


def blurred_period(source: Source) -> Period | None:
    """Give a source's stated period, but in whole days at an end that was left open, where a job's own time sets it."""
    if (stated := source.stated_period()) is None:
        return None
    ends = pl.Series([stated.since, stated.until - 1]).cast(TIME).dt.convert_time_zone(stated.tz)
    since, until = ends.dt.truncate("1d").dt.offset_by(pl.Series(["0d", "1d"])).cast(pl.Int64)
    return source.period if source.period.is_closed else source.period.within(since, until)


def _day(time: pl.Expr) -> pl.Expr:
    return time.dt.truncate("1d")


def without_own_ids(jobs: pl.DataFrame) -> pl.DataFrame:
    """Drop the user's own columns, which can hold ids, but for truth values and the numbers that `extra` makes."""
    harmless = cs.boolean() | (cs.float() & cs.ends_with("_mean", "_max"))
    own = jobs.drop(JOB_TABLE.names()).drop(harmless, strict=False).columns
    if own:
        warn(f"your own columns could tell which job a row is, and were left out: {', '.join(map(quoted, own))}.")
    return jobs.drop(cs.by_name(own))
