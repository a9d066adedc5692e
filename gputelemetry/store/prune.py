"""Drop the samples before some time, and keep their history."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from gputelemetry.core.schema import as_datetime
from gputelemetry.engine.partials import merge
from gputelemetry.engine.run import empty_partial
from gputelemetry.files.period import Period
from gputelemetry.jobs.allocation import Allocation
from gputelemetry.metrics.columns import plan_metrics
from gputelemetry.samples.census import Census
from gputelemetry.samples.hardware import REMEMBERED_US
from gputelemetry.store.censuses import extended, pruned_census
from gputelemetry.store.history import partials, rows
from gputelemetry.store.history.days import END, START, days_in
from gputelemetry.store.history.hours import checked_files
from gputelemetry.store.history.lookback import save_lookback
from gputelemetry.store.history.method import kept_settings
from gputelemetry.store.history.pruned import carried_of, open_allocation
from gputelemetry.store.history.rows import RUN
from gputelemetry.store.manifest import Manifest, SliceEntry
from gputelemetry.store.removal import Removal
from gputelemetry.store.snapshot import Snapshot
from gputelemetry.store.tables import pack_census
from gputelemetry.store.transaction import transaction

_PARTIALS_PER_MERGE = 24


def prunable(manifest: Manifest, before: int) -> tuple[list[SliceEntry], Removal]:
    """The slices of the whole periods that end by then."""
    length = manifest.slice_length
    old = [entry for entry in manifest.slices if entry.end <= before // length * length]
    until = as_datetime(_line(manifest, old)) if old else None
    return old, Removal(sum(entry.rows for entry in old), sum(entry.bytes for entry in old), until)


def _line(manifest: Manifest, old: list[SliceEntry]) -> int:
    return -(-old[-1].end // manifest.slice_length) * manifest.slice_length


def prune(root: Path, before: int, wait: float) -> Removal:
    with transaction(root, wait) as change:
        old, removal = prunable(change.before, before)
        if not old:
            return removal
        if change.is_outdated:
            change.commit(change.before, {})
        store = Snapshot(root, manifest := change.before)
        history, line, records = manifest.history, _line(manifest, old), store.records()
        checked_files(store, Period(old[0].start, line))  # while damaged ones can still be made again
        census = store.census_for(records)
        allocation = open_allocation(store, records, census)
        jobs = allocation.jobs.with_columns(run=RUN)
        is_over = jobs.select(_is_over(line, records, census)).to_series()
        over, going_on = jobs.filter(is_over), jobs.filter(~is_over)

        moved = rows.read_days(root, days_in(history.jobs, Period(until=line))).join(over, on="run", how="semi")
        earliest = going_on.filter(END + REMEMBERED_US > line).select(START.min()).item()
        needed_from = min(line, line if earliest is None else earliest) - REMEMBERED_US
        history = replace(
            history,
            jobs=rows.replaced(root, "jobs", history.jobs, moved, moved.clear()),
            pruned_jobs=rows.replaced(root, "pruned_jobs", history.pruned_jobs, moved.clear(), moved),
            carried=_carried(store, old, line, replace(allocation, jobs=going_on.filter(START < line))),
            lookback=save_lookback(store, line),
            needed_from=needed_from,
        )
        whole = extended(root, pruned_census(root, manifest.tables.get("pruned_census")), old)
        forgotten = over["job_id"] if records.is_empty() else over["job_id"].clear()
        after = replace(
            manifest,
            slices=manifest.slices[len(old) :],
            tables={name: file for name, file in manifest.tables.items() if name != "settled_census"},
            pruned_before=line,
            name=store.name if records.is_empty() else manifest.name,
            history=history,
        )
        change.commit(after, {"pruned_census": pack_census(_trimmed(whole, needed_from, forgotten))}, frees_space=True)
        return removal


def _is_over(line: int, records: pl.DataFrame, census: Census) -> pl.Expr:
    """Whether a job lies before the line, and will not go on. One that ends with its samples may, for a while."""
    newest = pl.lit(census.gpus["last"].max(), pl.Int64)
    is_silent = END + REMEMBERED_US <= pl.min_horizontal(line, newest)
    # A job of which neither an end nor a sample is known has no row worth keeping.
    is_unknown = (END == START) & RUN.is_in(records.filter(END.is_null()).select(RUN).to_series().implode())
    return (END <= line) & (START < line) & (is_silent | ~pl.col("is_open")) & ~is_unknown


def _carried(store: Snapshot, old: list[SliceEntry], line: int, crossing: Allocation) -> str | None:
    """Merge all that the pruned slices say of the jobs that cross the line."""
    if crossing.jobs.is_empty():
        return None
    history, since = store.history, crossing.jobs.select(START.min()).item()
    plan, names = plan_metrics(kept_settings(history), in_detail=True), partials.Names.of(crossing.jobs, crossing.gpus)
    like = empty_partial(plan)
    merged = [carried_of(store, crossing.jobs, crossing.gpus, like)]
    for entry in (entry for entry in old if entry.end > since):
        merged.append(partials.renumbered(partials.read(store.root / history.partials[entry.file]), names, like))
        if len(merged) > _PARTIALS_PER_MERGE:
            merged = [merge(merged, entry.end, plan)]
    return partials.save(store.root, "carried", merge(merged, line, plan), names)


def _trimmed(census: Census, needed_from: int, forgotten: pl.Series) -> Census:
    """Without what grows with every job. A label that is `forgotten` is a new job if it comes back."""
    is_needed = pl.col("last") >= needed_from
    return replace(
        census,
        labels=census.labels.filter(is_needed, ~pl.col("job_id").is_in(forgotten.implode())),
        job_ids=census.job_ids.filter(is_needed),
        steady=census.steady.filter(is_needed),
        work=census.work.filter(is_needed),
    )
