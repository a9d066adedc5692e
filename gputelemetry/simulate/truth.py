"""Work out what each simulated job really did, from its workload and never from its samples."""

from typing import Any

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, Ints
from gputelemetry.core.schema import PIPES
from gputelemetry.core.settings import Settings
from gputelemetry.metrics.columns import JOB_TABLE
from gputelemetry.simulate.counters import gpu_name, hbm_used_mib
from gputelemetry.simulate.limiters import findings_of, limit_of
from gputelemetry.simulate.missing_counters import LACKS
from gputelemetry.simulate.quirks import MODELS
from gputelemetry.simulate.samplers import INTERVAL_S
from gputelemetry.simulate.schedule import GPUS_PER_NODE, Run
from gputelemetry.simulate.waiting import spinning_power_w
from gputelemetry.simulate.workload import IDLE_POWER_W, Workload

_COLUMNS = (
    "job_id attempt gpus gpu_hours attribution bound activity_mean unused_gpus spatial_imbalance"
    " temporal_imbalance hbm_peak_mib hbm_capacity_mib energy_wh_per_gpu_hour findings limiter"
)
_OVER_TIME = ("activity_mean", "temporal_imbalance", "energy_wh_per_gpu_hour")
_OF_UTILIZATION = ("activity_mean", "spatial_imbalance", "temporal_imbalance")
_DIAGNOSIS = {
    **{name: JOB_TABLE[name] for name in ("job_id", "attempt")},
    **dict.fromkeys(("counters", "wait", "waited_for"), pl.String()),
    **dict.fromkeys(("waiting_share", "hours_stalled", "hours_imbalance"), pl.Float64()),
}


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
        row |= _beyond_the_counters(run.workload)
        if run.state == "RUNNING":  # all that can be known is that it was over when the next began
            end = min(later.start for later in runs if later.start > run.start and run.nodes[0] in later.nodes)
            row = {name: row[name] for name in row if name not in _OVER_TIME}
            row["gpu_hours"] = len(run.gpus) * (end - run.start) / 3600
        rows.append(row)
    return pl.DataFrame(rows, {name: JOB_TABLE[name] for name in _COLUMNS.split() + ["gpu_model"] * bool(swapped)})


def diagnosis_truth(runs: list[Run]) -> pl.DataFrame:
    """Give each run's choice of counters, and what its GPUs spin for."""
    return pl.DataFrame([_diagnosis_row(run) for run in runs], _DIAGNOSIS)


def _diagnosis_row(run: Run) -> dict[str, Any]:
    load, duration_s = run.workload, run.end - run.start
    row = {"job_id": run.job_id, "attempt": run.attempt, "counters": load.counters}
    if load.wait is None:
        return row
    work, working_hours = (
        load.mean_work(duration_s),
        len(run.gpus) * (duration_s - load.start_up_s - load.tail_s) / 3600,
    )
    return row | {
        "wait": load.wait.cause,
        "waited_for": gpu_name(run.gpus[load.wait.rank]),
        "waiting_share": 1 - load.mean_pace(duration_s),
        "hours_stalled": working_hours * (1 - work.max()),
        "hours_imbalance": working_hours * (work.max() - work.mean()),
    }


def _beyond_the_counters(load: Workload) -> dict[str, None]:
    """Give a null for each figure that is defined by a counter which the job lacks."""
    lacking = set(LACKS[load.counters])
    of_utilization = _OF_UTILIZATION if "gpu_utilization" in lacking else ()
    return dict.fromkeys([*of_utilization, *(["bound"] if lacking.intersection(PIPES) else [])])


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
    instants_s = np.arange(-run.start % INTERVAL_S, duration_s, INTERVAL_S)
    if load.wait:
        return row | _with_spinning_as_activity(load, instants_s, duration_s)
    time_profile = load.time_profile(instants_s, duration_s)
    activity = time_profile.mean() * load.levels.mean()
    row |= {"activity_mean": activity, "energy_wh_per_gpu_hour": IDLE_POWER_W + load.watts * activity}
    if load.kind != "idle":
        if load.caught_share == 1:  # otherwise it is mostly chance
            row["spatial_imbalance"] = 1 - load.levels.mean() / load.levels.max()
        row["temporal_imbalance"] = 1 - load.caught_share * time_profile.mean() / time_profile.max()
    return row


def _with_spinning_as_activity(load: Workload, instants_s: Ints, duration_s: float) -> dict[str, float]:
    """Give the figures of a job whose GPUs spin, which is full activity at little power."""
    work, spins = load.work(instants_s, duration_s), load.is_spinning(instants_s, duration_s)
    activity = work + spins
    _, window_starts = np.unique(instants_s // Settings().window_s, return_index=True)
    windows = np.add.reduceat(activity, window_starts)
    windows = windows[windows.any(axis=1)]
    return {
        "activity_mean": activity.mean(),
        "spatial_imbalance": np.mean(1 - windows.mean(axis=1) / windows.max(axis=1)),
        "temporal_imbalance": np.max(1 - activity.mean(axis=0) / activity.max(axis=0)),
        "energy_wh_per_gpu_hour": np.where(spins, spinning_power_w(load), IDLE_POWER_W + load.watts * work).mean(),
    }
