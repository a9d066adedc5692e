"""One job's profile, from a trace in memory or from a store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import polars as pl

from gputelemetry.api.profile import JobProfile
from gputelemetry.core.errors import TelemetryError
from gputelemetry.core.executors import workers
from gputelemetry.core.schema import JOB_TABLE, TIME, conform
from gputelemetry.core.settings import Settings
from gputelemetry.engine.chunk import Chunk, chunk_of
from gputelemetry.engine.run import compute
from gputelemetry.insight.findings import with_findings
from gputelemetry.insight.picture import Picture, picture_of
from gputelemetry.jobs.alignment import misalignments
from gputelemetry.jobs.allocation import Allocation
from gputelemetry.jobs.lookup import Dataset, one_job
from gputelemetry.jobs.sacct import STORED_RECORDS
from gputelemetry.readers.context import Clock
from gputelemetry.readers.trace import Trace
from gputelemetry.samples.census import Census, take_census


@dataclass
class InMemory:
    """A trace, dressed as a dataset for the look-up of jobs and as the only slice for the metrics."""

    trace: Trace
    job_records: pl.DataFrame
    start: int = -(2**62)
    end: int = 2**62

    def __post_init__(self) -> None:
        self.name, self.default_interval = self.trace.name, self.trace.default_interval

    @cached_property
    def _census(self) -> Census:
        return take_census(self.trace.samples)

    def records(self) -> pl.DataFrame:
        return self.job_records

    def records_around(self, job: str) -> pl.DataFrame:
        return self.job_records

    def census(self, *, labels: bool) -> Census:
        return self._census

    def chunks(self, nodes: Sequence[str]) -> list[Chunk]:
        return [chunk_of(self.trace.samples)]

    def samples_of(self, allocation: Allocation) -> Iterator[pl.DataFrame]:
        return allocation.own(self.trace.samples.iter_slices(2**20))


def profile_trace(
    trace: Trace, records: pl.DataFrame | None, job: str | int | None, attempt: int | None, settings: Settings
) -> JobProfile:
    data = InMemory(trace, STORED_RECORDS.to_frame() if records is None else records)
    if data.job_records.height and trace.clock is not Clock.ABSOLUTE:
        cure = "Give its zone with --tz." if trace.clock is Clock.ZONELESS else "Classify it without --jobs."
        raise TelemetryError(f"the trace has {trace.clock.value}, so it cannot be matched to job records.", cure)
    for note in misalignments(data.job_records, data.census(labels=True)):
        trace.tally.note(note)
    allocation = one_job(data, job, attempt)
    with workers(None, most_threads=1) as pool:
        row = compute([data], allocation, settings, pool)
    row = row.with_columns(pl.col("user").fill_null(pl.lit(trace.user, pl.String)))
    row = conform(with_findings(row, settings), JOB_TABLE)
    if trace.clock is Clock.RELATIVE:
        row = _without_clock_times(row)
    return JobProfile(row, partial(_picture, data, allocation))


def _without_clock_times(row: pl.DataFrame) -> pl.DataFrame:
    """A finding's `since` stays, as time from 1970, as the trace's own times do. Let it count from the start."""
    since = (pl.field("since").cast(pl.Int64) - row["start"].cast(pl.Int64)[0]).cast(TIME)
    details = pl.col("finding_details").list.eval(pl.element().struct.with_fields(since))
    return row.with_columns(details, start=pl.lit(None, TIME), end=pl.lit(None, TIME))


def profile_stored(root: Path, job: str | int | None, attempt: int | None, settings: Settings) -> JobProfile:
    from gputelemetry.store.snapshot import Snapshot, on_whole_state  # pyarrow is slow to import

    def read(state: Snapshot) -> JobProfile:
        allocation = one_job(state, job, attempt)
        with workers(None) as pool:
            row = conform(with_findings(compute(state.slices, allocation, settings, pool), settings), JOB_TABLE)
        return JobProfile(row, partial(_stored_picture, root, row["job_id"][0], row["attempt"][0]))

    return on_whole_state(root, read)


def _stored_picture(root: Path, job: str, attempt: int) -> Picture:
    """The store may have moved on since the job was classified, so look it up again."""
    from gputelemetry.store.snapshot import on_whole_state

    return on_whole_state(root, lambda state: _picture(state, one_job(state, job, attempt)))


def _picture(dataset: Dataset, allocation: Allocation) -> Picture:
    job = allocation.jobs.with_columns(pl.col("start", "end").cast(pl.Int64)).row(0, named=True)
    interval = job["interval"] or dataset.default_interval
    return picture_of(dataset.samples_of(allocation), job["start"], job["end"], interval, job["gpu_time"] / interval)
