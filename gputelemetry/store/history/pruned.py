"""The jobs of pruned time. Their rows cannot be made again, so they stand, whatever arrives later."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from gputelemetry.core.errors import quoted
from gputelemetry.core.schema import DAY, conform
from gputelemetry.core.tally import counted
from gputelemetry.core.text import shown_time
from gputelemetry.jobs.allocation import JOBS, Allocation
from gputelemetry.jobs.lookup import all_jobs
from gputelemetry.jobs.records import runs_in
from gputelemetry.samples.census import Census
from gputelemetry.store.history import partials, rows
from gputelemetry.store.history.days import DAY_OF_ROW, END, START
from gputelemetry.store.history.rows import RUN
from gputelemetry.store.manifest import DayEntry
from gputelemetry.store.snapshot import Snapshot

# What a record says of a job that no sample bears on.
_DESCRIPTION = ("user", "account", "name", "partition", "qos", "state", "hbm_requested_mib")
_TOO_LATE = "Its record came after the samples of its time had been pruned."


def open_allocation(
    store: Snapshot, records: pl.DataFrame, census: Census, pruned_runs: pl.Series | None = None
) -> Allocation:
    """Of all jobs but those among the `pruned_jobs`. Years of those are slow to read, so give their runs if known."""
    history, line = store.history, store.pruned_before
    if line is None:
        return all_jobs(store.name, records, census)
    if pruned_runs is None:
        pruned_runs = rows.read_columns(store.root, history.pruned_jobs, "run")["run"]
    is_pruned = RUN.is_in(pruned_runs.implode())
    is_needed = ~is_pruned | (pl.coalesce(END, START) >= history.needed_from)
    # Without any record, the labels would be taken for the jobs.
    allocation = all_jobs(store.name, records.filter(is_needed | (START == START.max())), census).only(~is_pruned)
    if records.is_empty() and census.labels.is_empty() and history.pruned_jobs:
        allocation = allocation.only(pl.lit(False))  # its labels are forgotten, and it is not therefore one job
    measured = rows.begun_before(store.root, history.jobs, line, "run", "sampled_gpu_us").drop_nulls()
    is_late = END.is_between(START, line, closed="right") & ~pl.col("is_open") & ~RUN.is_in(measured["run"].implode())
    obstacle = pl.coalesce("obstacle", pl.when(is_late).then(pl.lit(_TOO_LATE)))
    return replace(allocation, jobs=conform(allocation.jobs.with_columns(obstacle=obstacle), JOBS))


def with_late_records(store: Snapshot, records: pl.DataFrame) -> tuple[Snapshot, pl.Series]:
    """Tie the rows of pruned time to the records as they are now, and give them those records' descriptions.

    Also returns the `run` of each pruned job.
    """
    history, line, root = store.history, store.pruned_before or 0, store.root
    over, crossing = (
        rows.begun_before(root, days, line, "run", "job_id", *_DESCRIPTION)
        for days in (history.pruned_jobs, history.jobs)
    )
    records = records.filter(START < line + DAY).with_columns(run=RUN)
    renamed = _renamed(pl.concat([over, crossing]), records)
    history = replace(
        history,
        pruned_jobs=_described(root, "pruned_jobs", history.pruned_jobs, over, renamed, records),
        jobs=_described(root, "jobs", history.jobs, crossing, renamed, records),
        carried=history.carried and partials.with_runs_renamed(root, history.carried, renamed),
    )
    runs = over["run"].replace(renamed["run"], renamed["new_run"])
    return Snapshot(root, replace(store.manifest, history=history)), runs


def _renamed(kept: pl.DataFrame, records: pl.DataFrame) -> pl.DataFrame:
    """The `new_run` of each `run` whose record has another start, attempt or cluster now, or that had only a label."""
    orphans, newcomers = kept.join(records, on="run", how="anti"), records.join(kept, on="run", how="anti")
    ids = pl.concat(newcomers.select(job_id=name, new_run="run", new_start=START) for name in ("job_id", "job_id_raw"))
    distance = (START - pl.col("new_start")).abs()
    pairs = orphans.join(ids, on="job_id").filter(distance <= DAY).sort(distance, "run", "new_run")
    return (
        pairs.unique("run", keep="first", maintain_order=True).unique("new_run", keep="first").select("run", "new_run")
    )


def _described(
    root: Path, name: str, days: list[DayEntry], old: pl.DataFrame, renamed: pl.DataFrame, records: pl.DataFrame
) -> list[DayEntry]:
    now = old.select("run", new_run=pl.col("run").replace(renamed["run"], renamed["new_run"]))
    now = now.join(records.select(*_DESCRIPTION, new_run="run"), on="new_run")
    changed = now.join(old.with_columns(new_run="run"), on=now.columns, how="anti", nulls_equal=True)
    if (gone := old.join(changed, on="run", how="semi")).is_empty():
        return days
    starts = set(gone.select(DAY_OF_ROW).to_series())
    whole = rows.read_days(root, [day for day in days if day.start in starts])
    new = whole.drop(_DESCRIPTION).join(changed, on="run").with_columns(run="new_run").select(whole.columns)
    return rows.replaced(root, name, days, gone, new)


def late_records_note(stored: pl.DataFrame, merged: pl.DataFrame, line: int | None) -> list[str]:
    """Count the records that say something new about who held what in pruned time."""
    if line is None:
        return []
    places, end = pl.col("hosts", "gpu_ids").list.join(","), END.fill_null(line).clip(None, line)
    old, new = (
        runs_in(records).filter(START < line).select("job_id", "start", "gpus", places, end=end)
        for records in (stored, merged)
    )
    late = pl.concat(a.join(b, on=new.columns, how="anti", nulls_equal=True) for a, b in ((new, old), (old, new)))
    if (ids := late["job_id"].unique(maintain_order=True)).is_empty():
        return []
    return [
        f"{counted(len(ids), 'job record')}, such as {quoted(ids[0])}, came or changed after the samples"
        f" before {shown_time(line)} had been pruned. That time cannot be measured again."
    ]
