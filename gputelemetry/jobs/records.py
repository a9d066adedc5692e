"""Job records from any number of files, with each run of a job once."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import polars as pl

from gputelemetry.core.errors import TelemetryError, quoted, warn
from gputelemetry.core.schema import JOB_RECORDS, conform
from gputelemetry.core.tally import Tally, counted
from gputelemetry.files.frames import is_frame
from gputelemetry.files.paths import Paths, find_files
from gputelemetry.files.spelling import listed_names
from gputelemetry.files.times import check_zone
from gputelemetry.jobs.context import NO_GPUS, ROUTINE_REASONS, Authority, NotJobRecordsError, RecordsContext, joined
from gputelemetry.jobs.formats import frames
from gputelemetry.jobs.formats.dispatch import read_fields
from gputelemetry.jobs.formats.nersc import side_file_of
from gputelemetry.jobs.gpu_log import unmatched, with_gpu_ids
from gputelemetry.jobs.runs import each_run_once
from gputelemetry.jobs.sacct import STORED_RECORDS, records_of

Jobs: TypeAlias = Paths | pl.DataFrame | Any  # or a pandas or Arrow frame, or a list of files and frames


def read_jobs(paths: Jobs, *, tz: str | None = None, columns: str | Sequence[str] | None = None) -> pl.DataFrame:
    """Read job records: a row for each run of a GPU job, in order of start.

    Steps, jobs that never ran and jobs without GPUs are left out. Records that cannot be read are reported
    as a `TelemetryWarning`. A job that is still running has a null `end`.

    Args:
        paths: Files, folders, patterns or frames, in any mix and order: the output of sacct, scontrol or squeue,
            prolog logs, tables of jobs, NERSC's Iris export and side files. A job that is in several counts once.
        tz: The zone of times that have no offset.
        columns: The names of the fields, for files without a header: what followed sacct's `-o`.

    >>> jobs = gt.read_jobs("data/sample/sacct.txt", tz="UTC")  # simulated
    >>> jobs.select("job_id", "nodes", "gpus").row(0)
    ('40000001', 1, 4)
    """
    tally = Tally()
    records = load_records(paths, tz, tally, columns=columns)
    runs = runs_in(records)
    if lost := unmatched(runs, records.slice(runs.height)):
        tally.note(
            f"the GPUs named for {counted(len(lost), 'job')}, such as {quoted(lost[0])}, were left out, since no"
            " record has that id, node and time. Give the sacct export too."
        )
    for message in tally.notes + faults(tally):
        warn(message)
    return runs.select(JOB_RECORDS.names())


def faults(tally: Tally) -> list[str]:
    """What was set aside, except for the records that every export has and nobody misses."""
    counts = {reason: count for reason, count in tally.records_set_aside.items() if reason not in ROUTINE_REASONS}
    return replace(tally, records_set_aside=Counter(counts)).losses()


def load_records(
    jobs: Jobs, tz: str | None, tally: Tally, *, columns: str | Sequence[str] | None = None
) -> pl.DataFrame:
    """Read files and frames into the form that a store keeps."""
    check_zone(tz)
    names = listed_names(columns)
    files, given_frames = _inputs(jobs)
    tables: list[tuple[pl.DataFrame, RecordsContext]] = []
    for path, in_folder in files.items():
        context = RecordsContext(str(path), tz, names, tally=tally)
        try:
            tables += [(fields, context) for fields in read_fields(path, context)]
        except NotJobRecordsError as error:
            # The log of a node that has run no job yet is empty.
            if not in_folder and (len(files) == 1 or path.stat().st_size):
                raise
            context.note(f"passed over: {error.cause}")
    for frame in given_frames:
        context = RecordsContext("data frame", tz, names, tally=tally)
        tables.append((frames.fields(frame, context), context))
    records = merge_records([records_of(fields, context) for fields, context in _in_batches(tables)])
    _note_gaps(records, list(files), tally)
    return records


def records_given(
    jobs: Jobs | None, side_files: list[Path], tz: str | None, columns: str | Sequence[str] | None, tally: Tally
) -> pl.DataFrame | None:
    """The records in `jobs` and in the samples' side files; None if there are neither."""
    if jobs is None and columns:
        raise TelemetryError("--job-columns names the fields of job records, and there are none.", "Give --jobs too.")
    if jobs is None and not side_files:
        return None
    return load_records([*side_files, *([] if jobs is None else _listed(jobs))], tz, tally, columns=columns)


def _in_batches(tables: list[tuple[pl.DataFrame, RecordsContext]]) -> list[tuple[pl.DataFrame, RecordsContext]]:
    """Side files and logs come by the thousand, one for each job or node, and are far quicker to read as one."""
    batches: dict[int | str, list[tuple[pl.DataFrame, RecordsContext]]] = {}
    for number, (fields, context) in enumerate(tables):
        kind = "side files" if context.authority is Authority.SIDE_FILE else number if "start" in fields else "logs"
        batches.setdefault(kind, []).append((fields, context))
    return [joined(batch) if batch[1:] else batch[0] for batch in batches.values()]


def _note_gaps(records: pl.DataFrame, paths: list[Path], tally: Tally) -> None:
    if records.is_empty() and paths:
        hint = " GPUs appear in AllocTRES only where AccountingStorageTRES includes gres/gpu."
        where = ", ".join(map(str, paths[:5])) + ", ..." * (len(paths) > 5)
        tally.note(f"{where}: no record of a GPU job that ran.{hint * (NO_GPUS in tally.records_set_aside)}")
    uncounted = runs_in(records).filter(pl.col("gpus").is_null(), pl.col("gpu_ids").is_null())
    if int(Authority.SIDE_FILE) in uncounted["authority"]:
        tally.note("side files give no number of GPUs, so their jobs are taken to hold all the GPUs of their nodes.")
    if (uncounted := uncounted.filter(pl.col("authority") != int(Authority.SIDE_FILE))).height:
        tally.note(
            f"the records give no number of GPUs for {counted(uncounted.height, 'job')}, such as"
            f" {quoted(uncounted['job_id'][0])}. Such a job is taken to hold all the GPUs of its nodes."
        )


def job_files(jobs: Jobs | None) -> list[Path]:
    """The files among `jobs`, to keep them apart from the samples. An iterator is left for `load_records` to use."""
    return [] if jobs is None or isinstance(jobs, Iterator) else list(_inputs(jobs)[0])


def _inputs(jobs: Jobs) -> tuple[dict[Path, bool], list[Any]]:
    """The files, with whether each was only found in a folder; and the frames."""
    given = _listed(jobs)
    files = find_files([item for item in given if not is_frame(item)])
    # NERSC keeps each job's samples in the folder of its side file.
    files = {path: in_folder for path, in_folder in files.items() if not (in_folder and side_file_of(path))}
    return files, [item for item in given if is_frame(item)]


def _listed(jobs: Jobs) -> list[Any]:
    return list(jobs) if isinstance(jobs, Iterable) and not isinstance(jobs, str) and not is_frame(jobs) else [jobs]


def merge_records(exports: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Combine exports, oldest first."""
    numbered = (as_stored(export).with_columns(export=number) for number, export in enumerate(exports))
    rows = pl.concat([STORED_RECORDS.to_frame().with_columns(export=0), *numbered])
    is_log = pl.col("authority") == int(Authority.GPU_LOG)
    log = rows.filter(is_log).drop("export").unique(maintain_order=True)
    return pl.concat([conform(with_gpu_ids(each_run_once(rows.filter(~is_log)), log), STORED_RECORDS), log])


def as_stored(records: pl.DataFrame) -> pl.DataFrame:
    """Add the columns that an older store lacks. All its records came from sacct."""
    if records.schema == STORED_RECORDS:
        return records
    return conform(records, STORED_RECORDS).with_columns(pl.col("authority").fill_null(int(Authority.ACCOUNTING)))


def runs_in(records: pl.DataFrame) -> pl.DataFrame:
    """Stored records are followed by the entries of GPU logs, which are kept because a job's record may come later."""
    return records.head(records["attempt"].count())


def find_record(records: pl.DataFrame, job: str | int, attempt: int | None) -> pl.DataFrame:
    """The one record with that id or raw id, or none. A requeued job needs its `attempt`."""
    records = runs_in(records)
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
