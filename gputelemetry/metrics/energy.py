"""Energy, step by step: from the counter where it can be believed, and otherwise from power."""

import polars as pl

from gputelemetry.core.schema import SECOND
from gputelemetry.metrics.definitions import Scope, metric, per_job, per_step, ratio


@per_step
def step_us(m: Scope) -> pl.Expr:
    start, end = m.step("time")
    return (end - start).cast(pl.Float64)


@per_step
def counter_rise_j(m: Scope) -> pl.Expr:
    before, after = m.step("energy_j")
    return after.cast(pl.Float64) - before


@per_step
def trapezoid_j(m: Scope) -> pl.Expr:
    before, after = m.step("power_w")
    return (before.cast(pl.Float64) + after) * m[step_us] * (0.5 / SECOND)


@per_step
def step_j(m: Scope) -> pl.Expr:
    """Null if the step is unmeasured. The bounds on the rise reject resets and jumps."""
    # The extra second allows for the uneven steps of a counter that is read at 10 Hz.
    most_j = (m[step_us] + SECOND) * (m.settings.max_power_w / SECOND)
    rise, is_short = m[counter_rise_j], m[step_us] <= m["window_us"]
    return pl.when(rise >= 0, rise <= most_j).then(rise).when(is_short).then(m[trapezoid_j])


@per_step
def measured_step_us(m: Scope) -> pl.Expr:
    return pl.when(m[step_j].is_not_null()).then(m[step_us])


@per_step
def is_flat(m: Scope) -> pl.Expr:
    """Whether the counter stood still although the GPU may have drawn power."""
    return (m[counter_rise_j] == 0) & m[trapezoid_j].ne_missing(0)


def stale_runs(m: Scope) -> tuple[pl.Expr, pl.Expr]:
    """For each GPU: how long its sampler was frozen, and from when."""
    return m.long_runs(is_flat, m.settings.stale_after_s * SECOND)


@per_job
def stale_us(m: Scope) -> pl.Expr:
    return m.over_gpus(stale_runs(m)[0].sum())


@per_job
def measured_s(m: Scope) -> pl.Expr:
    return (m.total(measured_step_us) - m[stale_us]) / SECOND


@metric()
def energy_j(m: Scope) -> pl.Expr:
    """The sum over each GPU's steps from one reading to the next, so gaps lower it.

    A step has the rise of the `energy_j` counter, if that is between 0 and 3,000 W × (Δt + 1 s); else the trapezoid
    of `power_w`, if Δt is at most a window; else it is unmeasured. So is a counter that stands still for 5 minutes.
    Null if no step was measured.

    >>> seconds = pl.Series([0, 10, 20]) * 1_000_000
    >>> samples = pl.DataFrame({"time": seconds.cast(pl.Datetime), "energy_j": [0, 1500, None], "power_w": 100})
    >>> samples.select(gt.metrics.energy_j()).item()
    2500.0
    """
    return pl.when(m[measured_s] > 0).then(m.total(step_j))


@metric()
def energy_wh_per_gpu_hour(m: Scope) -> pl.Expr:
    """`energy_j` over the GPU time that was measured, so gaps do not bias it. It is also the mean watts of a GPU.

    >>> seconds = pl.Series([0, 10, 20, 900]) * 1_000_000
    >>> samples = pl.DataFrame({"time": seconds.cast(pl.Datetime), "power_w": [100, 100, 300, 50]})
    >>> samples.select(gt.metrics.energy_wh_per_gpu_hour()).item()
    150.0
    """
    return ratio(m.total(step_j), m[measured_s])
