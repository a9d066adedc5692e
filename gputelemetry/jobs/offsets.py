"""By how much job records are too late, as they are when they were read in the wrong zone."""

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Ints
from gputelemetry.core.schema import HOUR, SECOND
from gputelemetry.samples.census import WORK_STEP

_QUARTER_HOUR = HOUR // 4  # every time zone's offset is a multiple of it
_FURTHEST = 16 * HOUR
_LEAST_STEPS_OUTSIDE = 6
_MOST_STEPS = 20_000
_SECONDS_PER_NODE = 2**34  # more than there are until 2100, so that one number sorts by node and time


def offset_from_labels(jobs: pl.DataFrame, labels: pl.DataFrame, first_sample: int) -> int:
    """The shift, in quarter hours, that most labelled jobs agree on."""
    starts = jobs.group_by(job_id=pl.coalesce("job_id_raw", "job_id")).agg(pl.min("start"), pl.max("end"))
    # A job that was running when the samples begin shows no start.
    pairs = labels.filter(pl.col("first") > first_sample + 60 * SECOND).join(starts, on="job_id")
    shifts = ((pairs["start"] - pairs["first"]) / _QUARTER_HOUR).round().cast(pl.Int64)
    # One that began while its sampler was down shows a late start, but the right end.
    shifts = shifts.set(((pairs["end"] - pairs["last"]).abs() < _QUARTER_HOUR / 2).fill_null(False), 0)
    if shifts.is_empty():
        return 0
    shift, votes = shifts.value_counts(sort=True).row(0)
    return int(shift * _QUARTER_HOUR) if votes > len(shifts) / 2 else 0


def offset_from_work(jobs: pl.DataFrame, work: pl.DataFrame) -> int:
    """GPUs work only during jobs. The shift that puts nine tenths of the work outside any job inside one; else 0."""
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
    steps = (
        work.gather_every(work.height // _MOST_STEPS + 1)
        .join(nodes, on="node", maintain_order="left")
        .select("base", time=pl.int_ranges("first", pl.col("last") + 1, WORK_STEP))
        .explode("time")
    )
    # The samples may well go on before or after the export, and then only its middle can be judged.
    first, last = job_nodes.select(start.min(), last=start.max()).row(0)
    middle = steps.filter(pl.col("time").is_between(first + _FURTHEST, last - _FURTHEST))
    for judged in (steps, middle):
        keys = judged.gather_every(judged.height // _MOST_STEPS + 1).select(base + pl.col("time") // SECOND)
        if offset := _best_shift(held["start"].to_numpy(), held["end"].to_numpy(), keys.to_series().to_numpy()):
            return offset
    return 0


def _best_shift(starts: Ints, ends: Ints, steps: Ints) -> int:
    def steps_outside_jobs(shift: int) -> int:
        moved = steps + shift // SECOND
        last_begun = np.searchsorted(starts, moved + WORK_STEP // SECOND) - 1
        return int(((last_begun < 0) | (ends[last_begun] <= moved)).sum())

    if (unshifted := steps_outside_jobs(0)) < _LEAST_STEPS_OUTSIDE:
        return 0
    shifts = np.arange(-_FURTHEST, _FURTHEST + 1, _QUARTER_HOUR)
    outside = np.array([steps_outside_jobs(shift) for shift in shifts.tolist()])
    if outside.min() > unshifted / 10:
        return 0
    best = shifts[outside == outside.min()]
    return int(min(best, key=lambda shift: (shift % HOUR != 0, abs(shift - np.median(best)))))
