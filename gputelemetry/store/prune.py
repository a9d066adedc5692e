"""Drop the samples before some time, and keep their history."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from gputelemetry.core.schema import SECOND, as_datetime
from gputelemetry.engine.run import Run
from gputelemetry.files.period import Period
from gputelemetry.jobs.allocation import Allocation
from gputelemetry.metrics.columns import plan_metrics
from gputelemetry.samples.census import Census
from gputelemetry.samples.hardware import REMEMBERED_US
from gputelemetry.store.censuses import extended, pruned_census
from gputelemetry.store.history import rows
from gputelemetry.store.history.carried import save_carried
from gputelemetry.store.history.days import END, START, days_in
from gputelemetry.store.history.hours import checked_files
from gputelemetry.store.history.lookback import save_lookback
from gputelemetry.store.history.method import kept_settings
from gputelemetry.store.history.pruned import open_allocation
from gputelemetry.store.history.rows import RUN
from gputelemetry.store.manifest import SliceEntry
from gputelemetry.store.removal import Removal
from gputelemetry.store.slices import SliceFile, write_slice
from gputelemetry.store.snapshot import Snapshot
from gputelemetry.store.tables import pack_census
from gputelemetry.store.transaction import transaction


def prunable(before: int, store: Snapshot) -> Removal:
    """The samples of the whole periods that end by then."""
    length = store.manifest.slice_length
    line, samples, size, last = before - before % length, 0, 0, None
    for part in (part for part in store.slices if part.start < line):
        count, latest = part.entry.rows, part.end - 1
        if part.end > line:
            time = pl.concat(chunk.samples["time"].to_physical() for chunk in part.chunks_as_stored(None, ()))
            count, latest = len(time := time.filter(time < line)), time.to_numpy().max(initial=0).item()
        if count:
            samples, size, last = samples + count, size + part.entry.bytes * count // part.entry.rows, latest
    return Removal(samples, size, None if last is None else as_datetime(last - last % length + length))


def _cut_at(line: int, part: SliceFile) -> list[SliceEntry]:
    """A slice as it is; or if the line goes through it, those of its two parts that have samples."""
    if not part.start < line < part.end:
        return [part.entry]
    samples, is_old = pl.concat(part.frames(), rechunk=True), pl.col("time") < line
    sides = ((part.start, line, samples.filter(is_old)), (line, part.end, samples.remove(is_old)))
    return [write_slice(part.root, *side) for side in sides if side[2].height]


def prune(root: Path, before: int, wait: float) -> Removal:
    with transaction(root, wait) as change:
        store = Snapshot(root, change.before)
        if (removal := prunable(before, store)).until is None:
            return removal
        line = round(removal.until.timestamp()) * SECOND
        checked_files(store, Period(store.slices[0].start, line))  # while damaged ones can still be made again
        slices = [entry for part in store.slices for entry in _cut_at(line, part)]
        if change.is_outdated or slices != store.manifest.slices:
            store = change.stage(replace(store.manifest, slices=slices), {})
        manifest, history, records = store.manifest, store.history, store.records()
        old = [entry for entry in slices if entry.end <= line]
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
            lookback=save_lookback(root, store.lookback, store.slices[: len(old)], line),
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
        crossing = allocation.only(pl.col("job").is_in(going_on.filter(START < line)["job"].implode()))
        carried = save_carried(store, old, Snapshot(root, after), _run_of(crossing, store, line))
        after = replace(after, history=replace(history, carried=carried))
        change.stage(after, {"pruned_census": pack_census(_trimmed(whole, needed_from, forgotten))})
        change.commit(frees_space=True)
        return removal


def _is_over(line: int, records: pl.DataFrame, census: Census) -> pl.Expr:
    """Whether a job lies before the line, and will not go on. One that ends with its samples may, for a while."""
    newest = pl.lit(census.gpus["last"].max(), pl.Int64)
    is_silent = END + REMEMBERED_US <= pl.min_horizontal(line, newest)
    # A job of which neither an end nor a sample is known has no row worth keeping.
    is_unknown = (END == START) & RUN.is_in(records.filter(END.is_null()).select(RUN).to_series().implode())
    return (END <= line) & (START < line) & (is_silent | ~pl.col("is_open")) & ~is_unknown


def _run_of(crossing: Allocation, store: Snapshot, line: int) -> Run:
    """With the windows by which the history has folded these jobs."""
    windows = rows.begun_before(store.root, store.history.jobs, line, "run", "window_us").drop_nulls()
    windows = crossing.jobs.select("job", run=RUN).join(windows, on="run").select("job", "window_us")
    return Run(store.samples, crossing, plan_metrics(kept_settings(store.history), in_detail=True), windows)


def _trimmed(census: Census, needed_from: int, forgotten: pl.Series) -> Census:
    """Without what grows with every job. A label that is `forgotten` is a new job if it comes back."""
    is_needed = pl.col("last") >= needed_from
    return replace(
        census,
        labels=census.labels.filter(is_needed, ~pl.col("job_id").is_in(forgotten.implode())),
        job_ids=census.job_ids.filter(is_needed),
        work=census.work.filter(is_needed),
    )
