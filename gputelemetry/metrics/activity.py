"""How busy each GPU was, and whether it was used at all."""

import polars as pl

from gputelemetry.core.schema import DIRECT_ACTIVITY, PIPES
from gputelemetry.metrics.definitions import Scope, largest, metric, per_job, per_sample


@per_sample
def direct_activity(m: Scope) -> pl.Expr:
    return pl.coalesce(m[name] for name in DIRECT_ACTIVITY)


@per_sample
def busiest_of_all_pipes(m: Scope) -> pl.Expr:
    return largest(*(m[name] for name in PIPES))


@per_sample
def sample_activity(m: Scope) -> pl.Expr:
    """How busy a GPU is in each sample, from 0 to 1.

    The first of `gpu_util`, `gr_active` and `sm_active` that is known. Without one, the largest of the pipes and
    `dram_active`, which is only a lower bound. Null without any of them.

    >>> samples = pl.DataFrame({"gpu_util": [0.9, None, None], "dram_active": [0.2, 0.2, None]})
    >>> samples.select(gt.metrics.sample_activity()).to_series().to_list()
    [0.9, 0.2, None]
    """
    return pl.coalesce(m[direct_activity], largest(m[busiest_of_all_pipes], m["dram_active"]))


@metric()
def activity_mean(m: Scope) -> pl.Expr:
    """The mean over GPUs of each GPU's mean activity, from 0 to 1.

    A GPU without activity readings is left out, since silence is not idleness. Null if all are.

    >>> samples = pl.DataFrame({"gpu": [0, 0, 1, 2], "gpu_util": [1.0, 0.5, 0.25, None]})
    >>> samples.select(gt.metrics.activity_mean()).item()
    0.5
    """
    return m.mean_over_gpus(sample_activity)


def is_used(m: Scope) -> pl.Expr:
    """For each GPU. Like `is_unused` and `is_doubtful`, it is null without activity readings."""
    return m.mean(sample_activity) > m.settings.used_above


def idle_below_w(m: Scope) -> pl.Expr:
    return (pl.col("model_power_limit_w") / 2).fill_null(m.settings.idle_power_below_w)


def is_unused(m: Scope) -> pl.Expr:
    """A GPU that seems to do nothing is only called unused on direct evidence, and at the power of an idle one."""
    is_believable = (m.count(direct_activity) > 0) & (m.mean("power_w") < idle_below_w(m)).fill_null(True)
    return pl.when(is_used(m).is_not_null()).then(~is_used(m) & is_believable)


def is_doubtful(m: Scope) -> pl.Expr:
    return ~is_used(m) & ~is_unused(m)


@per_job
def activity_readings(m: Scope) -> pl.Expr:
    return m.over_gpus(m.count(sample_activity).sum())


@per_job
def used_gpus(m: Scope) -> pl.Expr:
    return m.over_gpus(is_used(m).sum())


@per_job
def doubtful_gpus(m: Scope) -> pl.Expr:
    return m.over_gpus(is_doubtful(m).sum())


@metric(pl.Int32)
def unused_gpus(m: Scope) -> pl.Expr:
    """How many GPUs are shown to have done nothing. Null without activity readings.

    >>> samples = pl.DataFrame({"gpu": [0, 1, 2], "gpu_util": [0.9, 0.0, 0.0], "power_w": [300, 50, 300]})
    >>> gt.metrics.summarize(gt.read(samples))["unused_gpus"].item()
    1
    """
    return pl.when(m[activity_readings] > 0).then(m.over_gpus(is_unused(m).sum()))
