"""Bring the history up to a new state of the store: find the time in which anything changed, and redo it in batches."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from gputelemetry.core.executors import Progress, Workers
from gputelemetry.core.schema import FOREVER
from gputelemetry.core.settings import Settings
from gputelemetry.files.period import Period
from gputelemetry.samples.timeline import FURTHEST
from gputelemetry.store.history import changes, format_2
from gputelemetry.store.history.ahead import Ahead
from gputelemetry.store.history.batch import Batch, Changes
from gputelemetry.store.history.changes import differences, neighbours_of
from gputelemetry.store.history.notes import worked_out
from gputelemetry.store.state.days import START
from gputelemetry.store.state.manifest import History
from gputelemetry.store.state.method import is_current, overrides, version
from gputelemetry.store.state.records import UNDATED, WEEK
from gputelemetry.store.state.snapshot import Snapshot
from gputelemetry.store.state.stretches import hull, one_stretch, stretches_of, touches

_JOBS_PER_BATCH = 100_000  # a job's row takes some 8 kB while it is made


def updated_history(
    before: Snapshot,
    after: Snapshot,
    new_records: pl.DataFrame,
    settings: Settings,
    pool: Workers,
    show: Progress,
    ahead: Ahead | None = None,
) -> History:
    """Make the history of `after`, which has its census, and still the history of `before`.

    `new_records` has the stretches in which records changed. `ahead` has what was done while the slices were written.
    """
    after = format_2.migrated(after)
    found, history = _changes(before, after, new_records, settings)
    for starts in _batches(after, found):
        store = Snapshot(after.root, replace(after.manifest, history=history))
        history = Batch(store, found, starts, settings).history(pool, show, ahead)
        found = replace(found, removed=found.removed.clear())
    history = replace(history, version=version(), settings=overrides(settings))
    store = Snapshot(after.root, replace(after.manifest, history=history))
    misaligned, notes = worked_out(store)
    return replace(history, misalignments=misaligned, notes=notes)


def _changes(
    before: Snapshot, after: Snapshot, new_records: pl.DataFrame, settings: Settings
) -> tuple[Changes, History]:
    """Find what has changed. Also gives the history without the partials that are no longer true."""
    line, history, none = after.pruned_before or -FOREVER, after.history, stretches_of([])
    old, new = ({entry for entry in state.manifest.slices if entry.end > line} for state in (before, after))
    # Any sample within a day may have looked at erased ones.
    reach = FURTHEST * (sum(entry.rows for entry in new) < sum(entry.rows for entry in old))
    samples = stretches_of(old ^ new).select(pl.col("from") - reach, pl.col("to") + reach)
    earlier, later = neighbours_of(samples, after.samples.slices, settings)
    is_remeasured, models, sizes = not is_current(history, settings), none, none
    if old != new and not is_remeasured:
        censuses = [state.census(labels=False) for state in (before, after)]
        models = differences(*(changes.model_stretches(census.models) for census in censuses))
        if (first := changes.first_new_node_size(*(census.presence for census in censuses))) is not None:
            sizes = one_stretch(first, FOREVER)

    stale = pl.concat([samples, earlier, later, models])
    is_true = ~touches(stretches_of(after.manifest.slices), stale) & (not is_remeasured)
    kept = {entry.file for entry, is_kept in zip(after.manifest.slices, is_true, strict=True) if is_kept}
    history = replace(history, partials={name: file for name, file in history.partials.items() if name in kept})
    unreduced = stretches_of(entry for entry in after.manifest.slices if entry.file not in history.partials)
    removed = stretches_of(old - new)
    # A GPU's presence, and the end of a job that has none, depend on the samples within a day.
    near = pl.concat([unreduced, removed]).select(pl.col("from") - FURTHEST, pl.col("to") + FURTHEST)
    if is_remeasured or before.has_records != after.has_records:
        near = one_stretch(-FOREVER, FOREVER)
    near = pl.concat([near, models, sizes])
    return Changes(new_records, near, pl.concat([samples, later]), models, removed, is_remeasured), history


def _batches(store: Snapshot, found: Changes) -> Iterator[Period]:
    """Cut time into periods of `start`, and give those in which a job may have changed or a slice is to be reduced."""
    line, history = store.pruned_before or -FOREVER, store.history
    if found.records.is_empty() and found.near_samples.is_empty():
        return
    if not store.has_records:
        yield Period()
        return
    unpruned = found.near_samples.filter(pl.col("to") > line).with_columns(pl.col("from").clip(line))
    changed = pl.concat([found.records, unpruned])
    weeks = [week for week in store.manifest.records if week.start != UNDATED]
    files = stretches_of([*weeks, *history.jobs]).with_columns(pl.col("to") + 1)
    unreduced = stretches_of(entry for entry in store.manifest.slices if entry.file not in history.partials)
    starts = [files.filter(touches(files, changed))["from"], unreduced["from"], found.removed["from"]]
    everything = pl.concat([found.records, found.near_samples])
    unended = store.unended_runs(hull(everything).since).select(START.alias("from"), to=pl.col("reach") + 1)
    due = set((pl.concat([*starts, unended.filter(touches(unended, everything))["from"]]) // WEEK * WEEK).unique())

    rows, batch, count = {week.start: week.rows for week in weeks}, list[int](), 0
    for week in sorted(due):
        # The weeks between are read too, for the sake of the jobs that reach into them.
        between = sum(rows.get(start, 0) for start in range(batch[-1] + WEEK, week, WEEK)) if batch else 0
        if batch and count + between + rows.get(week, 0) > _JOBS_PER_BATCH:
            yield Period(batch[0], batch[-1] + WEEK)
            batch, count, between = [], 0, 0
        batch, count = [*batch, week], count + between + rows.get(week, 0)
    if batch:
        yield Period(batch[0], batch[-1] + WEEK)
