"""Energy, step by step: from the counter where it can be believed, and otherwise from power."""

import polars as pl

from gputelemetry.core.schema import SECOND
from gputelemetry.metrics.definitions import Scope, metric, per_gpu, per_job, per_step, ratio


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
    before, after = m.step("believed_power_w")
    return (before.cast(pl.Float64) + after) * m[step_us] * (0.5 / SECOND)


@per_step
def integrated_j(m: Scope) -> pl.Expr:
    return pl.when(m[step_us] <= m["longest_step_us"]).then(m[trapezoid_j])


@per_step
def is_plain(m: Scope) -> pl.Expr:
    """As nearly all steps are. Several such are believed as a whole too."""
    rise = m[counter_rise_j]
    return (rise > 0) & (rise <= m[step_us] * (m.settings.max_power_w / SECOND)) & m[integrated_j].is_not_null()


@per_step
def step_j(m: Scope) -> pl.Expr:
    """Null if the step is unmeasured. The bounds on the rise reject resets and jumps."""
    m.join_steps(is_plain, summed=integrated_j)
    # The extra second allows for the uneven steps of a counter that is read at 10 Hz.
    rise, most_j = m[counter_rise_j], (m[step_us] + SECOND) * (m.settings.max_power_w / SECOND)
    return pl.when(rise >= 0, rise <= most_j).then(rise).otherwise(m[integrated_j])


@per_step
def power_first_j(m: Scope) -> pl.Expr:
    """The step's energy if the counter is not believed over power."""
    return pl.coalesce(m[integrated_j], m[step_j])


@per_step
def is_falling(m: Scope) -> pl.Expr:
    return m[counter_rise_j] < 0


@per_step
def signed_j(m: Scope) -> pl.Expr:
    """With the small falls that a clock leaves when it steps back, and samples of two times are sorted together."""
    (_, after), rise = m.step("energy_j"), m[counter_rise_j]
    is_no_reset = (rise >= -m.settings.max_power_w * m.settings.window_s) & (rise + after >= 0)  # half is left
    return pl.when(is_no_reset).then(rise).otherwise(m[step_j])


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


@per_gpu
def is_no_counter(m: Scope) -> pl.Expr:
    """Whether the column keeps falling, or rises by far too little, as one of joules per step does."""
    falls = m.sum(is_falling)
    keeps_falling = (falls >= 2) & (falls >= m.count(step_j) / 4)
    is_long_enough = m.sum(measured_step_us) >= 2 * SECOND  # a counter can stand still between its updates
    is_too_slow = is_long_enough & (m.sum(step_j) < m.sum(power_first_j) / 4) & stale_runs(m)[1].is_null()
    return keeps_falling | is_too_slow


@per_gpu
def gpu_energy_j(m: Scope) -> pl.Expr:
    """Never more than the counter rose by in all."""
    counted = pl.when(m.sum(signed_j) > 0).then(pl.min_horizontal(m.sum(step_j), m.sum(signed_j)))
    return pl.when(is_no_counter(m)).then(m.sum(power_first_j)).otherwise(counted.fill_null(m.sum(step_j)))


@per_job
def joules(m: Scope) -> pl.Expr:
    return m.over_gpus(gpu_energy_j(m).sum())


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
    Power is preferred to a column that does not behave as a counter. Null if no step was measured.

    >>> seconds = pl.Series([0, 10, 20]) * 1_000_000
    >>> samples = pl.DataFrame({"time": seconds.cast(pl.Datetime), "energy_j": [0, 1500, None], "power_w": 100})
    >>> samples.select(gt.metrics.energy_j()).item()
    2500.0
    """
    return pl.when(m[measured_s] > 0).then(m[joules])


@metric()
def energy_wh_per_gpu_hour(m: Scope) -> pl.Expr:
    """`energy_j` over the GPU time that was measured, so gaps do not bias it. It is also the mean watts of a GPU.

    >>> seconds = pl.Series([0, 10, 20, 900]) * 1_000_000
    >>> samples = pl.DataFrame({"time": seconds.cast(pl.Datetime), "power_w": [100, 100, 300, 50]})
    >>> samples.select(gt.metrics.energy_wh_per_gpu_hour()).item()
    150.0
    """
    return ratio(m[joules], m[measured_s])
