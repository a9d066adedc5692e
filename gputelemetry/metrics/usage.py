"""Whether each of a job's GPUs was used at all."""

import polars as pl

from gputelemetry.metrics.activity import direct_activity, observed_us, sample_activity
from gputelemetry.metrics.definitions import Scope, metric, per_gpu, per_job
from gputelemetry.metrics.power import believed_power_w

# An idle GPU whose counters are polled ten times a second shows a fifth of this.
_COPYING_ABOVE_BYTES_S = 0.25e9


@per_gpu
def is_used(m: Scope) -> pl.Expr:
    """For each GPU. Like `is_unused` and `is_doubtful`, it is null without activity readings."""
    return m.mean(sample_activity) > m.settings.used_above


@per_gpu
def idle_below_w(m: Scope) -> pl.Expr:
    """Half of what the card can draw. One that is capped below that is not idle at its cap."""
    limit, fallback = m.max("power_limit_w"), m.settings.idle_power_below_w
    half = pl.coalesce(pl.col("model_power_limit_w") / 2, pl.max_horizontal(limit / 2, fallback))
    return pl.min_horizontal(half, pl.when(limit > 0).then(0.8 * limit))


def link_bytes_s(m: Scope, link: str) -> pl.Expr:
    """Each GPU's mean traffic over "pcie" or "nvlink", in the busier direction."""
    return pl.max_horizontal(m.mean(f"{link}_tx_bytes_s"), m.mean(f"{link}_rx_bytes_s"))


@per_gpu
def is_only_copying(m: Scope) -> pl.Expr:
    """The copy engines work without a kernel, so activity does not show them."""
    return ~is_used(m) & (link_bytes_s(m, "pcie") > _COPYING_ABOVE_BYTES_S).fill_null(False)


def video_activity(m: Scope) -> pl.Expr:
    """Each GPU's mean, in the busier of its encoder and decoder. Activity does not show these either."""
    return pl.max_horizontal(m.mean("encoder_util"), m.mean("decoder_util"))


@per_gpu
def _codes_video(m: Scope) -> pl.Expr:
    return (video_activity(m) > m.settings.used_above).fill_null(False)


def _shows_nothing(m: Scope) -> pl.Expr:
    return ~is_used(m) & ~is_only_copying(m) & ~_codes_video(m)


@per_gpu
def is_unused(m: Scope) -> pl.Expr:
    """A GPU that seems to do nothing is only called unused on direct evidence, and at the power of an idle one."""
    is_believable = (m.count(direct_activity) > 0) & (m.mean(believed_power_w) < idle_below_w(m)).fill_null(True)
    return pl.when(is_used(m).is_not_null()).then(_shows_nothing(m) & is_believable)


@per_gpu
def is_doubtful(m: Scope) -> pl.Expr:
    return _shows_nothing(m) & ~is_unused(m)


@per_job
def used_gpus(m: Scope) -> pl.Expr:
    return m.over_gpus(is_used(m).sum())


@per_job
def copying_gpus(m: Scope) -> pl.Expr:
    return m.over_gpus(is_only_copying(m).sum())


@per_job
def video_gpus(m: Scope) -> pl.Expr:
    return m.over_gpus(_codes_video(m).sum())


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
    return pl.when(m[observed_us] > 0).then(m.over_gpus(is_unused(m).sum()))
