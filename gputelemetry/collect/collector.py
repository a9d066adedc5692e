"""Record a live trace from Python, with `Collector`."""

import os
import shutil
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from gputelemetry.collect.link import SamplerLink
from gputelemetry.collect.request import Request, why_dcgm_is_off
from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.errors import TelemetryError, quoted, warn

if TYPE_CHECKING:
    import polars as pl

    from gputelemetry.api.profile import JobProfile

_LONGEST_MARK = 200  # so that its message is written to the pipe in one piece
_running: "set[Collector]" = set()  # keeps a collector sampling after the user's last reference to it is gone


class Collector:
    """A collector records this node's GPUs while a `with` block runs, or from `start` to `stop`.

    It can be given wherever its trace's path can: `gt.classify(collector)`, `gt.read(collector)`. Once it has started,
    whatever goes wrong in it is a `TelemetryWarning`, never an exception in your code.

    Args:
        path: A folder, which gets a new file for each run; or a `.csv` file. Without it, the trace is a temporary
            file that lasts as long as the collector does.
        interval: Seconds between samples.
        duration: Stop sampling after so many seconds.
        all_gpus: Record every GPU that the driver shows, not only the job's.
        job: The job id for the samples, in place of Slurm's.
        dcgm: Whether to ask DCGM for pipe activity on GPUs before Hopper, which locks profilers out of the whole node.
            By default it is asked unless this process runs under Nsight.

    >>> with gt.Collector("trace") as collector:  # doctest: +SKIP
    ...     collector.mark("train")
    ...     train()
    >>> collector.classify()  # doctest: +SKIP
    >>> collector.phases()  # doctest: +SKIP
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        interval: float = 1.0,
        duration: float | None = None,
        all_gpus: bool = False,
        job: str | int | None = None,
        dcgm: bool | None = None,
    ) -> None:
        check_arguments(Collector.__init__, locals())
        self._request = Request(
            "" if path is None else str(Path(path).expanduser().absolute()),
            float(interval),
            None if duration is None else float(duration),
            bool(all_gpus),
            None if job is None else str(job),
            dcgm_is_off=why_dcgm_is_off(dcgm),
        )
        self._sampler: SamplerLink | None = None
        self._notes: list[str] = []

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Collector: {(self._sampler.path or 'no trace') if self._sampler else 'not started'}>"

    @property
    def path(self) -> Path:
        """The path of the trace that this collector writes."""
        if (path := self._started().path) is None:
            raise TelemetryError("the collector failed to start, so there is no trace.", "See its warning for why.")
        return path

    def start(self) -> Self:
        """Start sampling, and return once the first samples are written. With no GPU, raise `TelemetryError`."""
        if self._sampler:
            raise TelemetryError("this collector has already been started.", "Make a new one for each run.")
        request = self._request
        if not request.path:
            request = replace(request, path=tempfile.mkdtemp(prefix="gputelemetry-"))
        sampler = None
        try:
            self._sampler = sampler = SamplerLink(request, self._notes.append)
        finally:
            weakref.finalize(self, _clean_up, os.getpid(), sampler, None if self._request.path else request.path)
        _running.add(self)
        while self._notes:
            warn(self._notes.pop(0))
        return self

    def mark(self, name: str) -> None:
        """Begin a phase, which lasts until the next mark. Marks are kept in the trace."""
        name, sampler = str(name), self._started()
        if not name.strip() or len(name) > _LONGEST_MARK:
            raise TelemetryError(f"a mark is named {quoted(name)}.", f"Give 1 to {_LONGEST_MARK} characters.")
        sampler.listen()
        if not sampler.mark(name):
            self._notes.append("a mark was not recorded, because sampling has ended.")
        while self._notes:
            warn(self._notes.pop(0))

    def stop(self) -> None:
        """Take a closing sample and end. Stopping again does nothing."""
        self._started().stop()
        _running.discard(self)
        while self._notes:
            warn(self._notes.pop(0))

    def samples(self) -> "pl.DataFrame":
        """Give the samples so far, as `read` gives them."""
        from gputelemetry.api.read import read

        return read(self.path)

    def classify(self) -> "JobProfile":
        """Give the verdict on the samples so far."""
        from gputelemetry.api.analysis import classify

        return classify(self.path)

    def phases(self) -> "pl.DataFrame":
        """Give a row for each phase so far, as `phases` gives them."""
        from gputelemetry.api.phases import phases

        return phases(self.path)

    def _started(self) -> SamplerLink:
        if self._sampler is None:
            raise TelemetryError("the collector has not been started.", "Use it in a with block, or call start().")
        return self._sampler


def _clean_up(owner: int, sampler: SamplerLink | None, temporary_folder: str | None) -> None:
    if sampler:
        sampler.stop()
    if temporary_folder and os.getpid() == owner:
        shutil.rmtree(temporary_folder, ignore_errors=True)
