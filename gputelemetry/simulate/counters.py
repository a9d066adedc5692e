"""Make the counters of a simulated machine, under DCGM's names."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, Floats
from gputelemetry.core.schema import PIPES
from gputelemetry.simulate.cards import Cards
from gputelemetry.simulate.faults import (
    IDLE_LINKS_BYTES_S,
    apply_fault,
    blank_readings,
    draw_deliveries,
    reset_counters,
)
from gputelemetry.simulate.missing_counters import blank_missing_counters
from gputelemetry.simulate.samplers import INTERVAL_S, Irregularity, Samplers
from gputelemetry.simulate.schedule import GPUS_PER_NODE, SHORTEST_GAP_S, Run
from gputelemetry.simulate.waiting import SPINNING_SM_ACTIVE, spinning_cells, spinning_power_w
from gputelemetry.simulate.workload import IDLE_POWER_W

START = 1_772_323_200  # 2026-03-01T00:00:00Z
FIRST_NODE = 1000
NOISE = 0.02
_ROWS_PER_BLOCK = 450_000
RESERVED_MIB = {40960: 519, 81920: 870}


def node_name(node: int) -> str:
    return f"nid{FIRST_NODE + node:06}"


def gpu_name(gpu: int) -> str:
    return f"{node_name(gpu // GPUS_PER_NODE)}:{gpu % GPUS_PER_NODE}"


def hbm_used_mib(run: Run, capacity_mib: int) -> int:
    return round(run.workload.hbm_fraction * capacity_mib)


def blocks(
    runs: list[Run], cards: Cards, simulated_s: int, seed: int, faults: bool, irregularity: Irregularity
) -> Iterator[pl.DataFrame]:
    """Yield the rows sweep by sweep, in blocks whose sweeps are due in the same hour."""
    rng, instants = np.random.default_rng([seed, 1]), np.random.default_rng([seed, 4])
    gpus, sweeps = len(cards.capacities_mib), -(-simulated_s // INTERVAL_S)
    nodes = gpus // GPUS_PER_NODE
    samplers = Samplers(np.random.default_rng([seed, 5]), nodes, irregularity)
    per_block = next((n for n in (360, 180, 120, 60, 30, 15, 5) if n * gpus <= _ROWS_PER_BLOCK), 1)
    names = pl.Series([node_name(node) for node in range(nodes)], dtype=pl.Categorical)
    energy_mj = rng.integers(10**9, 10**12, gpus)
    starts, ends = np.array([run.start for run in runs]), np.array([run.end for run in runs])

    for first in range(0, sweeps, per_block):
        seconds = np.arange(first, min(first + per_block, sweeps)) * INTERVAL_S
        active = [runs[at] for at in np.flatnonzero((starts <= seconds[-1]) & (ends > seconds[0]))]
        activity, owner, label = _planted_activity(instants, active, seconds, gpus)
        columns = _counters(rng, active, seconds, activity, owner, cards)

        steps = np.rint(columns["power_usage"] * (1000 * INTERVAL_S)).astype(np.int64)
        delivered = draw_deliveries(rng, len(seconds), nodes) if faults else np.ones((len(seconds), gpus), bool)
        for run in active:
            apply_fault(run, seconds, columns, steps, delivered)
            blank_missing_counters(run, seconds, columns)
        counter = energy_mj + np.cumsum(steps, axis=0) - steps
        if faults:
            reset_counters(rng, counter)
        energy_mj = counter[-1] + steps[-1]
        # A late sample has the readings of its interval's start, as DCGM's cache does, but the energy has run on.
        late_s, is_taken = samplers.sweep(seconds)
        columns["total_energy_consumption"] = counter + (steps * np.minimum(late_s / INTERVAL_S, 1)).astype(np.int64)
        # The truth would not hold if one job's readings were stamped in the next job's time.
        free_s = np.array([np.inf, *(run.end + SHORTEST_GAP_S for run in active)]).take(owner)
        delivered &= is_taken & (seconds[:, None] + late_s < free_s)
        if faults:
            blank_readings(rng, columns)

        delay_us = np.repeat(rng.integers(1000, 4000, (len(seconds), nodes)), GPUS_PER_NODE, axis=1)
        delay_us += (late_s * 10**6).astype(np.int64)
        index = np.tile(np.arange(gpus, dtype=np.uint32), len(seconds))
        rows = pl.DataFrame(
            {
                "time_us": ((START + seconds[:, None]) * 10**6 + delay_us).ravel(),
                "ProducerName": names.gather(index // GPUS_PER_NODE),
                "job_id": label.ravel(),
                "gpu_id": (index % GPUS_PER_NODE).astype(np.int16),
                **{name: values.ravel() for name, values in columns.items()},
            }
        )
        yield rows.filter(delivered.ravel())


def _planted_activity(
    rng: np.random.Generator, runs: list[Run], seconds: Array, gpus: int
) -> tuple[Floats, Array, Array]:
    """Give grids of sweep × GPU: the planted work, the run that causes it (from 1), and the node's job label."""
    shape = (len(seconds), gpus)
    activity, owner = np.zeros(shape, np.float32), np.zeros(shape, np.intp)
    label = np.zeros((len(seconds), gpus // GPUS_PER_NODE), np.int32)
    for number, run in enumerate(runs, 1):
        during = slice(*np.searchsorted(seconds, [run.start, run.end]))
        work = run.workload.work(seconds[during] - run.start, run.end - run.start)
        activity[during, run.gpus] = work
        if (caught := run.workload.caught_share) < 1:
            activity[during, run.gpus] *= (rng.random(work.shape) < caught) / caught
        owner[during, run.gpus] = number
        label[during, run.nodes] = run.raw_id
    return activity, owner, np.repeat(label, GPUS_PER_NODE, axis=1)


def _counters(
    rng: np.random.Generator, runs: list[Run], seconds: Array, planted: Floats, owner: Array, cards: Cards
) -> dict[str, Array]:
    def noisy(values: Floats, spread: float = NOISE) -> Floats:
        return np.asarray(values * (1 - spread + 2 * spread * rng.random(values.shape, np.float32)))

    def by_run(values: list[float]) -> Floats:
        return np.array([0, *values], np.float32).take(owner)

    def ratio(values: Floats) -> Floats:
        return np.asarray(np.rint(values * 1e6), np.float64) / 1e6

    loads, capacity = [run.workload for run in runs], cards.capacities_mib
    activity = noisy(planted)
    power = noisy(IDLE_POWER_W + by_run([load.watts for load in loads]) * activity)
    used = np.zeros(planted.shape, np.int64)
    for run in runs:
        during = slice(*np.searchsorted(seconds, [run.start + run.workload.start_up_s, run.end]))
        used[during, run.gpus[run.workload.levels > 0]] = hbm_used_mib(run, capacity[run.gpus[0]])
    usable = capacity - np.where(capacity == 81920, RESERVED_MIB[81920], RESERVED_MIB[40960])
    nvlink = by_run([load.nvlink_bytes_s for load in loads]) * activity
    pcie = by_run([load.pcie_bytes_s for load in loads]) * activity
    is_working = planted > 0
    utilization = np.rint(activity * 100).astype(np.int64)
    spinning = [(run.workload, spinning_cells(run, seconds)) for run in runs if run.workload.wait]
    for load, cells in spinning:
        utilization[cells], is_working[cells] = 100, True
        power[cells] *= spinning_power_w(load) / IDLE_POWER_W  # scaled, so that it keeps its noise
    # 0x1 only says that the GPU is idle, and a busy one brushes its power cap (0x4) now and then.
    reasons = ~is_working + 4 * (power > 345) * (rng.random(power.shape, np.float32) < 0.2)
    pipe_activity = noisy(activity)
    sm_active = noisy(activity * by_run([load.sm_share for load in loads]))
    for _, cells in spinning:
        sm_active[cells] = SPINNING_SM_ACTIVE
    return {
        "gpu_utilization": utilization,
        "sm_active": ratio(sm_active),
        "sm_occupancy": ratio(sm_active * by_run([load.occupancy for load in loads])),
        "dram_active": ratio(noisy(activity) * by_run([load.dram for load in loads])),
        **{name: ratio(pipe_activity * by_run([load.pipes[at] for load in loads])) for at, name in enumerate(PIPES)},
        "fb_used": used,
        "fb_free": usable - used,
        "power_usage": np.rint(power * 1000).astype(np.float64) / 1000,
        "gpu_temp": np.rint(noisy(cards.temp_c(power, is_working))).astype(np.int64),
        "sm_clock": cards.clock_mhz(power, is_working),
        "current_clock_throttle_reasons": reasons,
        "nvlink_tx_bytes": noisy(nvlink, 0.3).astype(np.int64),
        "nvlink_rx_bytes": noisy(nvlink, 0.3).astype(np.int64),
        "pcie_tx_bytes": noisy(IDLE_LINKS_BYTES_S["pcie_tx_bytes"] + 0.3 * pcie, 0.3).astype(np.int64),
        "pcie_rx_bytes": noisy(IDLE_LINKS_BYTES_S["pcie_rx_bytes"] + pcie, 0.3).astype(np.int64),
    }
