"""Find the first time that a prune could not sum up truthfully, because records may still change who held what."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from gputelemetry.allocation.alignment import mismatch
from gputelemetry.core.errors import quoted
from gputelemetry.core.schema import DAY, HOUR, SECOND
from gputelemetry.core.text import figure, shown_time
from gputelemetry.files.period import Period
from gputelemetry.samples.hardware import REMEMBERED_US
from gputelemetry.samples.strays import without_strays
from gputelemetry.store.history.allocated import allocation_during, is_one_job
from gputelemetry.store.history.hours import scan_hours
from gputelemetry.store.state.days import END, START
from gputelemetry.store.state.job_rows import RUN
from gputelemetry.store.state.records import ALL_IN_ONE, WEEK
from gputelemetry.store.state.snapshot import Snapshot
from gputelemetry.store.state.stretches import STRETCHES, joined_up, touches

# Clocks differ, so a job's work can spill over its record's ends; and monitoring itself keeps a GPU a little busy.
_WORKED = (pl.col("busy_hours") > 0.05) & (pl.col("activity_mean") > 0.02)
_MANY_NODES = 5  # more than a stray process is likely to keep at work
_CLOCKS_DIFFER = 60 * SECOND
_GPU = ("node", "gpu")


@dataclass(frozen=True, order=True)
class Doubt:
    """A reason to keep the samples from `since` on, and its cure."""

    since: int
    reason: str


def first_doubt(store: Snapshot, line: int) -> Doubt | None:
    """Look through the samples before a line, a week at a time."""
    sampled = without_strays(store.census(labels=False).presence, Period())
    if sampled.is_empty() or not (store.has_records or is_one_job(store)):
        return None
    since = max(sampled.select(pl.min("first")).item() // HOUR * HOUR, store.pruned_before or 0)
    while later := [part for part in store.manifest.slices if part.end > since and part.start < line and since < line]:
        since = max(since, later[0].start)
        week = Period(since, min(since + WEEK, line))
        if doubts := [*_misaligned(store, week), *_unrecorded(store, week), *_unended(store, week)]:
            return min(doubts, key=lambda doubt: doubt.since // HOUR)
        since = week.until
    return None


def _misaligned(store: Snapshot, period: Period) -> Iterator[Doubt]:
    """Find records that do not line up with the samples. A day may have too few jobs to tell, so a week is judged."""
    runs = store.runs_during(Period(period.since - DAY, period.since + WEEK + DAY)).drop("reach")
    if runs.height and (
        cause := mismatch(runs, store.census_for(runs).during(Period(period.since, period.since + WEEK)))
    ):
        yield Doubt(period.since, cause)


def _unrecorded(store: Snapshot, period: Period) -> Iterator[Doubt]:
    """Find work that no record accounts for, unless an export that covers some of its time shows that it is no job."""
    work = _work(store, period)
    if (loose := _without_record(store, work, period)).is_empty():
        return
    if _outside_exports(store, loose).height:
        wider = Period(period.since - WEEK, period.until + WEEK)
        stretches = _outside_exports(store, _without_record(store, _work(store, wider), wider))
        stretches = stretches.filter(pl.col("from") < period.until, pl.col("to") > period.since)
        if stretches.height:
            node, since = stretches.sort("from", "node").select("node", pl.col("from").clip(period.since)).row(0)
            yield Doubt(
                since,
                f"GPUs worked from {shown_time(since)}, as on {quoted(node)}, and no job records were given for that"
                " time. Export its jobs, and ingest them with --jobs.",
            )
    # One long job, or an export of one user's jobs, can make a time look covered.
    hours = loose.group_by("hour").agg(pl.sum("busy_hours"), nodes=pl.n_unique("node"))
    hours = hours.join(work.group_by("hour").agg(in_all=pl.sum("busy_hours")), on="hour")
    if (most := hours.filter(pl.col("nodes") >= _MANY_NODES, 2 * pl.col("busy_hours") > pl.col("in_all"))).height:
        hour, nodes = most.sort("hour").select(pl.col("hour").cast(pl.Int64), "nodes").row(0)
        yield Doubt(
            hour,
            f"most of the work in the hour from {shown_time(hour)}, on {figure(nodes)} nodes, has no job record. Export"
            " all users' jobs of that time, with sacct -a, and ingest them with --jobs.",
        )


def _work(store: Snapshot, period: Period) -> pl.DataFrame:
    is_held = pl.col("job_id").is_not_null() & store.has_records
    rows = scan_hours(store, period).filter(_WORKED)
    return rows.select(*_GPU, "hour", "busy_hours", START.alias("from"), to=END, is_held=is_held).collect()


def _without_record(store: Snapshot, work: pl.DataFrame, period: Period) -> pl.DataFrame:
    """Keep the work that no record accounts for. On a shared node, a job whose GPUs are unknown does account for it."""
    loose = work.filter(~pl.col("is_held"))
    if loose.is_empty() or not store.has_records:
        return loose
    jobs = allocation_during(store, period).jobs.filter(attribution="ambiguous").select(run=RUN, to=END)
    runs = store.runs_during(period).with_columns(run=RUN).join(jobs, on="run")
    shared = joined_up(runs.select(START.alias("from"), "to", node="hosts").explode("node").drop_nulls(), by=("node",))
    shared = shared.select("node", until="to", since="from").sort("since")
    loose = loose.sort("to").join_asof(
        shared, left_on="to", right_on="since", by="node", allow_exact_matches=False, check_sortedness=False
    )
    return loose.filter((pl.col("until") <= pl.col("from")).fill_null(True))


def _outside_exports(store: Snapshot, work: pl.DataFrame) -> pl.DataFrame:
    """Join rows of work on each GPU, and keep the stretches that reach into no time for which records were given."""
    exported = pl.DataFrame(store.manifest.exported, STRETCHES, orient="row")
    if ALL_IN_ONE in store.manifest.tables:
        runs = store.records().select(START.alias("from"), to=pl.coalesce(END, START))
        exported = joined_up(runs, across=REMEMBERED_US)
    # The work of a first or a last row may have been in any part of it.
    busy = (pl.col("busy_hours") * HOUR).cast(pl.Int64)
    stretches = joined_up(work, by=_GPU, begun=(pl.col("to") - busy).min(), lasted=(pl.col("from") + busy).max())
    surely = stretches.select(
        pl.min_horizontal("begun", "lasted").alias("from"), to=pl.max_horizontal("begun", "lasted")
    )
    return stretches.filter(~touches(surely, exported))


def _unended(store: Snapshot, period: Period) -> Iterator[Doubt]:
    """Find a job whose samples go on after it was last known to run. Its sums could not be cut at its true end."""
    unended = store.unended_runs(period.since).select(run=RUN, known=pl.coalesce("running_at", START))
    if (unended := unended.filter(pl.col("known") + _CLOCKS_DIFFER < period.until)).is_empty():
        return
    jobs = allocation_during(store, period).jobs.filter("is_open", END > period.since, attribution="exact")
    jobs = jobs.with_columns(run=RUN).join(unended, on="run").filter(END > pl.col("known") + _CLOCKS_DIFFER)
    if jobs.height:
        job, known = jobs.sort("known", "job_id").select("job_id", "known").row(0)
        yield Doubt(
            max(known, period.since),
            f"job {quoted(job)} has no end, and was last known to run at {shown_time(known)}. Export it again, with"
            " ElapsedRaw, and ingest that with --jobs.",
        )
