"""What GPU jobs really did, from per-GPU counter dumps.

The names in `__all__` are the public interface; the modules behind them may change.

    samples  = read(paths)                       any supported files, as one frame
    profile  = classify(paths)                   one job's verdict
    store    = ingest(paths, folder, jobs=...)   dumps of any size, into Parquet
    table    = characterize(store)               a row per job
    fleet    = study(table)                      where the GPU-hours went, and whom to talk to
    with Collector() as live: ...                a trace of this node's GPUs, as they work
    training.record(loader), compare(a, b), plot.roofline(table), ...
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gputelemetry.errors import TelemetryError, TelemetryWarning

__version__ = "0.1.0"

__all__ = [
    "Collector",
    "Comparison",
    "FleetStudy",
    "JobProfile",
    "Prometheus",
    "Settings",
    "Store",
    "TelemetryError",
    "TelemetryWarning",
    "characterize",
    "classify",
    "compare",
    "ingest",
    "phases",
    "plot",
    "read",
    "read_jobs",
    "study",
    "training",
]

# Imported on first use, so that `gputelemetry --help` does not wait for polars.
_HOMES = {
    "Collector": "collect.collector",
    "phases": "collect.phases",
    "Comparison": "insight.comparison",
    "FleetStudy": "insight.study",
    "compare": "insight.comparison",
    "study": "insight.study",
    "JobProfile": "profile",
    "Prometheus": "prometheus.source",
    "Settings": "settings",
    "Store": "store.store",
    "characterize": "analysis",
    "classify": "analysis",
    "ingest": "store.ingest",
    "read": "traces",
    "read_jobs": "jobs.records",
}

if TYPE_CHECKING:
    from gputelemetry import plot, training
    from gputelemetry.analysis import characterize, classify
    from gputelemetry.collect.collector import Collector
    from gputelemetry.collect.phases import phases
    from gputelemetry.insight.comparison import Comparison, compare
    from gputelemetry.insight.study import FleetStudy, study
    from gputelemetry.jobs.records import read_jobs
    from gputelemetry.profile import JobProfile
    from gputelemetry.prometheus.source import Prometheus
    from gputelemetry.settings import Settings
    from gputelemetry.store.ingest import ingest
    from gputelemetry.store.store import Store
    from gputelemetry.traces import read
else:

    def __getattr__(name: str) -> object:
        if name in ("plot", "training"):
            return import_module(f"gputelemetry.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'gputelemetry' has no attribute {name!r}")
        return getattr(import_module(f"gputelemetry.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
