"""Find by how much job records are too late or too early, as they are when they were read in the wrong zone."""

from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Bools, Ints
from gputelemetry.core.schema import FOREVER, HOUR, SECOND
from gputelemetry.files.period import Period
from gputelemetry.files.times import FURTHEST_ZONE, QUARTER_HOUR
from gputelemetry.samples.census import WORK_WINDOW

_LEAST_WINDOWS_OUTSIDE = 6  # half an hour of work; less is no evidence of a shift
# Among many jobs a shift shows in several places, whereas some shift covers any one or two stray processes.
_JOBS_PER_PLACE, _ENOUGH_PLACES = 8, 4
_MOST_WINDOWS = 20_000  # more are thinned out, since each shift looks at all of them
_SECONDS_PER_NODE = 2**34  # more than there are until 2100, so that one number sorts by node and time
_FIRST_SWEEP = 60 * SECOND  # a label that is seen this soon was there before the samples began
_MOST_LEFT_OUTSIDE = 0.1  # of the work outside jobs; the right shift leaves only stray processes there


def offset_from_labels(jobs: pl.DataFrame, labels: pl.DataFrame, first_sample: int) -> int:
    """Find the shift, a whole number of quarter hours in microseconds, that most labelled jobs agree on; or give 0."""
    starts = jobs.group_by(job_id=pl.coalesce("job_id_raw", "job_id")).agg(pl.min("start"), pl.max("end"))
    # A job that was running when the samples begin shows no start.
    pairs = labels.filter(pl.col("first") > first_sample + _FIRST_SWEEP).join(starts, on="job_id")
    shifts = ((pairs["start"] - pairs["first"]) / QUARTER_HOUR).round().cast(pl.Int64)
    # One that began while its sampler was down shows a late start, but the right end.
    shifts = shifts.set(((pairs["end"] - pairs["last"]).abs() < QUARTER_HOUR / 2).fill_null(False), 0)
    if shifts.is_empty():
        return 0
    shift, votes = shifts.value_counts(sort=True).row(0)
    return int(shift * QUARTER_HOUR) if votes > len(shifts) / 2 else 0


def offset_from_work(jobs: pl.DataFrame, work: pl.DataFrame, sampled: Period) -> int:
    """Find the shift that puts nine tenths of the work outside any job inside one; or else give 0.

    A stray process just before a job would pass for that, so the shift must also take idle time out of the jobs.
    """
    if work.is_empty():
        return 0
    nodes = work.select(pl.col("node").unique().sort()).with_columns(base=pl.int_range(pl.len()) * _SECONDS_PER_NODE)
    job_nodes = jobs.select("start", "end", node="hosts").explode("node").join(nodes, on="node")
    if job_nodes.is_empty():
        return 0
    base, start, end = pl.col("base"), pl.col("start"), pl.col("end")
    held = job_nodes.sort("base", "start").select(
        start=base + start // SECOND, end=(base + (end // SECOND).fill_null(_SECONDS_PER_NODE - 1)).cum_max()
    )

    def held_time(shift: int) -> float:
        since, until = (
            edge.clip(sampled.since, sampled.until) for edge in (start - shift, (end - shift).fill_null(FOREVER))
        )
        return float(job_nodes.select((until - since).cast(pl.Float64).sum()).item())

    every = work.height // _MOST_WINDOWS + 1
    windows = work.gather_every(every).join(nodes, on="node", maintain_order="left")
    windows = windows.select("base", time=pl.int_ranges("first", pl.col("last") + 1, WORK_WINDOW)).explode("time")
    least_places = min(1 + job_nodes.height // _JOBS_PER_PLACE, _ENOUGH_PLACES)
    # The samples may well go on before or after the export, and then only its middle can be judged.
    first, last = job_nodes.select(start.min(), last=start.max()).row(0)
    for judged in (windows, windows.filter(pl.col("time").is_between(first + FURTHEST_ZONE, last - FURTHEST_ZONE))):
        thinning = judged.height // _MOST_WINDOWS + 1
        keys = judged.gather_every(thinning).select(base + pl.col("time") // SECOND).to_series().to_numpy()
        is_outside = partial(_is_outside_jobs, held["start"].to_numpy(), held["end"].to_numpy(), keys)
        if np.count_nonzero(np.diff(is_outside(0).astype(int), prepend=0) > 0) < least_places:
            continue
        outside_us = every * thinning * int(is_outside(0).sum()) * WORK_WINDOW
        if (shift := _best_shift(is_outside)) and held_time(shift) - held_time(0) <= outside_us / 2:
            return shift
    return 0


def _is_outside_jobs(starts: Ints, ends: Ints, windows: Ints, shift: int) -> Bools:
    moved = windows + shift // SECOND
    last_begun = np.searchsorted(starts, moved + WORK_WINDOW // SECOND) - 1
    is_outside: Bools = (last_begun < 0) | (ends[last_begun] <= moved)
    return is_outside


def _best_shift(is_outside_jobs: Callable[[int], Bools]) -> int:
    if (unshifted := is_outside_jobs(0).sum()) < _LEAST_WINDOWS_OUTSIDE:
        return 0
    shifts = np.arange(-FURTHEST_ZONE, FURTHEST_ZONE + 1, QUARTER_HOUR)
    outside = np.array([is_outside_jobs(shift).sum() for shift in shifts.tolist()])
    if outside.min() > _MOST_LEFT_OUTSIDE * unshifted:
        return 0
    best = shifts[outside == outside.min()]
    return int(min(best, key=lambda shift: (shift % HOUR != 0, abs(shift - np.median(best)))))
