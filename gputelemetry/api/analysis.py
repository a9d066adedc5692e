"""`classify` and `characterize`: one job's verdict and the job table, by the same road."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Unpack

import polars as pl

from gputelemetry.api.folder import characterize_folder
from gputelemetry.api.profile import JobProfile
from gputelemetry.api.single_job import profile_stored, profile_trace
from gputelemetry.core.errors import TelemetryError, quoted, warn
from gputelemetry.core.executors import Progress, Workers, workers
from gputelemetry.core.progress import progress_bar
from gputelemetry.core.schema import BRIEF_JOB_TABLE, JOB_TABLE, TIME, conform
from gputelemetry.core.settings import Settings, choose_settings
from gputelemetry.core.tally import Tally, counted
from gputelemetry.engine.run import compute
from gputelemetry.files.paths import PathLike
from gputelemetry.files.times import parse_instant
from gputelemetry.insight.findings import check_findings, with_findings
from gputelemetry.jobs.alignment import misalignments
from gputelemetry.jobs.lookup import all_jobs
from gputelemetry.jobs.records import Jobs, faults, find_record, job_files, records_given, runs_in
from gputelemetry.jobs.side_files import apart_from_side_files
from gputelemetry.readers.inputs import find_inputs
from gputelemetry.readers.options import ReadKeywords, ReadOptions, shows_read_options
from gputelemetry.readers.prometheus.server import Prometheus
from gputelemetry.readers.trace import read_trace
from gputelemetry.store.manifest import is_store


@shows_read_options()
def classify(
    source: Any,
    *,
    job: str | int | None = None,
    attempt: int | None = None,
    jobs: Jobs | None = None,
    job_columns: str | Sequence[str] | None = None,
    method: str | Settings = "default",
    site: PathLike | None = None,
    **keywords: Unpack[ReadKeywords],
) -> JobProfile:
    """Say what one job did. Whatever was set aside or assumed is reported as a `TelemetryWarning`.

    Args:
        source: The job's files or a frame of its samples; a store; or a `Prometheus`. A file naming no host is a node.
        job: Which job, where `source` holds several.
        attempt: Which run of a requeued job, from 1.
        jobs: Job records in any form that `read_jobs` takes, to go with files. A store has its own.
        job_columns: The names of the fields, for job records without a header.
        method: "default", "paper", or a `Settings`.
        site: A TOML file that overrides settings.
        **keywords: The reading options.
    """
    settings, options = _checked_settings(method, site), ReadOptions.given_to(classify, keywords)
    tally = Tally()
    if is_store(source):
        if jobs is not None:
            raise TelemetryError("a store keeps its own job records.", "Add these to it with ingest --jobs.")
        profile = profile_stored(Path(source).expanduser().absolute(), job, attempt, settings)
    else:
        if isinstance(source, Prometheus):
            records = records_given(jobs, [], options.tz, job_columns, tally)
            inputs = find_inputs(source if records is None else _around_job(source, records, job, attempt))
        else:
            inputs, side_files = apart_from_side_files(find_inputs(source, exclude=job_files(jobs)))
            records = records_given(jobs, side_files, options.tz, job_columns, tally)
        trace = read_trace(inputs, options, tally)
        profile = profile_trace(trace, records, job, attempt, settings)
    for message in tally.notes + faults(tally):
        warn(message)
    return profile


@shows_read_options(before="findings")
def characterize(
    source: PathLike,
    *,
    since: datetime | str | None = None,
    until: datetime | str | None = None,
    method: str | Settings = "default",
    site: PathLike | None = None,
    findings: bool = True,
    executor: Any = None,
    progress: bool | None = None,
    **keywords: Unpack[ReadKeywords],
) -> pl.DataFrame:
    """Make the job table: a row for each run of a job, with the columns of docs/metrics.md.

    Args:
        source: A store, or a folder with one trace for each job.
        since: Leave out jobs that had ended by then. The others are computed whole. It is in `tz`, or else UTC.
        until: Leave out jobs that started then or later.
        method: "default", "paper", or a `Settings`.
        site: A TOML file that overrides settings.
        **keywords: The reading options.
        findings: Whether to add the findings and the `hours_*` columns, which take longer.
        executor: A `concurrent.futures.Executor` or Dask client whose workers see the same files.
        progress: Whether to show a bar on stderr. By default, only on a terminal.
    """
    settings, options = _checked_settings(method, site), ReadOptions.given_to(characterize, keywords)
    in_range = pl.lit(True)
    if since is not None:
        in_range &= pl.col("end") > pl.lit(parse_instant(since, options.tz, "--since")).cast(TIME)
    if until is not None:
        in_range &= pl.col("start") < pl.lit(parse_instant(until, options.tz, "--until")).cast(TIME)

    with workers(executor) as pool, progress_bar(progress) as show:
        if is_store(source):
            root = Path(source).expanduser().absolute()
            table, notes = _characterize_store(root, in_range, settings, findings, pool, show)
        else:
            table, notes = characterize_folder(source, options, settings, pool, show)
            table = table.filter(in_range)
    table = conform(table, JOB_TABLE if findings else BRIEF_JOB_TABLE)
    if table.is_empty():
        notes.append("no job ran in that range." if since or until else "the store is empty.")
    if silent := table.filter(pl.col("bound_reason").str.starts_with("There are no samples")).height:
        notes.append(f"{counted(silent, 'job')} of {table.height:,} had no samples; the rows have no metrics.")
    for message in notes:
        warn(message)
    return table


def _around_job(server: Prometheus, records: pl.DataFrame, job: str | int | None, attempt: int | None) -> Prometheus:
    record = runs_in(records) if job is None else find_record(records, str(job).strip(), attempt)
    if record.height != 1:
        cause = (
            f"the records hold {counted(record.height, 'job')}."
            if job is None
            else f"no record has the id {quoted(job)}."
        )
        raise TelemetryError(cause, "Choose one of their jobs with --job ID.")
    return server._around(*record.select("hosts", "start", "end").row(0))


def _checked_settings(method: str | Settings, site: PathLike | None) -> Settings:
    check_findings(settings := choose_settings(method, site), site)
    return settings


def _characterize_store(
    root: Path, in_range: pl.Expr, settings: Settings, findings: bool, pool: Workers, show: Progress
) -> tuple[pl.DataFrame, list[str]]:
    from gputelemetry.store.snapshot import Snapshot, on_whole_state

    def read(state: Snapshot) -> tuple[pl.DataFrame, list[str]]:
        records, census = state.records(), state.census(labels=True)
        notes = misalignments(records, census)
        if records.is_empty() and census.labels.is_empty() and state.slices:
            notes.append("the store has no job records or labels, so all of it is one job (ingest --jobs).")
        allocation = all_jobs(state.name, records, census, state.default_interval).only(in_range)
        del records, census
        table = compute(state.slices, allocation, settings, pool, show, in_detail=findings)
        return with_findings(table, settings) if findings else table, notes

    return on_whole_state(root, read)
