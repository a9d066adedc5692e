"""A trace in memory and a store, made alike: each gives its jobs' rows, and finds one job's samples again."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import polars as pl

from gputelemetry.allocation.alignment import misalignments, mismatch_among
from gputelemetry.allocation.holdings import Allocation
from gputelemetry.allocation.lookup import all_jobs
from gputelemetry.allocation.lost_gpus import lost_note
from gputelemetry.allocation.open_jobs import stale_note
from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.core.executors import Progress, Workers, no_progress
from gputelemetry.core.schema import FOREVER, SAMPLES, SPANS, TIME, conform, to_public
from gputelemetry.core.settings import Settings, measuring_method
from gputelemetry.core.tally import counted
from gputelemetry.core.text import shown_time
from gputelemetry.diagnosis.findings import with_findings, without_blame
from gputelemetry.engine.chunk import Chunk, Samples, chunks_of
from gputelemetry.engine.job_pass import compute, held_samples
from gputelemetry.files.period import Period
from gputelemetry.metrics.columns import BRIEF_JOB_TABLE, JOB_TABLE, extra_columns, plan_metrics
from gputelemetry.metrics.user_terms import failures_named
from gputelemetry.readers.context import Clock
from gputelemetry.readers.trace import Trace
from gputelemetry.records.fields import STORED_RECORDS
from gputelemetry.records.load import doubts_about
from gputelemetry.records.merge import refuse_shared_node_names
from gputelemetry.samples.census import Census, merge_censuses, take_census
from gputelemetry.samples.edges import edges_of
from gputelemetry.samples.trace_slices import TracePart

if TYPE_CHECKING:
    from gputelemetry.store.state.snapshot import Snapshot

T = TypeVar("T")
ONE_FRAME = "the frame has no job_id, so all of it is one job."
Dataset: TypeAlias = "InMemory | Snapshot"


class TraceSlice(TracePart):
    """A part as the engine takes it."""

    def chunks(self, nodes: Sequence[str] | None, columns: Collection[str]) -> Iterable[Chunk]:
        return chunks_of(self.samples(), columns)

    def edges(self, nodes: Sequence[str] | None) -> pl.DataFrame:
        return edges_of(self.samples())


class InMemory:
    """A trace as a store: of one slice, unless it is too large for memory."""

    pruned_before = None

    def __init__(self, trace: Trace, records: pl.DataFrame | None) -> None:
        self.trace, self._records = trace, STORED_RECORDS.to_frame() if records is None else records
        self.name, self.default_interval, self.columns = trace.name, trace.default_interval, trace.parts[0].columns
        if self._records.height and trace.clock is not Clock.ABSOLUTE:
            cure = "Give its zone with --tz." if trace.clock is Clock.ZONELESS else "Classify it without --jobs."
            raise TelemetryError(f"the trace has {trace.clock.value}, so it cannot be matched to job records.", cure)
        censuses = [take_census(part.samples()) for part in trace.parts]
        self._census = merge_censuses(censuses) if len(censuses) > 1 else censuses[0]
        self.misalignments = misalignments(self._records, self._census)
        if self._records.height:
            refuse_shared_node_names(self._records)
            for note in self.misalignments + doubts_about(self._records):
                trace.tally.note(note)

    @property
    def samples(self) -> Samples:
        return Samples([TraceSlice(**vars(part)) for part in self.trace.parts], self.default_interval)

    def records(self) -> pl.DataFrame:
        return self._records

    def records_around(self, job: str | None) -> pl.DataFrame:
        return self._records

    def census(self, *, labels: bool) -> Census:
        return self._census

    def census_for(self, records: pl.DataFrame) -> Census:
        return self._census


def on_dataset(source: InMemory | Path, read: Callable[[Dataset], T]) -> T:
    """Read a trace, or the latest state of a store."""
    if isinstance(source, InMemory):
        return read(source)
    from gputelemetry.store.state.snapshot import on_whole_state

    return on_whole_state(source, read)


def samples_of_one(settings: Settings, dataset: Dataset, allocation: Allocation) -> pl.DataFrame:
    """The samples of an allocation's only job, as `read` gives them."""
    job = allocation.jobs.row(0, named=True)
    if job["attribution"] == "ambiguous":
        cause = f"job {quoted(job['job_id'])} shared its nodes, and its record does not say which GPU time it had."
        raise TelemetryError(cause, "Look at the whole nodes with read, Store.scan or Store.sql.")
    no_rows = to_public(SAMPLES.to_frame().select(dataset.columns)).hstack(SPANS.to_frame())
    frames = [no_rows, *held_samples(dataset.samples, allocation, dataset.columns, settings)]
    return pl.concat(frames, how="diagonal").sort("node", "gpu", "time")


@dataclass(frozen=True)
class TableSpec:
    """What is to be worked out for each job."""

    settings: Settings
    findings: bool = True
    extra: Mapping[str, pl.Expr] | None = None

    def job_table(
        self, dataset: Dataset, allocation: Allocation, pool: Workers, show: Progress = no_progress
    ) -> tuple[pl.DataFrame, int]:
        """The jobs' rows, and how many jobs had no samples, though their GPUs are known."""
        plan = plan_metrics(self.settings, in_detail=self.findings, extra=self.extra)
        with failures_named(self.extra):
            table = compute(dataset.samples, allocation, plan, pool, show)
        return self.finished(table, dataset)

    def finished(self, table: pl.DataFrame, dataset: Dataset) -> tuple[pl.DataFrame, int]:
        """The same, of rows with their working columns."""
        silent = table.filter(pl.col("sampled_gpu_us").is_null(), pl.col("attribution") != "ambiguous").height
        if isinstance(dataset, InMemory):
            table = table.with_columns(pl.col("user").fill_null(pl.lit(dataset.trace.user, pl.String)))
        method = pl.coalesce(pl.col("^method$"), pl.lit(measuring_method(self.settings)))
        table = table.with_columns(method=method)
        table = with_findings(table, self.settings) if self.findings else table
        if doubt := mismatch_among(misalignments_of(dataset)):
            is_recent = pl.col("end").cast(pl.Int64) > (dataset.pruned_before or -FOREVER)
            table = without_blame(
                table, is_recent & (pl.col("attribution") == "exact") & (pl.col("coverage") > 0), doubt
            )
        if not _has_clock(dataset):
            table = _without_clock_times(table)
        schema = JOB_TABLE if self.findings else BRIEF_JOB_TABLE
        return conform(table, pl.Schema({**schema, **extra_columns(self.extra)})), silent


def _without_clock_times(jobs: pl.DataFrame) -> pl.DataFrame:
    """A finding's `since` stays, as time from 1970, as the trace's own times do. Let it count from the job's start."""
    if "finding_details" in jobs.columns:
        since = (pl.field("since").cast(pl.Int64) - pl.col("start").cast(pl.Int64)).cast(TIME)
        each = jobs.select("job", "start", "finding_details").explode("finding_details").drop_nulls("finding_details")
        each = each.with_columns(pl.col("finding_details").struct.with_fields(since))
        jobs = jobs.update(each.group_by("job").agg("finding_details"), on="job", maintain_order="left")
    return jobs.with_columns(start=pl.lit(None, TIME), end=pl.lit(None, TIME))


def jobs_with_samples(dataset: Dataset, period: Period) -> tuple[Allocation, list[str]]:
    """Allocate the jobs of a period, and give the notes. Those that lost samples are left to `pruned_jobs_note`."""
    if isinstance(dataset, InMemory):
        census = dataset.census_for(records := dataset.records())
        allocation = all_jobs(dataset.name, records, census)
        notes = [ONE_FRAME] if records.is_empty() and census.labels.is_empty() and allocation.jobs.height else []
        notes += stale_note(allocation.jobs)
        notes += lost_note(census.presence, allocation, held_only=False, has_clock=_has_clock(dataset))
        return allocation.only(period.overlaps), dataset.misalignments + notes

    from gputelemetry.store.history.allocated import allocation_during
    from gputelemetry.store.history.notes import notes_of

    line = dataset.pruned_before or -FOREVER
    allocation = allocation_during(dataset, period.within(line, FOREVER))
    allocation = allocation.only(period.overlaps & (pl.col("start").cast(pl.Int64) >= line))
    misaligned, notes = notes_of(dataset)
    return allocation, misaligned + notes + stale_note(allocation.jobs)


def misalignments_of(dataset: Dataset) -> list[str]:
    if isinstance(dataset, InMemory):
        return dataset.misalignments
    from gputelemetry.store.history.notes import notes_of

    return notes_of(dataset)[0]


def pruned_jobs_note(dataset: Dataset, period: Period, jobs_left: int, cure: str) -> list[str]:
    """Count the jobs that `jobs_with_samples` left out. It is an error if they were all that were wanted."""
    if isinstance(dataset, InMemory) or (line := dataset.pruned_before) is None:
        return []
    from gputelemetry.store.state.days import START, days_in
    from gputelemetry.store.state.job_rows import read_columns

    days = days_in(dataset.history.all_jobs, period.within(period.since, line))
    if not (count := read_columns(dataset.root, days, "start", "end").filter(period.overlaps, START < line).height):
        return []
    cause = f"this needs samples, and those before {shown_time(line)} were pruned"
    if not jobs_left:
        raise TelemetryError(f"{cause}.", cure)
    return [f"{cause}, which leaves out {counted(count, 'job')} that began by then. {cure}"]


def job_notes(dataset: Dataset, allocation: Allocation) -> list[str]:
    """What is to be said of one job: that its record has no end, or that it lost GPUs."""
    presence = dataset.census(labels=False).presence
    return stale_note(allocation.jobs) + lost_note(presence, allocation, held_only=True, has_clock=_has_clock(dataset))


def _has_clock(dataset: Dataset) -> bool:
    return not isinstance(dataset, InMemory) or dataset.trace.clock is not Clock.RELATIVE


def silence_note(silent: int, jobs: int) -> list[str]:
    return [f"{counted(silent, 'job')} of {jobs:,} had no samples; the rows have no metrics."] if silent else []
