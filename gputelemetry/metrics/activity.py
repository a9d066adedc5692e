"""Measure how busy each GPU was."""

import polars as pl

from gputelemetry.core.schema import ANY_PIPES
from gputelemetry.metrics.definitions import Scope, Value, metric, per_activity, per_job, per_sample, ratio

LOADED_ABOVE = 0.5  # activity: a sample that is busy for most of its span shows real work, not a blip


@per_sample
def believed_gr_active(m: Scope) -> pl.Expr:
    """Give `gr_active`, unless it is 0 while multiprocessors work. That cannot be, but is what it reads under MIG."""
    return pl.when((m["gr_active"] > 0) | ~(m["sm_active"] > 0).fill_null(False)).then(m["gr_active"])


_DIRECT: tuple[Value, ...] = ("gpu_util", believed_gr_active, "sm_active")


@per_activity
def direct_activity(m: Scope) -> pl.Expr:
    return pl.when(m[has_activity]).then(m.first_known(*_DIRECT))


@per_sample
def has_activity(m: Scope) -> pl.Expr:
    return m["activity_span_s"] > 0


@per_sample
def busiest_of_all_pipes(m: Scope) -> pl.Expr:
    return m.largest(*ANY_PIPES)


@per_sample
def indirect_activity(m: Scope) -> pl.Expr:
    return m.largest(busiest_of_all_pipes, "dram_active")


@per_activity
def sample_activity(m: Scope) -> pl.Expr:
    """Give a GPU's activity in each sample, from 0 to 1, or null.

    The activity is the first of `gpu_util`, `gr_active` and `sm_active` that is known. On a GPU that has none of them,
    it is the largest of the pipes and `dram_active`, which is only a lower bound.
    """
    return pl.when(m[has_activity]).then(m.first_known(*_DIRECT, indirect_activity))


@per_activity
def is_loaded(m: Scope) -> pl.Expr:
    return m[sample_activity] > LOADED_ABOVE


@metric()
def activity_mean(m: Scope) -> pl.Expr:
    """The mean over GPUs of each GPU's mean activity over time, from 0 to 1.

    The activity is the first known of `gpu_util`, `gr_active` and `sm_active`; on a GPU without any of them, it is the
    largest of the pipes and DRAM. A GPU without activity readings is left out, since silence is not idleness. The
    result is null if all GPUs are left out.

    >>> samples = pl.DataFrame({"gpu": [0, 0, 1, 2], "gpu_util": [1.0, 0.5, 0.25, None]})
    >>> samples.select(gt.metrics.activity_mean()).item()
    0.5
    """
    return m.mean_over_gpus(sample_activity)


@per_job
def observed_us(m: Scope) -> pl.Expr:
    """Give the GPU time that has an activity reading."""
    return m.overall("count", sample_activity)


@per_job
def interval(m: Scope) -> pl.Expr:
    """Give the mean span of the samples that have an activity, in microseconds; null if there are none."""
    return ratio(m[observed_us], m.overall("add", has_activity)).round().cast(pl.Int64)
