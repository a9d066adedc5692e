"""Draw what a simulated job does with its GPUs."""

from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from gputelemetry.core.arrays import Array, Floats, Ints

T = TypeVar("T")

IDLE_POWER_W = 55.0
_WATTS_WHEN_BUSY = {"memory": 235.0, "compute": 205.0, "latency": 45.0, "idle": 0.0}
_KINDS = {"memory": 0.755, "compute": 0.18, "latency": 0.025, "idle": 0.04}
# Each strikes an otherwise healthy job of at least 20 minutes.
FAULTS = (
    "probable_hang",
    "throttled",
    "low_coverage",
    "dead_counters",
    "stale_counters",
    "partial_counters",
    "energy_mismatch",
)
_FAULT_RATE = 0.007
_WRITING_ACTIVITY = 0.04  # of a GPU whose rank writes a checkpoint
# Shares of (fp64, fp32, fp16, tensor), relative to the busiest pipe, and how common each mix is.
_PIPE_MIXES = {
    (1.0, 0.0, 0.0, 0.0): 0.47,
    (1.0, 0.0, 0.0, 0.6): 0.19,
    (0.0, 1.0, 0.0, 0.0): 0.12,
    (1.0, 0.5, 0.0, 0.0): 0.08,
    (0.0, 0.4, 0.0, 1.0): 0.10,
    (0.0, 0.3, 0.3, 1.0): 0.04,
}


@dataclass(frozen=True)
class Fault:
    """A fault alters the counters of `gpu`, or of all GPUs, from `start_s` to `end_s` into the job."""

    id: str
    start_s: float
    end_s: float
    gpu: int
    factor: float


@dataclass(frozen=True)
class Wait:
    """A wait makes all GPUs but `rank` spin in the quiet part of each cycle.

    Meanwhile that rank writes, if the cause is a "checkpoint", or goes on working, if it is a "straggler".
    """

    cause: str
    rank: int


@dataclass(frozen=True)
class Workload:
    """A workload is what a job does with its GPUs.

    A GPU's activity is its entry in `levels` times the job's `time_profile`, and its other counters follow its
    activity. A job whose bursts are shorter than the sampling interval is caught at work by only `caught_share` of the
    samples. `counters` names the choice of counters that is collected for it.
    """

    kind: str
    levels: Floats
    start_up_s: float
    tail_s: float
    period_s: float
    duty: float
    quiet_level: float
    pipes: tuple[float, ...]
    dram: float
    watts: float
    hbm_fraction: float
    nvlink_bytes_s: float
    sm_share: float
    problems: frozenset[str]
    fault: Fault | None
    occupancy: float = 0.0
    pcie_bytes_s: float = 0.0
    caught_share: float = 1.0
    wait: Wait | None = None
    counters: str = "all"

    @property
    def roof(self) -> float:
        """The activity of the busiest of its pipes and DRAM, while it runs."""
        return max(self.dram, *self.pipes)

    def mean_pace(self, duration_s: float) -> float:
        """Give the mean of `time_profile` between start-up and the tail."""
        working_s, full_s = duration_s - self.start_up_s - self.tail_s, self.duty * self.period_s
        periods, rest_s = divmod(working_s, self.period_s)
        return self.quiet_level + (1 - self.quiet_level) * (periods * full_s + min(rest_s, full_s)) / working_s

    def time_profile(self, since_start_s: Floats | Ints, duration_s: float) -> Floats:
        """Give the job's pace: 0 in start-up and the tail, `quiet_level` in each cycle's quiet part, and else 1."""
        running = since_start_s - self.start_up_s
        phase = np.where(running % self.period_s < self.duty * self.period_s, 1.0, self.quiet_level)
        return np.where((running >= 0) & (since_start_s < duration_s - self.tail_s), phase, 0.0)

    def work(self, since_start_s: Floats | Ints, duration_s: float) -> Floats:
        """Give a grid of time × GPU of the activity that is real work, which spinning is not."""
        work = self.time_profile(since_start_s, duration_s)[:, None] * self.levels
        if self.wait:
            work[self.is_spinning(since_start_s, duration_s).any(axis=1), self.wait.rank] = self._lone_level(self.wait)
        return work

    def mean_work(self, duration_s: float) -> Floats:
        """Give the mean of each GPU's `work` between start-up and the tail."""
        pace = self.mean_pace(duration_s)
        work = pace * self.levels
        if self.wait:
            work[self.wait.rank] += (1 - pace) * self._lone_level(self.wait)
        return work

    def is_spinning(self, since_start_s: Floats | Ints, duration_s: float) -> Array:
        """Give a grid of time × GPU that tells which GPUs spin."""
        spins = np.zeros((len(since_start_s), len(self.levels)), bool)
        if self.wait:
            is_under_way = (since_start_s >= self.start_up_s) & (since_start_s < duration_s - self.tail_s)
            spins[is_under_way & (self.time_profile(since_start_s, duration_s) < 1)] = True
            spins[:, self.wait.rank] = False
        return spins

    def _lone_level(self, wait: Wait) -> float:
        """Give the activity of the rank that the others wait for, while they do."""
        return _WRITING_ACTIVITY if wait.cause == "checkpoint" else float(self.levels[wait.rank])


def draw_one(rng: np.random.Generator, shares: Mapping[T, float]) -> T:
    """Draw a key with the probability of its share, as `rng.choice` would, but in a tenth of the time."""
    cumulative = list(accumulate(shares.values()))
    return list(shares)[bisect(cumulative, rng.random() * cumulative[-1])]


def draw_workload(rng: np.random.Generator, gpus: int, duration_s: float, trouble: float) -> Workload:
    """Draw a job's workload, with severities from wide ranges. `trouble` multiplies the rates of the rarer problems."""
    kind = draw_one(rng, _KINDS)
    fault = _draw_fault(rng, gpus, duration_s, trouble) if kind in ("memory", "compute") else None
    if fault and fault.id == "partial_counters":
        kind = "memory"
    is_free = fault is None and kind != "idle"
    levels, uneven = _draw_levels(rng, gpus, is_free and duration_s >= 300)
    timing, unsteady = _draw_timing(rng, duration_s, is_free)

    roof = rng.uniform(0.2, 0.45 if fault and fault.id == "partial_counters" else 0.85)
    if kind == "latency":
        roof = rng.uniform(0.002, 0.007) if rng.random() < 0.4 else rng.uniform(0.015, 0.08)
    other = roof * rng.uniform(0.03, 0.75)
    pipe, dram = (roof, other) if kind == "compute" else (other, roof)
    mix = draw_one(rng, _PIPE_MIXES)
    hbm_fraction = 0.03 + 0.9 * rng.beta(1.2, 1.35) if rng.random() > 0.04 else rng.uniform(0.955, 0.98)
    problems = {"idle"} if kind == "idle" else {*uneven, *unsteady, *([fault.id] if fault else [])}
    return Workload(
        kind=kind,
        levels=levels * (kind != "idle"),
        **timing,
        pipes=tuple(pipe * share for share in mix),
        dram=dram,
        watts=_WATTS_WHEN_BUSY[kind] * rng.uniform(0.3, 1.5),
        hbm_fraction=0.0 if kind == "idle" else rng.uniform(0.55, 0.85) if fault else hbm_fraction,
        nvlink_bytes_s=0.0 if gpus == 1 or rng.random() < 0.4 else 10 ** rng.uniform(7, 10.3),
        sm_share=rng.uniform(0.15, 1.0),
        problems=frozenset(problems | ({"far_from_roofs"} if kind == "latency" else set())),
        fault=fault,
    )


def _draw_levels(rng: np.random.Generator, gpus: int, may_be_uneven: bool) -> tuple[Floats, set[str]]:
    skill = 3.2 if 32 < gpus <= 512 else 1.5
    levels = np.full(gpus, 0.15 + 0.82 * rng.beta(skill, 1.6))
    draw = rng.random() if gpus > 1 and may_be_uneven else 1
    others = np.arange(gpus) != rng.integers(gpus)
    if draw < (0.13 if gpus == 4 else 0.04):
        levels[np.arange(gpus) % 4 != 0] = 0  # every rank of a node landed on GPU 0
        return levels, {"unused_gpus"}
    if draw < 0.22:
        levels[others] *= rng.uniform(0.3, 0.68)  # one straggler works all the time, and the others wait for it
        return levels, {"imbalanced"}
    if draw < 0.5:
        levels[others] *= rng.uniform(0.87, 1)  # no job is perfectly even
    return levels, set()


def _draw_timing(rng: np.random.Generator, duration_s: float, may_waste: bool) -> tuple[dict[str, Any], set[str]]:
    problems = set()
    timing = {
        "start_up_s": min(rng.uniform(5, 200), duration_s / 12),
        "tail_s": min(rng.uniform(0, 100), duration_s / 20),
    }
    if may_waste and duration_s >= 1200:
        for problem, name in (("slow_start", "start_up_s"), ("idle_tail", "tail_s")):
            if rng.random() < 0.07:
                timing[name] = max(duration_s * rng.uniform(0.13, 0.33), 400)
                problems.add(problem)
    working_s, draw = duration_s - sum(timing.values()), rng.random()
    if may_waste and working_s >= 600 and draw < 0.18:
        cycle = {
            "period_s": rng.uniform(45, min(400, working_s / 6)),
            "duty": rng.uniform(0.25, 0.6),
            "quiet_level": rng.uniform(0.05, 0.1),
        }
        return timing | cycle, problems | {"bursty"}
    # Half of the others pause for checkpoints.
    return timing | {
        "period_s": rng.uniform(600, 1800),
        "duty": rng.uniform(0.9, 0.98) if draw < 0.6 else 1.0,
        "quiet_level": 0.0,
    }, problems


def _draw_fault(rng: np.random.Generator, gpus: int, duration_s: float, trouble: float) -> Fault | None:
    if duration_s < 1200 or gpus == 1 or rng.random() >= _FAULT_RATE * len(FAULTS) * trouble:
        return None
    name, length_s = str(rng.choice(FAULTS)), duration_s * rng.uniform(0.3, 0.7)
    start_s = (duration_s - length_s) * rng.uniform(0.3, 0.7)
    if name == "probable_hang":
        start_s, length_s = duration_s - max(length_s, 700), duration_s
    elif name in ("dead_counters", "partial_counters", "energy_mismatch"):
        start_s, length_s = 0, duration_s
    factor = rng.uniform(0.3, 0.7) if rng.random() < 0.5 else rng.uniform(1.3, 2)
    return Fault(name, start_s, min(start_s + length_s, duration_s), int(rng.integers(gpus)), factor)
