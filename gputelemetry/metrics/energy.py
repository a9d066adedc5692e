"""Measure a job's energy, and the time in which a frozen sampler hid it. samples/steps.py has the rules for a step."""

import polars as pl

from gputelemetry.core.schema import SECOND
from gputelemetry.metrics.definitions import Scope, metric, per_job, per_sample, ratio


@per_sample
def has_energy(m: Scope) -> pl.Expr:
    return m["step_energy_j"].is_not_null()


@per_sample
def is_frozen(m: Scope) -> pl.Expr:
    return m["step_frozen_s"] > 0


@per_sample
def stale_s(m: Scope) -> pl.Expr:
    """Give a step's frozen time if the energy counter stood still; null if it was only power that repeated."""
    return pl.when(m[is_frozen], ~m[has_energy]).then(m["step_frozen_s"])


@per_job
def joules(m: Scope) -> pl.Expr:
    return m.overall("add", "step_energy_j")


@per_job
def measured_s(m: Scope) -> pl.Expr:
    return m.overall("add", "step_measured_s")


@per_job
def frozen_us(m: Scope) -> pl.Expr:
    return m.overall("add", "step_frozen_s") * SECOND


@per_job
def stale_us(m: Scope) -> pl.Expr:
    return m.overall("add", stale_s) * SECOND


@metric()
def energy_j(m: Scope) -> pl.Expr:
    """The energy in joules: the sum of `step_energy_j`, so gaps lower it. Null if no step was measured.

    A step has the rise of the `energy_j` counter where that can be believed, and otherwise the trapezoid of `power_w`.
    The frame must come from `read`, `job.samples` or a store, which work the steps out.

    >>> samples = gt.read(pl.DataFrame({"time": [0, 10, 20], "energy_j": [0, 1500, None], "power_w": 100}))
    >>> samples.select(gt.metrics.energy_j()).item()
    2500.0
    """
    return pl.when(m.overall("add", has_energy) > 0).then(m[joules])


@metric()
def energy_wh_per_gpu_hour(m: Scope) -> pl.Expr:
    """The energy per GPU-hour that was measured, so gaps do not bias it. It equals a GPU's mean power in watts.

    >>> samples = gt.read(pl.DataFrame({"time": [0, 10, 20, 900], "power_w": [100, 100, 300, 50]}))
    >>> samples.select(gt.metrics.energy_wh_per_gpu_hour()).item()
    150.0
    """
    return ratio(m[joules], m[measured_s])
