"""Leave out the counters that real sites often do not collect, for the whole of a simulated job."""

from dataclasses import replace

import numpy as np

from gputelemetry.core.arrays import Array
from gputelemetry.simulate.faults import IDLE_LINKS_BYTES_S, PROFILING, blank_of
from gputelemetry.simulate.schedule import Run

# What each choice of counters lacks. All of them keep power, energy, memory use, temperature and clocks.
LACKS: dict[str, tuple[str, ...]] = {
    "all": (),
    "utilization_and_power": (*PROFILING, *IDLE_LINKS_BYTES_S),
    "sm_active_only": ("gpu_utilization", *(name for name in PROFILING if name != "sm_active")),
    "no_utilization": ("gpu_utilization",),
    "no_tensor_pipe": ("tensor_active",),
}
_RATE = 0.05  # of the jobs that work and have no fault, for each step of `trouble` above 1


def with_counters_missing(rng: np.random.Generator, run: Run, trouble: float) -> Run:
    """Give some runs fewer counters, if `trouble` is above 1."""
    load = run.workload
    if trouble <= 1 or rng.random() >= _RATE * (trouble - 1) or run.is_shared or load.fault or load.kind == "idle":
        return run
    counters = str(rng.choice([name for name, lacking in LACKS.items() if lacking]))
    return replace(run, workload=replace(load, counters=counters))


def blank_missing_counters(run: Run, seconds: Array, columns: dict[str, Array]) -> None:
    """Put DCGM's blank in the counters that a run lacks, which are grids of sweep × GPU."""
    for name in LACKS[run.workload.counters]:
        during = slice(*np.searchsorted(seconds, [run.start, run.end]))
        columns[name][during, run.gpus] = blank_of(columns[name])
