"""Tell how long a run worked, apart from its start-up and its tail."""

import polars as pl

from gputelemetry.metrics.activity import sample_activity

# Loading a model and saving a result make blips, which stay well under the level at which a program then runs.
_WORK_FROM_SHARE = 1 / 3
_NOISE_BELOW = 0.02  # activity: an idle GPU's counters flicker by a percent or so
_IDLE_POWER_SPREAD = 2  # an idle GPU's power almost doubles when a process opens it and its clock rises
_FEWEST_SAMPLES = 5  # each end is known only to one sample, so fewer could be off by over a fifth
_UNOBSERVED_UP_TO = 0.1  # of the GPU-hours: with more, the start-up may lie in the time that was not observed


def working_s_of_samples(samples: pl.DataFrame) -> float | None:
    """Give the seconds from a run's first work on any GPU to its last; None if its samples cannot tell.

    Work shows in the activity, or in the power, which also sees the pipes that no counter watched.
    """
    samples, activity = samples.with_columns(activity=sample_activity()), pl.col("activity")
    level = (activity * activity).sum() / activity.sum()  # the mean weighted by itself, so idle time does not lower it
    reading = pl.col("power_w") if "power_w" in samples.columns else pl.lit(None, pl.Float64)
    power = pl.when(reading > 0).then(reading)
    least_w, most_w = power.min(), power.quantile(0.99)  # a lone spike is not a level
    shows_in_activity = (level > _NOISE_BELOW) & (activity > _WORK_FROM_SHARE * level)
    shows_in_power = (most_w > _IDLE_POWER_SPREAD * least_w) & (power - least_w > _WORK_FROM_SHARE * (most_w - least_w))
    working = samples.filter(shows_in_activity | shows_in_power.over("node", "gpu"))
    if working.is_empty():
        return None
    span_s = pl.col("span_s").median()
    seconds = (pl.max("time") - pl.min("time")).dt.total_seconds(fractional=True) + span_s
    result: float | None = working.select(pl.when((seconds / span_s).round() >= _FEWEST_SAMPLES).then(seconds)).item()
    return result


def working_s_of_rows() -> pl.Expr:
    """Give the working seconds of a job table's rows; null where too many of a job's hours were not observed."""
    used_gpus = pl.col("gpus") - pl.col("unused_gpus").fill_null(0)
    seconds = pl.col("duration_s") - 3600 * (pl.col("hours_startup") + pl.col("hours_tail")) / used_gpus
    return pl.when(pl.col("hours_unobserved") <= _UNOBSERVED_UP_TO * pl.col("gpu_hours"), used_gpus > 0).then(seconds)
