"""Read pipe and DRAM activity from `dcgmi dmon`, for GPUs before Hopper.

While it watches any GPU, DCGM holds a lock in the driver that every profiler on the node needs.
"""

import re
import shutil
import subprocess
import time
from collections.abc import Callable, Collection
from functools import partial

from gputelemetry.collect.feed import Feed
from gputelemetry.collect.probe import Note, refusal
from gputelemetry.core.counters import COUNTERS
from gputelemetry.core.errors import quoted
from gputelemetry.readers.trace_format import Values

_UUID_FIELD = 54
_COLUMNS = {counter.dcgm_id: name for name, counter in COUNTERS.items() if counter.dcgm_id}
# One field that a model or DCGM's version lacks fails the whole request. The usual ones come last, to be found sooner.
_OFTEN_REFUSED = (1006, 1011, 1012, 1016)
_FIELDS = (*sorted(_COLUMNS.keys() - _OFTEN_REFUSED), *_OFTEN_REFUSED)
_TIMEOUT_S = 10.0
_SHORTEST_INTERVAL_S = 0.1
# Rows of MIG instances start with GPU-I, and their card's row covers them. A long cell is cut, and ends in dots.
_CARD_ROW = re.compile(r"\s*GPU\s+(\d+)\s+(GPU-[0-9a-fA-F-]{8,36})\.*(.*)")
_READING = re.compile(r"\d{1,14}(\.\d+)?")  # neither N/A, a sentinel, nor a number that was cut

Fields = tuple[int, ...]


def open_dcgm(uuids: Collection[str], interval: float, note: Note) -> Feed | str:
    """Start a feed of these GPUs' activity by UUID, or give the reason why there is none."""
    if not shutil.which("dcgmi"):
        return "dcgmi is not installed"
    if isinstance(rows := _sweep(_dmon(()), time.monotonic() + _TIMEOUT_S), str):
        return f"dcgmi does not work ({rows})"
    # DCGM's numbers for these GPUs are not NVML's inside a cgroup.
    if not (entities := [row[1] for row in rows if _whole_uuid(row[2], uuids)]):
        return "dcgmi does not work (it does not list these GPUs)"
    interval = max(interval, _SHORTEST_INTERVAL_S)

    def start(fields: Fields) -> Feed | str:
        command = [*_dmon(fields), "-i", ",".join(entities), "-d", str(round(1000 * interval))]
        # Until the counters have run for an interval, they can read zero.
        feed = Feed(command, interval, partial(_reading, uuids, fields), note, skip_first=True)
        return f"dcgmi does not work ({failure})" if (failure := feed.failure(_TIMEOUT_S)) else feed

    def is_accepted(fields: Fields) -> bool:
        return not isinstance(_sweep([*_dmon(fields), "-i", ",".join(entities)], deadline), str)

    if isinstance(feed := start(_FIELDS), str):
        deadline = time.monotonic() + 2 * _TIMEOUT_S
        # Without root, or beside a profiler, every field is refused; two are enough to tell.
        if any(is_accepted((field,)) for field in _FIELDS[:2]):
            fields = _accepted((), _FIELDS, is_accepted)
            if not isinstance(feed := start(fields), str) and fields != _FIELDS:
                note(refusal("DCGM", [_COLUMNS[field] for field in _FIELDS if field not in fields]))
    return feed


def _accepted(kept: Fields, candidates: Fields, is_accepted: Callable[[Fields], bool]) -> Fields:
    """Give `kept` and all the candidates that DCGM accepts with it. Each try starts a dcgmi, so they go by halves."""
    if is_accepted(kept + candidates):
        return kept + candidates
    if not (half := len(candidates) // 2):
        return kept
    return _accepted(_accepted(kept, candidates[:half], is_accepted), candidates[half:], is_accepted)


def _dmon(fields: Fields) -> list[str]:
    return ["dcgmi", "dmon", "-e", ",".join(map(str, (_UUID_FIELD, *fields)))]


def _sweep(dmon: list[str], deadline: float) -> list[re.Match[str]] | str:
    """Take one sweep with dcgmi, and give the cards' rows, or the reason why that failed."""
    try:
        listing = subprocess.run(
            [*dmon, "-c", "1", "-d", "100"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=deadline - time.monotonic(),
        )
    except subprocess.TimeoutExpired:
        return "it did not answer in time"
    except OSError as error:
        return f"it cannot be run: {error.strerror}"
    rows = [row for line in listing.stdout.splitlines() if (row := _CARD_ROW.match(line))]
    return rows or f"it said {quoted(' '.join((listing.stdout + listing.stderr).split()), 200)}"


def _reading(uuids: Collection[str], fields: Fields, line: str) -> tuple[str, Values] | None:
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
