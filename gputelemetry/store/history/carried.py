"""What pruned time said of the jobs that cross the line.

The spans and steps of their last pruned samples can still change, when the next ones arrive. So those samples' sums
are taken out of the carried partial, and the lookback, which has the samples, is reduced anew each time.
"""

from collections.abc import Sequence

import polars as pl

from gputelemetry.allocation.holdings import each_gpu
from gputelemetry.core.settings import measuring_method
from gputelemetry.engine.job_pass import JobPass
from gputelemetry.engine.margins import Margins
from gputelemetry.metrics.folding.partials import Partial, empty_partial, merge, negated
from gputelemetry.records.gpu_log import by_label_id
from gputelemetry.samples.timeline import FURTHEST
from gputelemetry.store.history.footprints import harmless
from gputelemetry.store.state import partials
from gputelemetry.store.state.days import START
from gputelemetry.store.state.job_rows import JOB_ID_OF_RUN, RUN
from gputelemetry.store.state.manifest import SliceEntry
from gputelemetry.store.state.snapshot import Snapshot

_PARTIALS_PER_MERGE = 24


def carried_of(store: Snapshot, job_pass: JobPass) -> Partial:
    """Give the sums of pruned time for a run's jobs, if they were measured by its method.

    Sums cannot be split, so a job gets none if its record no longer covers the GPUs and the time that they are of.
    """
    history, like = store.history, empty_partial(job_pass.plan)
    if history.carried is None or history.carried_method != measuring_method(job_pass.plan.settings):
        return like
    stored = partials.read(store.root / history.carried)
    stored["job names"] = _heirs(stored, job_pass)
    carried = partials.renumbered(stored, _names(job_pass.jobs, job_pass), like)
    return merge([carried, _of_lookback(store, job_pass, carried)], job_pass.plan)


def _heirs(stored: Partial, job_pass: JobPass) -> pl.DataFrame:
    """Find the `run` that each stored `job` is now. Its start or attempt may have changed, or it had only a label."""
    ids = by_label_id(job_pass.jobs.select("job_id", "job_id_raw", heir="job", run=RUN))
    pairs = stored["job names"].select("job", job_id=JOB_ID_OF_RUN).join(ids, on="job_id")
    pieces = stored["pieces"].drop_nulls("first_sample").join(stored["series names"], on="series").join(pairs, on="job")
    held = each_gpu(job_pass.allocation.only(pl.col("job").is_in(pairs["heir"].implode())).holdings)
    held = held.join(job_pass.gpus, on="series").select("gpu_name", "from", "to", heir="job")
    first, last, since, until = map(pl.col, ("first_sample", "last_sample", "from", "to"))
    sampled = pl.col("span_s_count") - (pl.col("sampled_until") - last)
    covered = (until.clip(first, last) - since.clip(first, last)).sum()
    excess = pl.max_horizontal(since.min() - first.first(), last.first() - until.max(), sampled.first() - covered)
    allowed = harmless(last - first, pl.col("sampled_until") - last).first()
    fits = (
        pieces.join(held, on=["heir", "gpu_name"], how="left")
        .group_by("job", "run", "gpu_name")
        .agg(fits=(excess <= allowed) & (since.count() > 0))
    )
    return (
        fits.filter(pl.col("fits").all().over("job", "run"))
        .select("job", "run")
        .sort("run")
        .unique("job", keep="first")
    )


def save_carried(before: Snapshot, old: Sequence[SliceEntry], after: Snapshot, job_pass: JobPass) -> str | None:
    """Merge what was carried so far with the `old` slices' partials. `after` is without those, and has its lookback."""
    if job_pass.jobs.is_empty():
        return None
    plan, names, since = job_pass.plan, _names(job_pass.jobs, job_pass), job_pass.jobs.select(START.min()).item()
    merged, like = [carried_of(before, job_pass)], empty_partial(job_pass.plan)
    for entry in (entry for entry in old if entry.end > since):
        stored = partials.read(before.root / before.history.partials[entry.file])
        merged.append(partials.renumbered(stored, names, like))
        if len(merged) > _PARTIALS_PER_MERGE:
            merged = [merge(merged, plan, is_whole=pl.col("window_end") <= entry.end - FURTHEST)]
    whole = merge(merged, plan, is_whole=pl.col("window_end") <= old[-1].end - FURTHEST)
    rest = merge([whole, negated(_of_lookback(after, job_pass, whole), plan)], plan)
    return partials.save(before.root, "carried", rest, names)


def _of_lookback(store: Snapshot, job_pass: JobPass, carried: Partial) -> Partial:
    """Reduce the lookback for the jobs and GPUs that `carried` has, and for the windows that are still open there."""
    if (lookback := store.lookback) is None or carried["pieces"].is_empty():
        return empty_partial(job_pass.plan)
    ((_, pieces),) = job_pass.pieces_in([lookback])
    pieces = pieces.join(carried["pieces"], on=["job", "series"], how="semi", maintain_order="left")
    reduced = job_pass.held(lookback, Margins(store.samples.slices).of(lookback), pieces).reduce(job_pass.plan)
    for term in job_pass.plan.window_aggregates:
        cells = reduced[f"cells {term}"].with_row_index()
        # A job's windows move with its start, as when its record follows its label.
        near = cells.join(carried[f"cells {term}"], on=["job", "series"]).join(job_pass.timing, on="job")
        near = near.filter((pl.col("window_end") - pl.col("window_end_right")).abs() < pl.col("window_us"))
        reduced[f"cells {term}"] = cells.join(near, on="index", how="semi").drop("index")
        reduced[f"windows {term}"] = reduced[f"windows {term}"].clear()
    return reduced


def _names(jobs: pl.DataFrame, job_pass: JobPass) -> partials.Names:
    return partials.Names.of(jobs.with_columns(run=RUN), job_pass.gpus)
