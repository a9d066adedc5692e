"""Keep what was measured of a job in pruned time for as long as its record means the same GPUs and the same time.

Such a row cannot be made again. When no record fits it any more, it is *displaced*: it leaves the job table, but is
kept, and comes back if the record is put right.
"""

from dataclasses import replace

import polars as pl

from gputelemetry.allocation.holdings import JOBS, Allocation
from gputelemetry.core.schema import FOREVER, HOURS, conform
from gputelemetry.files.period import Period
from gputelemetry.metrics.busy_hours import BUSY_HOURS
from gputelemetry.records.gpu_log import by_label_id
from gputelemetry.store.history import footprints
from gputelemetry.store.state import job_rows
from gputelemetry.store.state.days import END, START, days_in, days_of
from gputelemetry.store.state.job_rows import FOOTPRINT
from gputelemetry.store.state.manifest import History
from gputelemetry.store.state.snapshot import Snapshot
from gputelemetry.store.state.stretches import FROM_START_TO_END, hull, joined_up, touches

_TOO_LATE = "Its record came, or changed, after the samples of its time had been pruned."
_SAMPLED = pl.col("sampled_gpu_us").fill_null(0)
# Whether an old row has more of its job's samples than the new one, which has `now`, by more than a harmless amount.
_HAS_MORE = (pl.col("now").fill_null(0) == 0) | (
    (_SAMPLED - pl.col("now")) / pl.col("gpus") > footprints.harmless(_SAMPLED / pl.col("gpus"), pl.col("interval"))
)
_OBSERVED_HOURS = [name for name in HOURS if name != "hours_unobserved"]


def with_reasons(allocation: Allocation, store: Snapshot) -> Allocation:
    """Say of the jobs whose samples were all pruned why they have no metrics, in case that no sums fit them."""
    over = allocation.only((END <= (store.pruned_before or -FOREVER)) & ~pl.col("is_open"))
    if over.jobs.is_empty():
        return allocation
    presence = store.census(labels=False).presence.select("node", pl.col("first").alias("from"), to="last")
    presence = joined_up(presence, by=("node",)).select("node", first="from", last="to")
    held = over.with_node_names(over.holdings).sort("to")
    held = held.join_asof(
        presence.sort("first"),
        left_on="to",
        right_on="first",
        by="node",
        allow_exact_matches=False,
        check_sortedness=False,
    )
    is_pruned = pl.col("job").is_in(held.filter(pl.col("last") >= pl.col("from"))["job"].implode())
    obstacle = pl.coalesce("obstacle", pl.when(is_pruned).then(pl.lit(_TOO_LATE)))
    return replace(allocation, jobs=allocation.jobs.with_columns(obstacle=obstacle))


def with_pruned_rows(
    store: Snapshot, history: History, gone: pl.DataFrame, new: pl.DataFrame, resampled: pl.DataFrame
) -> tuple[History, pl.DataFrame]:
    """Give the `new` rows what the `gone` or the displaced ones have of pruned time, and displace the other gone ones.

    `store` is as it was, and `history` has `gpu_hours` as they are now. In the `resampled` stretches, old rows are of
    no use. Returns the history with its displaced rows, and the new rows.
    """
    root, line = store.root, store.pruned_before or 0
    takers = new.filter(START < line)
    lost = _irreplaceable(store, gone, takers)
    if takers.is_empty() and lost.is_empty():
        return history, new
    prints = footprints.of_runs(root, store.history.gpu_hours, lost)
    lost = lost.drop("footprint").join(
        prints.group_by("run").agg(footprint=pl.struct(FOOTPRINT.names())), on="run", how="left"
    )
    # Several versions of one run can be displaced.
    lost = lost.with_columns(run=pl.format("{}\t{}", "run", "digest")).select(new.columns)
    period = hull(takers.select(FROM_START_TO_END)) if takers.height else Period(0, 0)
    displaced = job_rows.read_days(root, days_in(history.displaced_jobs, period)).join(lost, on="run", how="anti")
    old = pl.concat([lost, displaced])

    takers = takers.filter((END <= line) | ~touches(takers.select(FROM_START_TO_END), resampled))
    pairs = _of_one_job(old, takers)
    now = footprints.of_runs(root, history.gpu_hours, takers.join(pairs, on="run", how="semi"))
    pairs = footprints.alike(pairs, footprints.of_displaced(old), now)
    pairs = pairs.unique("run", keep="first", maintain_order=True).unique("old_run", keep="first")

    is_taken = pl.col("run").is_in(pairs["old_run"].implode())
    unwanted = pl.concat([displaced.filter(is_taken), lost.filter(~is_taken)])
    days = job_rows.replaced(root, "displaced_jobs", history.displaced_jobs, unwanted, lost.filter(~is_taken))
    kept = _under_new_records(old, pairs, takers)
    return replace(history, displaced_jobs=days), pl.concat([new.join(kept, on="run", how="anti"), kept])


def _irreplaceable(store: Snapshot, gone: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """Read those of the gone rows that have more of pruned time than their new ones do."""
    line = store.pruned_before or 0
    gone = gone.filter(START < line, _SAMPLED > 0).join(new.select("run", now=_SAMPLED), on="run", how="left")
    gone = gone.filter((END <= line) | _HAS_MORE)
    return job_rows.read_days(store.root, days_of(store.history.jobs, gone)).join(gone, on="run", how="semi")


def _of_one_job(old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """Pair each `old_run` with the runs of its id and time that have less of the samples than it has."""
    ids = by_label_id(new.select("run", "job_id", "job_id_raw", since=START, until=END, now=_SAMPLED))
    pairs = old.rename({"run": "old_run"}).join(ids, on="job_id", maintain_order="left")
    return (
        pairs.filter(START < pl.col("until"), END > pl.col("since"), _HAS_MORE)
        .select("old_run", "run", "interval")
        .unique(maintain_order=True)
    )


def _under_new_records(old: pl.DataFrame, pairs: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """Give old rows the facts of their new records. Any time that a job has gained is unobserved."""
    facts = [name for name in (*JOBS, "duration_s", "gpu_hours", "digest", "held") if name in new.columns]
    facts = [name for name in facts if name not in ("gpu_model", "obstacle")]
    measured = old.rename({"run": "old_run"}).drop(facts).join(pairs.select("old_run", "run"), on="old_run")
    gpu_hours, observed = pl.col("gpu_hours"), pl.sum_horizontal(_OBSERVED_HOURS)
    rest = gpu_hours - observed
    kept = (
        measured.join(new.select("run", *facts), on="run")
        .with_columns(pl.col(*_OBSERVED_HOURS, *BUSY_HOURS) * (gpu_hours / observed).fill_nan(1).clip(None, 1))
        .with_columns(
            hours_unobserved=pl.when(rest > 1e-12 * gpu_hours).then(rest).when(gpu_hours.is_not_null()).then(0.0),
            coverage=(pl.col("observed_us") / pl.col("gpu_time")).fill_nan(0).clip(None, 1).fill_null(0),
        )
    )
    return conform(kept.drop("footprint"), new.schema)
