"""Bring what a store of format 2 has of pruned time into the present form. It cannot be made again."""

from dataclasses import replace

import polars as pl

from gputelemetry.core.schema import SAMPLES, SECOND
from gputelemetry.core.settings import measuring_method
from gputelemetry.store.state import job_rows, partials
from gputelemetry.store.state.lookback import save_rows
from gputelemetry.store.state.method import kept_settings
from gputelemetry.store.state.snapshot import Snapshot

_RENAMED = {
    "time_of_activity_min": "is_active_first",
    "time_of_activity_max": "is_active_last",
    "time_of_load_min": "is_loaded_first",
    "time_of_work_max": "is_working_last",
    "time_of_slowdown_min": "is_slowed_first",
    **{f"is_spinning_{how}": f"runs_without_work_{how}" for how in ("sum", "count")},
    **{f"spinning_power_w_{how}": f"power_without_work_{how}" for how in ("sum", "count")},
}


def migrated(store: Snapshot) -> Snapshot:
    """Write a store's rows and sums of pruned time anew, if they are of format 2."""
    history, line = store.history, store.pruned_before
    if line is None or history.carried_method is not None:
        return store
    method, days = measuring_method(kept_settings(history)), history.jobs
    for start in sorted({day.start for day in history.all_jobs if day.start < line}):
        both = job_rows.read_days(store.root, [day for day in history.all_jobs if day.start == start])
        days = job_rows.replaced(store.root, "jobs", days, both, both.with_columns(method=pl.lit(method)))
    history = replace(history, jobs=days, pruned_jobs=[], carried_method=method)
    return _with_sums_migrated(Snapshot(store.root, replace(store.manifest, history=history)))


def _with_sums_migrated(store: Snapshot) -> Snapshot:
    history = store.history
    if history.lookback is None or store.lookback is not None:
        return store
    history = replace(history, lookback=None)
    if history.carried:
        old = partials.read(store.root / history.carried)
        # Each job had one interval, which all its samples stood for.
        intervals = job_rows.read_columns(store.root, history.jobs, "run", "interval").join(old["job names"], on="run")
        pieces = old["pieces"].join(intervals.select("job", "interval"), on="job", how="left")
        pieces = _with_frozen_time(pieces, old, kept_settings(history).stale_after_s * SECOND)
        tables = old | {"pieces": _with_folds(pieces, store.default_interval)}
        last = _last_readings(pieces.join(old["series names"], on="series"))
        history = replace(
            history, carried=partials.write(store.root, "carried", tables), lookback=save_rows(store.root, last)
        )
    return Snapshot(store.root, replace(store.manifest, history=history))


def _with_frozen_time(pieces: pl.DataFrame, old: dict[str, pl.DataFrame], least_us: float) -> pl.DataFrame:
    length = pl.col("to") - pl.col("from")
    for name in ("is_flat", "is_power_repeated"):
        long = old[f"runs {name}"].filter(length >= least_us)
        runs = long.group_by("piece").agg(
            (length.sum() / SECOND).alias(f"{name}_s"), pl.min("from").alias(f"{name}_from")
        )
        pieces = pieces.join(runs, on="piece", how="left")
    return pieces


def _with_folds(pieces: pl.DataFrame, default_interval: int) -> pl.DataFrame:
    interval, observed = pl.col("interval").fill_null(default_interval), pl.col("sample_activity_count")
    counted, signed, from_power = pl.col("step_j_sum"), pl.col("signed_j_sum"), pl.col("power_first_j_sum")
    falls, stale_s = pl.col("is_falling_sum"), pl.col("is_flat_s").fill_null(0)
    is_no_counter = ((falls >= 2) & (falls >= pl.col("step_j_count") / 4)) | (
        (counted < from_power / 4) & (stale_s == 0)
    )
    counted = pl.when(signed > 0).then(pl.min_horizontal(counted, signed)).otherwise(counted)
    measured_s = pl.col("measured_step_us_sum") / SECOND - stale_s
    return pieces.rename(_RENAMED).with_columns(
        sampled_until=pl.col("last_sample") + interval,
        span_s_count=pl.col("last_sample") - pl.col("first_sample"),
        has_activity_add=observed / interval,
        activity_span_count=observed,
        activity_span_sum=observed * interval / SECOND,
        activity_span_max=pl.when(observed > 0).then(interval / SECOND),
        step_energy_j_add=pl.when(is_no_counter).then(from_power).otherwise(counted),
        energy_j_count=pl.when(pl.col("last_energy_j").is_not_null()).then("measured_step_us_sum"),
        energy_j_max="last_energy_j",
        energy_j_min=pl.col("last_energy_j") - pl.col("step_j_sum"),
        has_energy_add=measured_s > 0,
        step_measured_s_add=measured_s,
        stale_s_add=stale_s,
        step_frozen_s_add=pl.sum_horizontal(stale_s, "is_power_repeated_s"),
        is_frozen_first=pl.min_horizontal("is_flat_from", "is_power_repeated_from"),
    )


def _last_readings(pieces: pl.DataFrame) -> pl.DataFrame:
    """Give each GPU's last readings before the line, from which the step across the line leads on."""
    place = pl.col("gpu_name").str.extract_groups(r"^(?<node>.*):(?<gpu>\d+)$").struct.unnest()
    last = pieces.select(place, time="last_time", power_w="last_believed_power_w", energy_j="last_energy_j")
    last = last.drop_nulls("time").cast({"gpu": pl.Int16}).sort("node", "gpu", "time")
    return last.cast({name: SAMPLES[name] for name in last.columns})
