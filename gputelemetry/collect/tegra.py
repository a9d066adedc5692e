"""Read a Jetson's GPU, which NVML does not serve, through `tegrastats`."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from gputelemetry.collect.feed import Feed
from gputelemetry.collect.probe import Note, Probe
from gputelemetry.core.errors import TelemetryError
from gputelemetry.readers.formats import tegra_line
from gputelemetry.readers.trace_format import Values

_TIMEOUT_S = 10.0
_THE_GPU = "board"


def open_tegra(interval: float, note: Note, cleanup: ExitStack) -> Probe:
    interval = min(interval, 1.0)  # its first line takes an interval to come, and the user's command waits for that
    feed = Feed(["tegrastats", "--interval", str(round(1000 * interval))], interval, _reading, note)
    if failure := feed.failure(_TIMEOUT_S):
        raise TelemetryError(f"tegrastats does not work ({failure}).", "Check that it runs by itself, without sudo.")
    cleanup.callback(feed.close)
    note(tegra_line.BOARD_NOTE)
    note("tegrastats has no pipe or DRAM activity, so those columns are empty and the class will be unknown.")
    return Probe(0, _board_model(), {"source": "tegrastats"}, partial(feed.latest, _THE_GPU))


def _reading(line: str) -> tuple[str, Values] | None:
    return (_THE_GPU, values) if (values := tegra_line.parse(line)) else None


def _board_model() -> str | None:
    try:
        return Path("/proc/device-tree/model").read_text(errors="replace").strip("\0\n")
    except OSError:
        return None
