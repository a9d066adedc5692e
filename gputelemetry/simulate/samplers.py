"""Simulate when each node's sampler reads its GPUs, and which of the rows arrive."""

from dataclasses import dataclass

import numpy as np

from gputelemetry.core.arrays import Array
from gputelemetry.core.errors import TelemetryError
from gputelemetry.simulate.schedule import GPUS_PER_NODE

INTERVAL_S = 10
_LARGEST_SHARE = 0.5


@dataclass(frozen=True)
class Irregularity:
    """Irregularity is how far the samplers are from a perfect beat. `Machine` describes the three shares."""

    jitter: float
    drift: float
    loss: float

    def __post_init__(self) -> None:
        for name, share in vars(self).items():
            if not 0 <= share <= _LARGEST_SHARE:
                raise TelemetryError(f"{name} is {share:g}.", f"Give a share from 0 to {_LARGEST_SHARE}, such as 0.01.")


class Samplers:
    """These are the samplers of all nodes. Each takes at most one sample in each interval of the machine's clock."""

    def __init__(self, rng: np.random.Generator, nodes: int, irregularity: Irregularity) -> None:
        self._rng, self._irregularity = rng, irregularity
        self._loop_s = INTERVAL_S * (1 + irregularity.drift * rng.random(nodes))
        # A loop that does not follow the clock began whenever its node came up.
        self._first_s = INTERVAL_S * rng.random(nodes) * (irregularity.drift > 0)

    def sweep(self, seconds: Array) -> tuple[Array, Array]:
        """Give grids of interval × GPU: the seconds from the interval's start to its sample, and whether it has one."""
        due_s = (self._first_s - seconds[:, None]) % self._loop_s
        late_s = due_s + self._irregularity.jitter * INTERVAL_S * self._rng.random(due_s.shape)
        is_due = np.repeat(due_s < INTERVAL_S, GPUS_PER_NODE, axis=1)
        is_kept = self._rng.random(is_due.shape, np.float32) >= self._irregularity.loss
        return np.repeat(late_s, GPUS_PER_NODE, axis=1), is_due & is_kept
