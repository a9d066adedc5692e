"""The energy of spans of time whose ends fall between samples."""

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Floats
from gputelemetry.core.schema import SECOND
from gputelemetry.core.settings import Settings


def energy_steps(samples: pl.DataFrame) -> pl.DataFrame:
    """For each GPU and reading: `time_s`, and the `joules` and `measured_s` up to then.

    Steps are judged by the rules of the job table (docs/metrics.md). There, only their sums are kept.
    """
    settings, gpu = Settings(), ("node", "gpu")
    counter, power = (
        pl.col(name).cast(pl.Float64) if name in samples.columns else pl.lit(None, pl.Float64)
        for name in ("energy_j", "power_w")
    )
    step_s, rise, trapezoid = pl.col("step_s"), pl.col("rise"), pl.col("trapezoid")
    window_s = pl.max_horizontal(settings.window_s, 2 * step_s.median().over(gpu))
    is_flat = ((rise == 0) & trapezoid.ne_missing(0)).fill_null(False)
    is_stale = is_flat & (step_s.sum().over(*gpu, "stretch") >= settings.stale_after_s)
    joules = (
        pl.when(is_stale)
        .then(None)
        .when(rise.is_between(0, settings.max_power_w * (step_s + 1)))
        .then(rise)
        .when(step_s <= window_s)
        .then(trapezoid)
    )
    return (
        samples.lazy()
        .select(*gpu, "time", counter=counter, power=power)
        .filter(pl.col("counter").is_not_null() | pl.col("power").is_not_null())
        .with_columns(step_s=pl.col("time").diff().over(gpu) / SECOND, rise=pl.col("counter").diff().over(gpu))
        .with_columns(trapezoid=(pl.col("power") + pl.col("power").shift()) / 2 * step_s)
        .with_columns(stretch=is_flat.rle_id())
        .with_columns(joules=joules)
        .select(
            *gpu,
            "step_s",
            time_s=pl.col("time") / SECOND,
            joules=pl.col("joules").fill_null(0).cum_sum().over(gpu),
            measured_s=pl.when(pl.col("joules").is_not_null()).then(step_s).otherwise(0).cum_sum().over(gpu),
        )
        .collect()
    )


def power_between(steps: pl.DataFrame, starts_s: Floats, ends_s: Floats) -> tuple[Floats, Floats]:
    """Each span's mean power, summed over the GPUs, and the measured share of the span on the GPU where it is least.

    The power is NaN if any GPU was not measured at all.
    """
    power, coverage = np.zeros(len(starts_s)), np.ones(len(starts_s))
    for gpu in steps.partition_by("node", "gpu"):
        time_s = gpu["time_s"].to_numpy()
        joules, measured_s = (
            np.interp(ends_s, time_s, total) - np.interp(starts_s, time_s, total)
            for total in (gpu["joules"].to_numpy(), gpu["measured_s"].to_numpy())
        )
        with np.errstate(invalid="ignore", divide="ignore"):
            power += joules / measured_s
            coverage = np.minimum(coverage, np.nan_to_num(measured_s / (ends_s - starts_s)))
    return power, coverage
