"""What the user asked the sampler for, and what the scheduler's environment adds."""

import os
import re
import socket
from dataclasses import dataclass

from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.core.hosts import short_host

_JOB_ID = re.compile(r"\w[\w.+-]{0,99}", re.ASCII)


@dataclass(frozen=True)
class Request:
    """With `once_per_step`, a GPU is left to any other task of the Slurm step that already records it."""

    path: str
    interval: float
    duration: float | None
    all_gpus: bool
    job: str | None
    once_per_step: bool = False

    def __post_init__(self) -> None:
        if not 0.01 <= self.interval <= 3600:
            raise TelemetryError(f"--interval is {self.interval}.", "Give seconds, from 0.01 to 3600.")
        if self.duration is not None and not self.duration > 0:
            raise TelemetryError(f"--duration is {self.duration}.", "Give seconds, above 0.")
        if self.job is not None and not _JOB_ID.fullmatch(self.job):
            cure = "Give up to 100 letters, digits and _.+- that start with a letter or a digit."
            raise TelemetryError(f"--job is {quoted(self.job)}.", cure)

    @property
    def job_id(self) -> str | None:
        return self.job or os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID") or None


def node_name() -> str:
    """Slurm's name for this node, which is the one in its records, or else the host's."""
    return re.sub(r"[^\w.-]", "_", short_host(os.environ.get("SLURMD_NODENAME") or socket.gethostname())) or "node"
