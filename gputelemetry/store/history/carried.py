"""What pruned time said of the jobs that cross the line.

The spans and steps of their last pruned samples can still change, when the next ones arrive. So those samples' sums
are taken out of the carried partial, and the lookback, which has the samples, is reduced anew each time.
"""

from collections.abc import Sequence

import polars as pl

from gputelemetry.core.schema import SECOND
from gputelemetry.engine.margins import Margins
from gputelemetry.engine.run import Run
from gputelemetry.metrics.folding.partials import Partial, empty_partial, filtered, merge, negated
from gputelemetry.samples.timeline import FURTHEST
from gputelemetry.store.history import partials
from gputelemetry.store.history.days import END, START
from gputelemetry.store.history.rows import RUN
from gputelemetry.store.manifest import SliceEntry
from gputelemetry.store.snapshot import Snapshot

# How far a job's samples may lie outside it, as when it was known by its label and now has a record.
_HARMLESS_US, _HARMLESS_SHARE = 60 * SECOND, 0.01
_PARTIALS_PER_MERGE = 24


def carried_of(store: Snapshot, run: Run) -> Partial:
    """The sums of pruned time for a run's jobs. They cannot be cut, so a job that no longer spans them gets none."""
    like = empty_partial(run.plan)
    if store.history.carried is None:
        return like
    jobs = run.jobs.filter(pl.col("attribution") != "ambiguous")
    carried = partials.renumbered(partials.read(store.root / store.history.carried), _names(jobs, run), like)
    spans = carried["pieces"].join(jobs.select("job", START, END), on="job")
    outside = pl.max_horizontal(START - pl.col("first_sample"), pl.col("last_sample") - END)
    moved = spans.filter(outside > _HARMLESS_US + (END - START) * _HARMLESS_SHARE)
    carried = filtered(carried, ~pl.col("job").is_in(moved["job"].implode()))
    return merge([carried, _of_lookback(store, run, carried)], run.plan)


def save_carried(before: Snapshot, old: Sequence[SliceEntry], after: Snapshot, run: Run) -> str | None:
    """Merge what was carried so far with the `old` slices' partials. `after` is without those, and has its lookback."""
    if run.jobs.is_empty():
        return None
    plan, names, since = run.plan, _names(run.jobs, run), run.jobs.select(START.min()).item()
    merged, like = [carried_of(before, run)], empty_partial(run.plan)
    for entry in (entry for entry in old if entry.end > since):
        stored = partials.read(before.root / before.history.partials[entry.file])
        merged.append(partials.renumbered(stored, names, like))
        if len(merged) > _PARTIALS_PER_MERGE:
            merged = [merge(merged, plan, is_whole=pl.col("window_end") <= entry.end - FURTHEST)]
    whole = merge(merged, plan, is_whole=pl.col("window_end") <= old[-1].end - FURTHEST)
    rest = merge([whole, negated(_of_lookback(after, run, whole), plan)], plan)
    return partials.save(before.root, "carried", rest, names)


def _of_lookback(store: Snapshot, run: Run, carried: Partial) -> Partial:
    """For the jobs and GPUs that `carried` has. It lacks rows, so only the windows at its ends are true."""
    if (lookback := store.lookback) is None or carried["pieces"].is_empty():
        return empty_partial(run.plan)
    ((_, pieces),) = run.pieces_in([lookback])
    pieces = pieces.join(carried["pieces"], on=["job", "series"], how="semi", maintain_order="left")
    reduced = run.held(lookback, Margins(store.samples.slices).of(lookback), pieces).reduce(run.plan)
    return {name: table.clear() if name.startswith("windows") else table for name, table in reduced.items()}


def _names(jobs: pl.DataFrame, run: Run) -> partials.Names:
    return partials.Names.of(jobs.with_columns(run=RUN), run.gpus)
