"""Work out how many DataLoader workers could hide loading, going by one run's step log."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import polars as pl

from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.errors import TelemetryError, warn
from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure, percent
from gputelemetry.training import checks
from gputelemetry.training.recorder import steps_of

# Under this share, the wait is mostly the cost of handing a batch over, and says nothing of how long it took to load.
HIDDEN_BELOW = 0.05
_LEAST_STEPS = 5
_MOST_SPREAD = 1.5  # between the epochs of one run


@dataclass(frozen=True, repr=False, kw_only=True)
class WorkerAdvice:
    """Worker advice is the result of `advise_workers`, with None for unknown. Printing it gives it in words.

    Attributes:
        stall_share: The share of all steps' time that was spent waiting for a batch.
        startup_share: The part of `stall_share` that is the wait for each epoch's first batches.
        sms, cores, workers: The run's streaming multiprocessors, usable CPU cores and loader workers.
        load_s: One worker's time to load a batch. A run without stalls does not show it.
        compute_s: The mean compute time of a step.
        fewest_workers: The fewest that can hide loading, but no more than the cores.
        max_speedup: An upper bound on what `fewest_workers` would gain, as a factor.
    """

    stall_share: float
    startup_share: float
    sms: int | None
    cores: int | None
    workers: int
    load_s: float | None
    compute_s: float
    fewest_workers: int | None
    max_speedup: float

    @property
    def ratio(self) -> str:
        """The run's resources as text, in the form "SMs : CPU cores : workers"."""
        return " : ".join("?" if part is None else str(part) for part in (self.sms, self.cores, self.workers))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"ratio": self.ratio}

    def __repr__(self) -> str:
        lines = [
            f"Steps waited for data {percent(self.stall_share)} of the time.",
            f"SMs : CPU cores : workers = {self.ratio}",
            *self._advice(),
        ]
        if self.workers and self.startup_share >= HIDDEN_BELOW:
            lines.append(
                f"Starting epochs took {percent(self.startup_share)} of the time. Try persistent_workers=True."
            )
        return "\n".join(lines)

    def _advice(self) -> list[str]:
        gain = f"at most {self.max_speedup:.2f} times as fast.\nThat is an upper bound; a sweep measures the gain."
        if self.load_s is None or self.fewest_workers is None:
            return [f"Loading is hidden. Fewer workers might do as well, and more would be {gain}"]
        times = f"One worker loads a batch in {figure(1000 * self.load_s)} ms, and a step computes for "
        times += f"{figure(1000 * self.compute_s)} ms."
        workers = counted(self.fewest_workers, "worker")
        if self.load_s <= self.fewest_workers * self.compute_s * (1 + 1e-9):
            return [times, f"It takes at least {workers} to hide loading, which would be {gain}"]
        without_waits = self.max_speedup * self.load_s / (self.fewest_workers * self.compute_s)
        return [
            times,
            f"The cores cannot hide that. With {workers}, one for each core, it would be {gain}",
            f"More cores or cheaper loading could raise that to {without_waits:.2f}.",
            "So could more workers, if loading waits on storage.",
        ]


def advise_workers(
    steps: Any, *, workers: int | None = None, cores: int | None = None, sms: int | None = None
) -> WorkerAdvice:
    """Work out the stall share, and the fewest workers that can hide loading.

    Args:
        steps: A `StepRecorder`, or its log or frame.
        workers: The run's loader workers, if the log lacks them.
        cores: The CPU cores that the run could use, if the log lacks them.
        sms: The GPU's streaming multiprocessors, if the log lacks them.

    >>> advice = advise_workers({"wait_s": [0.3] * 9, "compute_s": 0.1}, workers=0, cores=8)
    >>> advice.fewest_workers, round(advice.max_speedup, 2)
    (3, 4.0)
    """
    check_arguments(advise_workers, locals())
    log = _latest_setup(steps_of(steps))
    workers, cores, sms = (
        log[name][-1] if given is None else checks.count(name, given, least=least)
        for name, given, least in (("workers", workers, 0), ("cores", cores, 1), ("sms", sms, 1))
    )
    if workers is None:
        raise TelemetryError("the step log does not say how many workers the loader had.", "Give --workers.")
    if cores is None:
        warn("the step log does not say how many cores the run had, so they are taken to be enough (--cores).")

    # Workers start together, so all their first batches are ready after one wait.
    is_startup = pl.int_range(pl.len()).over("epoch") < max(workers, 1)
    steady = _without_epoch_ends(log.filter(~is_startup))
    if steady.height < _LEAST_STEPS or not steady["compute_s"].sum():
        cause = f"the log has {counted(steady.height, 'step')} after each epoch's start, too few or too quick to time."
        raise TelemetryError(cause, f"Record at least {_LEAST_STEPS + max(workers, 1)} steps of real work in an epoch.")
    _warn_of_unlike_epochs(steady)
    wait_s, compute_s = steady.select(pl.mean("wait_s", "compute_s")).row(0)
    load_s = _load_time(wait_s, compute_s, workers, cores)
    fewest, shortest_step_s = None, compute_s
    if load_s is not None:
        needed = max(math.ceil(load_s / compute_s - 1e-9), 1)
        fewest = min(needed, cores or needed)
        shortest_step_s = max(compute_s, load_s / fewest)

    total_s = float(log["wait_s"].sum()) + float(log["compute_s"].sum())
    return WorkerAdvice(
        stall_share=float(log["wait_s"].sum()) / total_s,
        startup_share=float(log.filter(is_startup)["wait_s"].sum()) / total_s,
        sms=sms,
        cores=cores,
        workers=workers,
        load_s=load_s,
        compute_s=compute_s,
        fewest_workers=fewest,
        max_speedup=(wait_s + compute_s) / shortest_step_s,
    )


def _latest_setup(log: pl.DataFrame) -> pl.DataFrame:
    """Keep the steps with the same workers, cores and SMs as the last one, since a log can hold several runs."""
    sms = pl.col("sms").backward_fill().over("epoch")  # not known until the program starts CUDA
    latest = log.filter(column.eq_missing(column.last()) for column in (pl.col("workers"), pl.col("cores"), sms))
    if earlier := log.height - latest.height:
        warn(f"{counted(earlier, 'step')} set aside: the workers, cores or SMs differ from those of the last epoch")
    return latest


def _without_epoch_ends(steps: pl.DataFrame) -> pl.DataFrame:
    """Drop an epoch's last step if it is far the longest: Lightning and the Hugging Face Trainer validate in it."""
    compute_s, is_last = pl.col("compute_s"), pl.col("epoch").is_last_distinct()
    is_long = (compute_s > 2 * compute_s.shift().max().over("epoch")).fill_null(False)
    kept = steps.filter(~(is_last & is_long))
    if ends := steps.height - kept.height:
        warn(f"{counted(ends, 'step')} set aside: the last of an epoch and by far its longest, as with validation")
    return kept


def _warn_of_unlike_epochs(steady: pl.DataFrame) -> None:
    """Warn if epochs differ much in compute time, which is the log's only sign of another model or batch size."""
    epochs = steady.group_by("epoch").agg(pl.mean("compute_s"), pl.len()).filter(pl.col("len") >= _LEAST_STEPS)
    times_ms = 1000 * epochs["compute_s"].to_numpy()
    if len(times_ms) and times_ms.max() > _MOST_SPREAD * times_ms.min():
        warn(
            f"a step computes for {figure(times_ms.min())} ms in one epoch and {figure(times_ms.max())} ms in another. "
            "The advice is for their mean; if they are different runs, give each a log of its own."
        )


def _load_time(wait_s: float, compute_s: float, workers: int, cores: int | None) -> float | None:
    if workers == 0:
        return wait_s
    if wait_s < HIDDEN_BELOW * (wait_s + compute_s):
        return None
    # Stalled workers never rest, so together they load one batch in a step's time.
    return (wait_s + compute_s) * min(workers, cores or workers)
