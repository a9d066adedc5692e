"""Plant faults in a simulated machine's counters, which are grids of sweep × GPU."""

from collections.abc import Iterator

import numpy as np

from gputelemetry.core.arrays import Array
from gputelemetry.core.schema import PIPES
from gputelemetry.simulate.schedule import GPUS_PER_NODE, Run

_BLANK_DOUBLE, _BLANK_INTEGER = 2.0**47, 0x7FFF_FFFF_FFFF_FFF0
PROFILING = ("sm_active", "sm_occupancy", "dram_active", *PIPES)
# Polling a GPU's counters moves a little over PCIe.
IDLE_LINKS_BYTES_S = {"nvlink_tx_bytes": 0, "nvlink_rx_bytes": 0, "pcie_tx_bytes": 2e5, "pcie_rx_bytes": 3e5}
_HUNG_POWER_W = 75


def apply_fault(run: Run, seconds: Array, columns: dict[str, Array], energy_steps: Array, delivered: Array) -> None:
    """Apply a run's fault, if it has one."""
    if (fault := run.workload.fault) is None:
        return
    during = slice(*np.searchsorted(seconds, [run.start + fault.start_s, run.start + fault.end_s]))
    everywhere, on_one = (during, run.gpus), (during, run.gpus[fault.gpu])
    if fault.id == "probable_hang":
        energy_steps[everywhere] = energy_steps[everywhere] * _HUNG_POWER_W / columns["power_usage"][everywhere]
        hung = {**dict.fromkeys(PROFILING, 0), "gpu_utilization": 100, "sm_active": 0.05, "power_usage": _HUNG_POWER_W}
        for name, value in (hung | IDLE_LINKS_BYTES_S).items():
            columns[name][everywhere] = value
    elif fault.id == "throttled":
        columns["current_clock_throttle_reasons"][on_one] |= 0x20 if fault.factor < 1 else 0x48
    elif fault.id == "low_coverage":
        delivered[everywhere] = False
    elif fault.id == "dead_counters":
        for name in PROFILING:
            columns[name][on_one] = 0
    elif fault.id == "stale_counters":
        energy_steps[everywhere] = 0
        columns["power_usage"][everywhere] = 180
        columns["gpu_utilization"][everywhere] = round(100 * run.workload.levels[0])
    elif fault.id == "partial_counters":
        for name in PIPES[:3]:
            columns[name][everywhere] = _BLANK_DOUBLE
    elif fault.id == "energy_mismatch":
        energy_steps[on_one] = energy_steps[on_one] * fault.factor


def _random_cells(rng: np.random.Generator, sweeps: int, places: int, rate: float) -> Iterator[tuple[int, int]]:
    count = rng.poisson(rate * sweeps * places)
    return zip(rng.integers(0, sweeps, count).tolist(), rng.integers(0, places, count).tolist(), strict=True)


def reset_counters(rng: np.random.Generator, counter: Array) -> None:
    """Set the energy counter back to zero at random times, as a reload of the driver does."""
    for sweep, gpu in sorted(_random_cells(rng, len(counter), counter.shape[1], rate=1e-4)):
        counter[sweep:, gpu] -= counter[sweep, gpu]


def blank_of(counter: Array) -> float:
    """Give what DCGM reports in place of a counter that it did not read."""
    return _BLANK_DOUBLE if counter.dtype.kind == "f" else _BLANK_INTEGER


def blank_readings(rng: np.random.Generator, columns: dict[str, Array]) -> None:
    sweeps, gpus = columns["sm_active"].shape
    # A profiler pauses DCGM's own profiling for a while.
    for sweep, gpu in _random_cells(rng, sweeps, gpus, rate=3e-4):
        for name in PROFILING:
            columns[name][sweep : sweep + 4, gpu] = _BLANK_DOUBLE
    for name in ("gpu_utilization", "power_usage", "total_energy_consumption", "gpu_temp"):
        for cell in _random_cells(rng, sweeps, gpus, rate=2e-4):
            columns[name][cell] = blank_of(columns[name])


def draw_deliveries(rng: np.random.Generator, sweeps: int, nodes: int) -> Array:
    """Draw which samples arrive. A node misses a sweep now and then, and sometimes several in a row."""
    arrived = rng.random((sweeps, nodes)) > 0.002
    for sweep, node in _random_cells(rng, sweeps, nodes, rate=2e-4):
        arrived[sweep : sweep + rng.integers(3, 9), node] = False
    return np.repeat(arrived, GPUS_PER_NODE, axis=1)
