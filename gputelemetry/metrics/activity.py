"""How busy each GPU was."""

import polars as pl

from gputelemetry.core.schema import ANY_PIPES, DIRECT_ACTIVITY
from gputelemetry.metrics.definitions import Scope, metric, per_job, per_sample


@per_sample
def direct_activity(m: Scope) -> pl.Expr:
    return pl.coalesce(pl.when(m["direct_counters"] > at).then(m[name]) for at, name in enumerate(DIRECT_ACTIVITY))


@per_sample
def busiest_of_all_pipes(m: Scope) -> pl.Expr:
    return m.largest(*ANY_PIPES)


@per_sample
def sample_activity(m: Scope) -> pl.Expr:
    """How busy a GPU is in each sample, from 0 to 1.

    The first of `gpu_util`, `gr_active` and `sm_active` that is known. On a GPU that has none of them, it is the
    largest of the pipes and `dram_active`, which is only a lower bound. Otherwise null.
    """
    indirect = pl.max_horizontal(m[busiest_of_all_pipes], m["dram_active"])
    return pl.when(m["direct_counters"] > 0).then(m[direct_activity]).otherwise(indirect)


@metric()
def activity_mean(m: Scope) -> pl.Expr:
    """The mean over GPUs of each GPU's mean activity over time, from 0 to 1.

    The activity is the first known of `gpu_util`, `gr_active` and `sm_active`; on a GPU without any, of pipes and DRAM.
    A GPU without activity readings is left out, since silence is not idleness. Null if all are.

    >>> samples = pl.DataFrame({"gpu": [0, 0, 1, 2], "gpu_util": [1.0, 0.5, 0.25, None]})
    >>> samples.select(gt.metrics.activity_mean()).item()
    0.5
    """
    return m.mean_over_gpus(sample_activity)


@per_job
def observed_us(m: Scope) -> pl.Expr:
    """The GPU time that has an activity reading."""
    return m.over_gpus(m.count(sample_activity).sum())
