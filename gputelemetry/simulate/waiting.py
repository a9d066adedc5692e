"""Plant waiting that looks like work: GPUs that spin in a collective until one rank joins them."""

from dataclasses import replace

import numpy as np

from gputelemetry.core.arrays import Array, Ints
from gputelemetry.simulate.limiters import limit_of
from gputelemetry.simulate.schedule import Run
from gputelemetry.simulate.workload import IDLE_POWER_W, Wait, Workload

SPINNING_SM_ACTIVE = 0.04  # a collective's kernel holds a few of the multiprocessors
_SPINNING_OF_WORKING_POWER = 0.27  # real H100s spin at 150 W, and train at 555
_TRAINING_WATTS = (270, 340)  # above idle, at full activity: the jobs that wait in collectives run near the limit
_RATE = 0.1  # of the suitable jobs, for each step of `trouble` above 1
_SHORTEST_JOB_S = 1200
_WAITING_SHARES = {"checkpoint": (0.04, 0.9), "straggler": (0.4, 0.85)}  # of each cycle
_PERIOD_S, _LEAST_CYCLES = (60, 500), 4
_SHORTEST_PHASE_S = 12  # longer than the sampling interval, so that no cycle's work or wait goes unseen


def with_waiting(rng: np.random.Generator, run: Run, trouble: float) -> Run:
    """Make some of the healthy runs of several GPUs wait for one rank in each cycle, if `trouble` is above 1."""
    load, duration_s = run.workload, run.end - run.start
    if trouble <= 1 or rng.random() >= _RATE * (trouble - 1) or not _may_wait(run):
        return run
    cause = str(rng.choice(list(_WAITING_SHARES)))
    least, most = _WAITING_SHARES[cause]
    share = least + (most - least) * rng.random() ** 2  # small losses are the commoner
    period_s = min(rng.uniform(*_PERIOD_S), (duration_s - load.start_up_s - load.tail_s) / _LEAST_CYCLES)
    waiting = replace(
        load,
        wait=Wait(cause, int(rng.integers(len(run.gpus)))),
        period_s=max(period_s, _SHORTEST_PHASE_S / min(share, 1 - share)),
        duty=1 - share,
        quiet_level=0.0,
        watts=rng.uniform(*_TRAINING_WATTS),
        problems=frozenset({"bursty" if cause == "checkpoint" else "imbalanced"}),
    )
    return replace(run, workload=waiting)


def _may_wait(run: Run) -> bool:
    load, duration_s = run.workload, run.end - run.start
    if run.is_shared or load.problems or duration_s < _SHORTEST_JOB_S:
        return False
    return limit_of(load, duration_s).limiter in ("compute", "bandwidth")


def spinning_power_w(load: Workload) -> float:
    """Give what a job's GPUs draw while they spin."""
    return _SPINNING_OF_WORKING_POWER * (IDLE_POWER_W + load.watts * float(load.levels.mean()))


def spinning_cells(run: Run, seconds: Array) -> tuple[Ints, Ints]:
    """Give the places in a grid of sweep × GPU at which a run's GPUs spin."""
    sweeps, ranks = np.nonzero(run.workload.is_spinning(seconds - run.start, run.end - run.start))
    return sweeps, run.gpus[ranks]
