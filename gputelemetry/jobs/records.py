"""Job records from any number of exports, with each run of a job once."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import polars as pl

from gputelemetry.errors import TelemetryError, quoted, warn
from gputelemetry.jobs.sacct import NO_GPUS, ROUTINE_REASONS, STORED_RECORDS, read_sacct
from gputelemetry.readers.inputs import Paths, find_files
from gputelemetry.readers.reading import check_zone
from gputelemetry.schema import JOB_RECORDS, conform
from gputelemetry.tally import Tally

Jobs: TypeAlias = Paths | pl.DataFrame

_JOB = ("cluster", "job_id")


def read_jobs(paths: Paths, *, tz: str | None = None) -> pl.DataFrame:
    """Read `sacct -P` output: a row for each run of a GPU job, in order of start.

    Steps, jobs that never ran and jobs without GPUs are left out. Records that cannot be read are reported
    as a `TelemetryWarning`. A job that is still running has a null `end`.

    Args:
        paths: One or more exports. A job that is in several counts once.
        tz: The zone that sacct ran in, unless it wrote epoch seconds or offsets.
    """
    tally = Tally()
    records = load_records(paths, tz, tally)
    for message in tally.notes + faults(tally):
        warn(message)
    return records.select(JOB_RECORDS.names())


def faults(tally: Tally) -> list[str]:
    """What was set aside, except for the records that every export has and nobody misses."""
    return [line for line in tally.losses() if not line.endswith(ROUTINE_REASONS)]


def load_records(jobs: Jobs, tz: str | None, tally: Tally) -> pl.DataFrame:
    """Read exports, or check a frame such as `read_jobs` returns."""
    if isinstance(jobs, pl.DataFrame):
        tally.job_records += jobs.height
        return merge_records([_checked(jobs)])
    check_zone(tz)
    paths = job_files(jobs)
    records = merge_records([read_sacct(path, tz, tally) for path in paths])
    if records.is_empty():
        hint = " GPUs appear in AllocTRES only where AccountingStorageTRES includes gres/gpu."
        where = ", ".join(map(str, paths))
        tally.note(f"{where}: no record of a GPU job that ran.{hint * (NO_GPUS in tally.records_set_aside)}")
    return records


def job_files(jobs: Jobs | None) -> list[Path]:
    return [] if jobs is None or isinstance(jobs, pl.DataFrame) else list(find_files(jobs))


def merge_records(exports: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Combine exports, oldest first. A later record of a run replaces an earlier one, unless it knows less."""
    records = STORED_RECORDS.to_frame()
    for export in exports:
        # Two runs of one job cannot overlap, so such a record is a correction, as of the time zone.
        pairs = records.with_row_index().join(export, on=_JOB, nulls_equal=True, suffix="_new")
        overlaps = (pl.col("start") < pl.col("end_new")) & (pl.col("start_new") < pl.col("end"))
        rezoned = pl.col("start_as_written") == pl.col("start_as_written_new")
        corrected = pairs.filter(overlaps | rezoned, pl.col("start") != pl.col("start_new"))["index"]
        records = pl.concat([records.filter(~pl.int_range(pl.len()).is_in(corrected.implode())), export])
    return (
        records.sort(pl.col("end").is_not_null(), maintain_order=True)
        .unique([*_JOB, "start"], keep="last")
        .sort("start", *_JOB)
        .with_columns(attempt=pl.int_range(1, pl.len() + 1, dtype=pl.Int32).over(_JOB))
    )


def find_record(records: pl.DataFrame, job: str | int, attempt: int | None) -> pl.DataFrame:
    """The one record with that id or raw id, or none. A requeued job needs its `attempt`."""
    found = records.filter(pl.col("job_id") == str(job))
    if found.is_empty():
        found = records.filter(pl.col("job_id_raw") == str(job))
    attempts = ", ".join(map(str, found["attempt"]))
    if found["cluster"].n_unique() > 1:
        cause = f"job {quoted(job)} is in the records of several clusters."
        raise TelemetryError(cause, "Keep a store for each cluster.")
    if attempt is None and found.height > 1:
        raise TelemetryError(f"job {quoted(job)} ran {found.height} times.", f"Choose with --attempt: {attempts}.")
    if attempt is not None and found.height and attempt not in found["attempt"]:
        raise TelemetryError(f"job {quoted(job)} has no attempt {attempt}.", f"Choose from: {attempts}.")
    return found if attempt is None else found.filter(pl.col("attempt") == attempt)


def meanwhile(records: pl.DataFrame) -> pl.Expr:
    """Whether a record ran at some time between the first start and the last end of the given ones."""
    not_before = (pl.col("end") >= records["start"].min()).fill_null(True)
    return not_before if records["end"].null_count() else not_before & (pl.col("start") <= records["end"].max())


def _checked(records: pl.DataFrame) -> pl.DataFrame:
    cure = "Give a frame with the columns that read_jobs returns."
    for name in ("job_id", "start", "end", "hosts", "gpus"):
        if name not in records.columns or (name != "end" and records[name].null_count()):
            raise TelemetryError(f"the job records lack {name}.", cure)
    if getattr(records["start"].dtype, "time_zone", None) is None:
        raise TelemetryError("the job records' times have no zone.", cure)
    try:
        return conform(records.with_columns(nodes=pl.col("hosts").list.len()), STORED_RECORDS)
    except pl.exceptions.PolarsError as error:
        raise TelemetryError(f"the job records have a column of the wrong type: {error}", cure) from error
