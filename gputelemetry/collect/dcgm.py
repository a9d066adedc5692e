"""Pipe and DRAM activity from `dcgmi dmon`, for GPUs before Hopper."""

import re
import shutil
import subprocess
import time
from collections.abc import Collection
from functools import partial

from gputelemetry.collect.feed import Feed
from gputelemetry.collect.probe import Note
from gputelemetry.core.counters import COUNTERS
from gputelemetry.core.errors import quoted
from gputelemetry.readers.trace_format import Values

_UUID_FIELD = 54
_COLUMNS = {counter.dcgm_id: name for name, counter in COUNTERS.items() if counter.dcgm_id}
# One field that a model or DCGM's version lacks fails the whole request: usually the integer pipe, FP64 or NVLink.
_ATTEMPTS = (
    tuple(sorted(_COLUMNS)),
    tuple(sorted(_COLUMNS.keys() - {1016})),
    (1001, 1002, 1003, 1004, 1005, 1007, 1008),
    (1004, 1005),
)
_TIMEOUT_S = 10.0
_SHORTEST_INTERVAL_S = 0.1
# Rows of MIG instances start with GPU-I, and their card's row covers them. A long cell is cut, and ends in dots.
_CARD_ROW = re.compile(r"\s*GPU\s+(\d+)\s+(GPU-[0-9a-fA-F-]{8,36})\.*(.*)")
_READING = re.compile(r"\d{1,14}(\.\d+)?")  # neither N/A, a sentinel, nor a number that was cut


def open_dcgm(uuids: Collection[str], interval: float, note: Note) -> Feed | str:
    """A feed of these GPUs' activity by UUID, or the reason why there is none."""
    if not shutil.which("dcgmi"):
        return "dcgmi is not installed"
    deadline, interval = time.monotonic() + _TIMEOUT_S, max(interval, _SHORTEST_INTERVAL_S)
    # Watching the other GPUs as well would lock their jobs' profilers out.
    entities = _entities(uuids)
    if isinstance(entities, str):
        return f"dcgmi does not work ({entities})"
    failure = None
    for fields in _ATTEMPTS:
        if time.monotonic() > deadline:
            break
        command = ["dcgmi", "dmon", "-e", ",".join(map(str, (_UUID_FIELD, *fields)))]
        command += ["-i", ",".join(entities), "-d", str(round(1000 * interval))]
        # Until the counters have run for an interval, they can read zero.
        feed = Feed(command, interval, partial(_reading, uuids, fields), note, skip_first=True)
        if (failure := feed.failure(deadline - time.monotonic())) is None:
            return feed
    return f"dcgmi does not work ({failure or 'it gave no reading in time'})"


def _entities(uuids: Collection[str]) -> list[str] | str:
    """DCGM's numbers for these GPUs, which are not NVML's inside a cgroup; or what went wrong."""
    command = ["dcgmi", "dmon", "-e", str(_UUID_FIELD), "-c", "1"]
    try:
        listing = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return "it did not answer in time"
    except OSError as error:
        return f"it cannot be run: {error.strerror}"
    rows = [row for line in listing.stdout.splitlines() if (row := _CARD_ROW.match(line))]
    if not rows:
        return f"it said {quoted(' '.join((listing.stdout + listing.stderr).split()), 200)}"
    return [row[1] for row in rows if _whole_uuid(row[2], uuids)] or "it does not list these GPUs"


def _reading(uuids: Collection[str], fields: tuple[int, ...], line: str) -> tuple[str, Values] | None:
    if not (row := _CARD_ROW.match(line)) or not (uuid := _whole_uuid(row[2], uuids)):
        return None
    cells = row[3].split()
    if len(cells) != len(fields):  # an absent value is a blank, so there is no telling which is which
        return uuid, {}
    named = zip(fields, cells, strict=True)
    return uuid, {_COLUMNS[field]: float(cell) for field, cell in named if _READING.fullmatch(cell)}


def _whole_uuid(printed: str, uuids: Collection[str]) -> str | None:
    matches = [uuid for uuid in uuids if uuid.startswith(printed)]
    return matches[0] if len(matches) == 1 else None
