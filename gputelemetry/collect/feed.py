"""Run a tool that prints readings for ever as a child process, and keep its latest ones."""

import subprocess
import threading
import time
from collections.abc import Callable

from gputelemetry.collect.probe import Note
from gputelemetry.core.errors import quoted
from gputelemetry.readers.trace_format import Values

_LONGEST_LINE = 2**16
_LONGEST_PAUSE_S = 60.0


class Feed:
    """A feed runs a tool and keeps each GPU's latest reading. `parse` gives a line's GPU and values, or None.

    A tool that has worked is started again when it ends: Slurm signals every process of a job, and daemons restart.
    With `skip_first`, a GPU's first reading after each start is not believed.
    """

    def __init__(
        self,
        command: list[str],
        interval: float,
        parse: Callable[[str], tuple[str, Values] | None],
        note: Note,
        *,
        skip_first: bool = False,
    ) -> None:
        self._command, self._interval, self._parse, self._note = command, interval, parse, note
        self._skip_first = skip_first
        self._latest: dict[str, tuple[float, Values]] = {}
        self._child: subprocess.Popen[str] | None = None
        self._has_answered, self._is_closed = threading.Event(), threading.Event()
        self._failure = "it printed nothing"
        threading.Thread(target=self._keep_running, daemon=True).start()

    def failure(self, timeout_s: float) -> str | None:
        """Wait for the first reading. If none comes, end the tool and say why."""
        has_answered = self._has_answered.wait(timeout_s)
        if self._latest:
            return None
        self.close()
        return self._failure if has_answered else "it gave no reading in time"

    def latest(self, gpu: str) -> Values:
        """Give a GPU's latest values, or none once they are stale: a tool that hangs must not pass for a steady GPU."""
        then, values = self._latest.get(gpu, (0, {}))
        return values if time.monotonic() - then <= 1.5 * self._interval + 0.25 else {}

    def close(self) -> None:
        self._is_closed.set()
        if child := self._child:
            child.terminate()
            try:
                child.wait(1)
            except subprocess.TimeoutExpired:
                child.kill()

    def _keep_running(self) -> None:
        pause = 0.5
        while True:
            if self._run_once():
                pause = 0.5
            self._has_answered.set()
            if not self._latest or self._is_closed.wait(pause):
                return
            self._note(f"{self._command[0]} ended and is being started again; its columns are empty meanwhile.")
            pause = min(2 * pause, _LONGEST_PAUSE_S)

    def _run_once(self) -> bool:
        """Run the tool until it ends, and tell whether it gave any reading."""
        try:
            self._child = child = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
        except OSError as error:
            self._failure = f"it cannot be run: {error.strerror}"
            return False
        seen = set[str]()
        with child:
            while child.stdout and (line := child.stdout.readline(_LONGEST_LINE)):
                if reading := self._parse(line):
                    gpu, values = reading
                    self._latest[gpu] = time.monotonic(), {} if self._skip_first and gpu not in seen else values
                    seen.add(gpu)
                    self._has_answered.set()
                elif line.strip():
                    self._failure = f"it said {quoted(line.strip(), 200)}"
        return bool(seen)
