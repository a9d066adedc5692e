"""Make decisions for training jobs. The names in `__all__` are the public interface.

    loader = record(loader, "steps.csv")         note each step's wait and compute time
    epochs("steps.csv", trace)                   time, stall share and energy per epoch
    fit_power(profile).best("energy")            the power limit or clocks to run at
    advise_workers("steps.csv")                  how many DataLoader workers could hide loading
    sweep_workers(loader, step)                  how many workers hide it in a real run
    estimate_memory, estimate_module_memory      peak memory before any run
    fit_memory(runs).largest_batch(40960)        peak memory and utilization from your own runs
    collocate(jobs)                              which jobs could share a GPU

A table is a polars or pandas frame, a dict of columns, a list of rows, or a CSV, JSON or Parquet file.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gputelemetry.training.collocation import Collocation, collocate
from gputelemetry.training.epoch_table import epochs
from gputelemetry.training.memory import MemoryEstimate, estimate_memory, estimate_module_memory
from gputelemetry.training.memory_fit import MemoryModel, fit_memory
from gputelemetry.training.power import PowerModel, fit_power
from gputelemetry.training.recorder import StepRecorder, record
from gputelemetry.training.sweep import WorkerSweep, choose_workers, sweep_workers
from gputelemetry.training.workers import WorkerAdvice, advise_workers

__all__ = [
    "Collocation",
    "MemoryEstimate",
    "MemoryModel",
    "PowerModel",
    "StepRecorder",
    "WorkerAdvice",
    "WorkerSweep",
    "advise_workers",
    "choose_workers",
    "collocate",
    "epochs",
    "estimate_memory",
    "estimate_module_memory",
    "fit_memory",
    "fit_power",
    "plot",
    "record",
    "sweep_workers",
]

if TYPE_CHECKING:
    from gputelemetry.training import plot
else:

    def __getattr__(name: str) -> object:
        # A training script that only records steps should not wait for matplotlib.
        if name != "plot":
            raise AttributeError(f"module 'gputelemetry.training' has no attribute {name!r}")
        return import_module("gputelemetry.training.plot")
