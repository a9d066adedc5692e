"""How unevenly a job loaded its GPUs: one against another, and over time."""

import polars as pl

from gputelemetry.metrics.activity import sample_activity
from gputelemetry.metrics.coverage import sampled_gpu_us
from gputelemetry.metrics.definitions import Scope, metric
from gputelemetry.metrics.energy import frozen_us
from gputelemetry.metrics.usage import is_used, used_gpus


def is_active_window(m: Scope) -> pl.Expr:
    return pl.col("peak") > m.settings.window_active_above


@metric()
def spatial_imbalance(m: Scope) -> pl.Expr:
    """1 − mean / max of the GPUs' mean activities in each window, averaged over the windows in which any GPU works.

    0 is even. Null if no GPU was used.

    >>> one_of_four = pl.DataFrame({"gpu": [0, 1, 2, 3], "gpu_util": [0.8, 0.0, 0.0, 0.0]})
    >>> gt.metrics.summarize(gt.read(one_of_four))["spatial_imbalance"].item()
    0.75
    """
    imbalance = pl.when(is_active_window(m)).then(1 - pl.col("sum") / pl.col("gpus") / pl.col("peak"))
    return pl.when(m[used_gpus] > 0).then(m.over_windows(sample_activity, imbalance.mean()).clip(0, 1))


@metric()
def temporal_imbalance(m: Scope) -> pl.Expr:
    """1 − mean / max of a used GPU's activity, on the GPU where that is largest.

    0 is constant. Null if no GPU was used, or if the counters were frozen for over half of the time: a frozen sampler
    would pass for perfectly steady work.

    >>> samples = pl.DataFrame({"gpu_util": [1.0, 0.5, 0.0, 0.5]})
    >>> samples.select(gt.metrics.temporal_imbalance()).item()
    0.5
    """
    imbalance = pl.when(is_used(m)).then(1 - m.mean(sample_activity) / m.max(sample_activity))
    is_mostly_frozen = (m[frozen_us] > m[sampled_gpu_us] / 2).fill_null(False)
    return pl.when(~is_mostly_frozen).then(m.over_gpus(imbalance.max()).clip(0, 1))


@metric()
def steadiness(m: Scope) -> pl.Expr:
    """1 − `temporal_imbalance`: mean / max of the activity on the least steady GPU. Null where that is.

    >>> samples = pl.DataFrame({"gpu": [0, 0, 1, 1], "gpu_util": [1.0, 0.5, 0.5, 0.5]})
    >>> samples.select(gt.metrics.steadiness()).item()
    0.75
    """
    return 1 - m[temporal_imbalance]
