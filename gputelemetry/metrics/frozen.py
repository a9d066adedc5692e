"""When a sampler repeated old values, which would pass for perfectly steady work."""

import polars as pl

from gputelemetry.core.schema import SECOND
from gputelemetry.metrics import energy
from gputelemetry.metrics.definitions import Scope, per_job, per_step


@per_step
def is_power_repeated(m: Scope) -> pl.Expr:
    """For want of an energy counter. Whole watts or tenths can rightly repeat, but finer digits are noise."""
    before, after = m.step("believed_power_w")
    tenths = before * 10
    is_fine = (tenths - tenths.round()).abs() > 0.005  # only worked out in the few steps that get to it
    # A sensor has only so many values, so it takes a run of several readings to rule chance out.
    is_short = m[energy.step_us] <= m.settings.stale_after_s * SECOND / 4
    return pl.when(before == after, is_short, m[energy.counter_rise_j].is_null()).then(is_fine).otherwise(False)


def frozen_runs(m: Scope) -> tuple[pl.Expr, pl.Expr]:
    """For each GPU: how long its sampler was frozen, and from when."""
    stale_us, stale_from = energy.stale_runs(m)
    repeated_us, repeated_from = m.long_runs(is_power_repeated, m.settings.stale_after_s * SECOND)
    return pl.sum_horizontal(stale_us, repeated_us), pl.min_horizontal(stale_from, repeated_from)


@per_job
def frozen_us(m: Scope) -> pl.Expr:
    return m.over_gpus(frozen_runs(m)[0].sum())
