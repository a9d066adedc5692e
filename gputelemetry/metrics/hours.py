"""Where a job's GPU-hours went: seven parts that add up to its allocation.

A window keeps only the sum, count and peak of its GPUs' activities, because which GPUs count as used is not known
until the job ends. Each window's time is therefore shared out in proportion to the job's observed time on used,
unused and doubtful GPUs. That is exact unless the job has both gaps and GPUs that it did not use.
"""

from functools import partial

import polars as pl

from gputelemetry.core.schema import HOUR
from gputelemetry.metrics.activity import sample_activity
from gputelemetry.metrics.coverage import gpu_hours
from gputelemetry.metrics.definitions import Scope, ratio
from gputelemetry.metrics.imbalance import is_active_window
from gputelemetry.metrics.usage import is_unused, is_used


def hours(m: Scope) -> dict[str, pl.Expr]:
    """The `hours_*` columns, and the span from the first to the last window in which a GPU works."""
    over_windows, gpus = partial(m.over_windows, sample_activity), pl.col("gpus")
    start, end = pl.col("window_start"), pl.col("window_end")
    work_from, work_until = (
        pl.when(is_active_window(m)).then(start).min(),
        pl.when(is_active_window(m)).then(end).max(),
    )
    is_before, is_after = (start < work_from).fill_null(True), (start >= work_until).fill_null(False)
    length = (end - start).cast(pl.Float64)
    working_length = length * (~is_before & ~is_after)
    before, after = (over_windows((length * gpus * part).sum()) for part in (is_before, is_after))
    working = over_windows((working_length * gpus).sum())

    seen = m.count(sample_activity)
    used, unused, stray_activity = (
        m.over_gpus(ratio((seen * weight).sum(), seen.sum()))
        for weight in (is_used(m), is_unused(m), ~is_used(m) * m.mean(sample_activity))
    )
    peak = used * over_windows((working_length * gpus * pl.col("peak")).sum())
    busy = pl.min_horizontal(
        over_windows((working_length * pl.col("sum")).sum()) - stray_activity * working, peak
    ).clip(0)
    observed = before + working + after
    times = {
        "hours_busy": busy,
        "hours_imbalance": peak - busy,
        "hours_stalled": used * working - peak,
        "hours_startup": used * before,
        "hours_tail": used * after,
        "hours_unused": unused * observed,
    }
    # A window that a suspension cuts is counted whole, which can add up to more than the job held.
    scale = ratio(pl.col("gpu_time"), observed).clip(upper_bound=1) / HOUR
    is_known, rest = m[gpu_hours].is_not_null(), m[gpu_hours] - pl.sum_horizontal(list(times))
    return {
        **{name: pl.when(is_known).then((time * scale).fill_null(0).clip(0)) for name, time in times.items()},
        "hours_unobserved": pl.when(rest > 1e-12 * m[gpu_hours]).then(rest).when(is_known).then(0.0),
        "work_from": over_windows(work_from),
        "work_until": over_windows(work_until),
    }
