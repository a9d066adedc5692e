"""What each simulated job really did, worked out from its plan and never from its samples."""

from typing import Any

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array
from gputelemetry.metrics.columns import JOB_TABLE
from gputelemetry.simulate.counters import INTERVAL_S, hbm_used_mib
from gputelemetry.simulate.schedule import Run
from gputelemetry.simulate.workload import IDLE_POWER_W

_COLUMNS = (
    "job_id attempt gpus gpu_hours attribution bound activity_mean unused_gpus spatial_imbalance"
    " temporal_imbalance hbm_peak_mib hbm_capacity_mib energy_wh_per_gpu_hour findings"
)


def truth(runs: list[Run], capacities_mib: Array) -> pl.DataFrame:
    schema = {name: JOB_TABLE[name] for name in _COLUMNS.split()}
    return pl.DataFrame([_row(run, int(capacities_mib[run.gpus[0]])) for run in runs], schema)


def _row(run: Run, capacity_mib: int) -> dict[str, Any]:
    load, duration_s = run.workload, run.end - run.start
    row = {"job_id": run.job_id, "attempt": run.attempt, "gpus": len(run.gpus)}
    row["gpu_hours"] = len(run.gpus) * duration_s / 3600
    if run.is_shared:  # sacct does not say which GPU it had, so nothing more can be known
        return row | {"attribution": "ambiguous", "bound": "unknown", "findings": ["ambiguous_gpus"]}

    peak_mib, problems = hbm_used_mib(run, capacity_mib), set(load.problems)
    if load.kind != "idle" and load.hbm_fraction > 0.95:
        problems.add("hbm_near_full")
    if load.kind != "idle" and "hbm80g" in run.constraints and peak_mib <= 0.9 * 40960:
        problems.add("hbm_oversized")
    is_placed = load.dram >= 0.01 or load.kind != "latency"
    row |= {
        "attribution": "exact",
        "bound": load.kind.replace("latency", "memory") if is_placed else "unknown",
        "hbm_peak_mib": peak_mib,
        "hbm_capacity_mib": capacity_mib,
        "unused_gpus": int((load.levels == 0).sum()),
        "findings": sorted(problems),
    }
    if load.fault:  # its counters do not follow its plan
        return row

    time_profile = load.time_profile(np.arange(-run.start % INTERVAL_S, duration_s, INTERVAL_S), duration_s)
    activity = time_profile.mean() * load.levels.mean()
    row |= {"activity_mean": activity, "energy_wh_per_gpu_hour": IDLE_POWER_W + load.watts * activity}
    if load.kind != "idle":
        row["spatial_imbalance"] = 1 - load.levels.mean() / load.levels.max()
        row["temporal_imbalance"] = 1 - time_profile.mean() / time_profile.max()
    return row
