"""Drop the samples before some time, and keep their history."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from gputelemetry.allocation.holdings import Allocation
from gputelemetry.core.schema import DAY, FOREVER, SECOND, as_datetime
from gputelemetry.core.settings import measuring_method
from gputelemetry.core.text import shown_time
from gputelemetry.engine.job_pass import JobPass
from gputelemetry.files.period import Period
from gputelemetry.metrics.columns import plan_metrics
from gputelemetry.samples.census import Census
from gputelemetry.samples.hardware import REMEMBERED_US
from gputelemetry.store.draft import Draft, needs_upgrade
from gputelemetry.store.history.allocated import allocation_during, is_one_job
from gputelemetry.store.history.carried import save_carried
from gputelemetry.store.history.hours import checked_files
from gputelemetry.store.prune_limit import first_doubt
from gputelemetry.store.removal import Removal
from gputelemetry.store.state import job_rows
from gputelemetry.store.state.censuses import extended, pruned_census
from gputelemetry.store.state.days import END, START, days_in, days_of
from gputelemetry.store.state.job_rows import RUN
from gputelemetry.store.state.lookback import save_lookback
from gputelemetry.store.state.manifest import SliceEntry
from gputelemetry.store.state.method import kept_settings
from gputelemetry.store.state.records import weeks_in
from gputelemetry.store.state.slices import SliceFile, write_slice
from gputelemetry.store.state.snapshot import Snapshot
from gputelemetry.store.state.tables import checked, pack_census
from gputelemetry.store.transaction import NoSpaceError, transaction

_LONGEST_OUTAGE = 90 * DAY  # through which the sums of a job without an end are kept ready for more samples


def prunable(before: int, force: bool, store: Snapshot) -> Removal:
    """Count the samples of the whole periods that end by then; or by the first doubt, unless it is to `force` that."""
    removal = _samples_before(before, store)
    if force or removal.until is None or (doubt := first_doubt(store, _line_of(removal))) is None:
        return removal
    since = shown_time(doubt.since - doubt.since % store.manifest.slice_length)
    why = f"the samples from {since} on were kept: {doubt.reason} To prune them as they are, add --force."
    return replace(_samples_before(doubt.since, store), held_back=why)


def _samples_before(before: int, store: Snapshot) -> Removal:
    length = store.manifest.slice_length
    line, samples, size, last = before - before % length, 0, 0, None
    for part in (part for part in store.slices if part.start < line):
        count, latest = part.entry.rows, part.end - 1
        if part.end > line:
            time = pl.concat(chunk.samples["time"].to_physical() for chunk in part.chunks_as_stored(None, ()))
            count, latest = len(time := time.filter(time < line)), time.to_numpy().max(initial=0).item()
        if count:
            samples, size, last = samples + count, size + part.entry.bytes * count // part.entry.rows, latest
    if last is None:
        return Removal()
    return Removal(samples, size, as_datetime(last - last % length + length), as_datetime(store.slices[0].start))


def _line_of(removal: Removal) -> int:
    return round(removal.until.timestamp()) * SECOND if removal.until else -FOREVER


def _cut_at(line: int, part: SliceFile) -> list[SliceEntry]:
    """Write a slice that the line goes through as two, and give those that have samples. Give any other as it is."""
    if not part.start < line < part.end:
        return [part.entry]
    samples, is_old = pl.concat(part.frames(), rechunk=True), pl.col("time") < line
    sides = ((part.start, line, samples.filter(is_old)), (line, part.end, samples.remove(is_old)))
    return [write_slice(part.root, *side) for side in sides if side[2].height]


def prune(root: Path, before: int, force: bool, wait: float) -> Removal:
    """Drop the samples that `prunable` counts. On a full disk, the oldest slice goes first, which takes least room."""
    try:
        return _prune(root, before, force, wait)
    except NoSpaceError:
        slices = Snapshot.latest(root).manifest.slices
        if not slices or slices[0].end >= before or not (first := _prune(root, slices[0].end, force, wait)).samples:
            raise
    rest = prune(root, before, force, wait)
    return Removal(
        first.samples + rest.samples, first.bytes + rest.bytes, rest.until or first.until, first.since, rest.held_back
    )


def _prune(root: Path, before: int, force: bool, wait: float) -> Removal:
    with transaction(root, wait, uses_reserve=True) as change:
        store, draft = Snapshot(root, change.before), Draft(root, change.before)
        if not (removal := prunable(before, force, store)).samples:
            return removal
        line = _line_of(removal)
        _check_history(store, Period(store.slices[0].start, line))
        slices = [entry for part in store.slices for entry in _cut_at(line, part)]
        if needs_upgrade(root, store.manifest) or slices != store.manifest.slices:
            store = draft.update(replace(store.manifest, slices=slices), {})
        manifest, old = store.manifest, [entry for entry in slices if entry.end <= line]
        allocation, going_on = _going_on(store, line)

        earliest = going_on.filter(END + REMEMBERED_US > line).select(START.min()).item()
        needed_from = min(line, line if earliest is None else earliest) - REMEMBERED_US
        history = replace(
            store.history,
            lookback=save_lookback(root, store.lookback, store.slices[: len(old)], line),
            needed_from=needed_from,
            carried_method=measuring_method(kept_settings(store.history)),
        )
        whole = extended(root, pruned_census(root, manifest.tables.get("pruned_census")), old)
        over = allocation.jobs.join(going_on, on="job", how="anti")["job_id"]
        after = replace(
            manifest,
            slices=manifest.slices[len(old) :],
            tables={name: file for name, file in manifest.tables.items() if name != "settled_census"},
            pruned_before=line,
            name=manifest.name if store.has_records else store.name,
            history=history,
        )
        crossing = allocation.only(pl.col("job").is_in(going_on.filter(START < line)["job"].implode()))
        carried = save_carried(store, old, Snapshot(root, after), _pass_over(crossing, store))
        after = replace(after, history=replace(history, carried=carried))
        forgotten = over.clear() if store.has_records else over
        draft.update(after, {"pruned_census": pack_census(_trimmed(whole, needed_from, forgotten))})
        change.commit(draft.state, frees_space=True)
        return removal


def _check_history(store: Snapshot, period: Period) -> None:
    """Read what is to stand for a period's samples, while a damaged file can still be made again from those."""
    checked_files(store, period)
    for file in (
        *(day.file for day in days_in(store.history.jobs, period)),
        *(week.file for week in weeks_in(store.manifest, period)),
    ):
        checked(store.root / file)


def _going_on(store: Snapshot, line: int) -> tuple[Allocation, pl.DataFrame]:
    """Allocate the jobs near a line, and pick those to which samples after it can still add."""
    if not store.has_records:
        allocation = allocation_during(store, Period())
        newest = store.census(labels=False).gpus.select(pl.max("last")).item()
        # A label can come back for a while, and a store that is one job has no other.
        may_go_on = (END + REMEMBERED_US > min(line, newest)) | (START >= line) | is_one_job(store)
        return allocation, allocation.jobs.filter(may_go_on)
    since = line - _LONGEST_OUTAGE
    unended = store.unended_runs(since).filter(pl.col("reach") > since)
    allocation = allocation_during(store, Period(unended["reach"].to_numpy().min(initial=line).item() - 1, line))
    is_running = pl.col("is_open") & RUN.is_in(unended.select(RUN).to_series().implode())
    return allocation, allocation.jobs.filter(START < line, (END > line) | is_running)


def _pass_over(crossing: Allocation, store: Snapshot) -> JobPass:
    """Plan some jobs with the windows by which the history has folded them."""
    windows = job_rows.read_columns(
        store.root, days_of(store.history.jobs, crossing.jobs), "run", "window_us"
    ).drop_nulls()
    windows = crossing.jobs.select("job", run=RUN).join(windows, on="run").select("job", "window_us")
    return JobPass(store.samples, crossing, plan_metrics(kept_settings(store.history), in_detail=True), windows)


def _trimmed(census: Census, needed_from: int, forgotten: pl.Series) -> Census:
    """Drop from a census what grows with every job. A label that is `forgotten` is a new job if it comes back."""
    is_needed = pl.col("last") >= needed_from
    return replace(
        census,
        labels=census.labels.filter(is_needed, ~pl.col("job_id").is_in(forgotten.implode())),
        job_ids=census.job_ids.filter(is_needed),
        work=census.work.filter(is_needed),
    )
