"""What a simulated job does with its GPUs."""

from dataclasses import dataclass

import numpy as np

from gputelemetry.arrays import Floats, Ints

IDLE_POWER_W = 55.0
_WATTS_WHEN_BUSY = {"memory": 250.0, "compute": 215.0, "latency": 45.0, "idle": 0.0}
_KINDS = {"memory": 0.75, "compute": 0.175, "latency": 0.03, "idle": 0.045}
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
class Workload:
    """A GPU's activity is its `level` times the job's `rhythm`; its other counters follow its activity."""

    kind: str
    levels: Floats
    start_up_s: float
    tail_s: float
    period_s: float
    duty: float
    lull: float
    pipes: tuple[float, ...]
    dram: float
    watts: float
    hbm_fraction: float
    nvlink_bytes_s: float

    def rhythm(self, since_start_s: Floats | Ints, duration_s: float) -> Floats:
        """0 during start-up and the tail; between them 1, or `lull` in the quiet part of each period."""
        running = since_start_s - self.start_up_s
        phase = np.where(running % self.period_s < self.duty * self.period_s, 1.0, self.lull)
        return np.where((running >= 0) & (since_start_s < duration_s - self.tail_s), phase, 0.0)


def draw_workload(rng: np.random.Generator, gpus: int, duration_s: float) -> Workload:
    kind = str(rng.choice(list(_KINDS), p=list(_KINDS.values())))
    levels = np.full(gpus, 0.0 if kind == "idle" else 0.15 + 0.82 * rng.beta(1.5, 1.5))
    trouble = rng.random()
    if gpus > 1 and trouble < (0.12 if gpus == 4 else 0.04):
        levels[np.arange(gpus) % 4 != 0] = 0  # every rank of a node landed on GPU 0
    elif gpus > 1 and trouble < 0.24:
        straggler = rng.integers(gpus)  # it works all the time, and the others wait for it
        levels[np.arange(gpus) != straggler] *= rng.uniform(0.35, 0.7)

    roof = rng.uniform(0.25, 0.85)
    other = roof * rng.uniform(0.12, 0.7)
    pipe, dram = {"memory": (other, roof), "compute": (roof, other)}.get(kind, (0.002, 0.003))
    mix = list(_PIPE_MIXES)[rng.choice(len(_PIPE_MIXES), p=list(_PIPE_MIXES.values()))]
    is_bursty = rng.random() < 0.3
    return Workload(
        kind=kind,
        levels=levels,
        start_up_s=min(rng.uniform(5, 90), duration_s / 10)
        if rng.random() < 0.92
        else duration_s * rng.uniform(0.2, 0.4),
        tail_s=0 if rng.random() < 0.94 else duration_s * rng.uniform(0.15, 0.3),
        period_s=min(rng.uniform(120, 900), duration_s / 3),
        duty=rng.uniform(0.3, 0.7) if is_bursty else 1.0,
        lull=rng.uniform(0.1, 0.3),
        pipes=tuple(pipe * share for share in mix),
        dram=dram,
        watts=_WATTS_WHEN_BUSY[kind] * rng.uniform(0.85, 1.15),
        hbm_fraction=0.0 if kind == "idle" else 0.03 + 0.92 * rng.beta(1.2, 1.35),
        nvlink_bytes_s=0.0 if gpus == 1 or rng.random() < 0.4 else 10 ** rng.uniform(7, 10.3),
    )
