"""Work out what each simulated job really did, from its workload and never from its samples."""

from typing import Any

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array
from gputelemetry.metrics.columns import JOB_TABLE
from gputelemetry.simulate.counters import hbm_used_mib
from gputelemetry.simulate.limiters import findings_of, limit_of
from gputelemetry.simulate.quirks import MODELS
from gputelemetry.simulate.samplers import INTERVAL_S
from gputelemetry.simulate.schedule import GPUS_PER_NODE, Run
from gputelemetry.simulate.workload import IDLE_POWER_W

_COLUMNS = (
    "job_id attempt gpus gpu_hours attribution bound activity_mean unused_gpus spatial_imbalance"
    " temporal_imbalance hbm_peak_mib hbm_capacity_mib energy_wh_per_gpu_hour findings limiter"
)
_OVER_TIME = ("activity_mean", "temporal_imbalance", "energy_wh_per_gpu_hour")


def truth(runs: list[Run], capacities_mib: Array, swapped: tuple[int, int] | None) -> pl.DataFrame:
    """Give each run's true row of the job table.

    `swapped` is a node that gets the larger cards, and when. Only then do the samples name a `gpu_model`.
    """
    rows = []
    for run in runs:
        cards = capacities_mib[run.gpus]
        if swapped and run.start >= swapped[1]:
            cards[run.gpus // GPUS_PER_NODE == swapped[0]] = max(MODELS)
        row = _row(run, int(capacities_mib[run.gpus[0]]), cards)
        if run.state == "RUNNING":  # all that can be known is that it was over when the next began
            end = min(later.start for later in runs if later.start > run.start and run.nodes[0] in later.nodes)
            row = {name: row[name] for name in row if name not in _OVER_TIME}
            row["gpu_hours"] = len(run.gpus) * (end - run.start) / 3600
        rows.append(row)
    return pl.DataFrame(rows, {name: JOB_TABLE[name] for name in _COLUMNS.split() + ["gpu_model"] * bool(swapped)})


def _row(run: Run, planned_mib: int, cards_mib: Array) -> dict[str, Any]:
    load, duration_s = run.workload, run.end - run.start
    row = {"job_id": run.job_id, "attempt": run.attempt, "gpus": len(run.gpus)}
    row["gpu_hours"] = len(run.gpus) * duration_s / 3600
    if run.is_shared:  # sacct does not say which GPU it had, so nothing more can be known
        return row | {
            "attribution": "ambiguous",
            "bound": "unknown",
            "limiter": "unknown",
            "findings": ["ambiguous_gpus"],
        }

    peak_mib, problems = hbm_used_mib(run, planned_mib), findings_of(load, duration_s)
    if load.kind != "idle" and load.hbm_fraction * planned_mib / cards_mib.min() > 0.95:
        problems.add("hbm_near_full")
    if load.kind != "idle" and "hbm80g" in run.constraints and peak_mib <= 0.9 * 40960:
        problems.add("hbm_oversized")
    is_placed = load.dram >= 0.01 or load.kind != "latency"
    row |= {
        "attribution": "exact",
        "bound": load.kind.replace("latency", "memory") if is_placed else "unknown",
        "hbm_peak_mib": peak_mib,
        "hbm_capacity_mib": int(cards_mib.min()),
        "gpu_model": MODELS[np.sort(cards_mib)[(len(cards_mib) - 1) // 2]],
        "unused_gpus": int((load.levels == 0).sum()),
        "findings": sorted(problems),
    }
    if load.fault:  # its counters do not follow its workload
        return row

    limit = limit_of(load, duration_s)
    row["limiter"] = limit.limiter if limit.is_clear else None
    time_profile = load.time_profile(np.arange(-run.start % INTERVAL_S, duration_s, INTERVAL_S), duration_s)
    activity = time_profile.mean() * load.levels.mean()
    row |= {"activity_mean": activity, "energy_wh_per_gpu_hour": IDLE_POWER_W + load.watts * activity}
    if load.kind != "idle":
        if load.caught_share == 1:  # otherwise it is mostly chance
            row["spatial_imbalance"] = 1 - load.levels.mean() / load.levels.max()
        row["temporal_imbalance"] = 1 - load.caught_share * time_profile.mean() / time_profile.max()
    return row
