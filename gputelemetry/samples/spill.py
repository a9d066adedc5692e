"""Let rows that do not fit in memory wait on disk, and take them back a stretch of time at once."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

_TIMES_FOR_EACH_CUT = 3001


@dataclass(frozen=True)
class Spill:
    """One frame, somewhere in a file. `first` and `last` are its earliest and latest `time`."""

    path: Path
    offset: int
    size: int
    rows: int
    first: int
    last: int


def write_spills(frames: Iterable[pl.DataFrame], folder: Path) -> list[Spill]:
    """Write the frames one after another into a new file, which is the caller's to remove."""
    path, spills = folder / f"rows-{uuid.uuid4().hex}.arrows", []
    with path.open("wb") as file:
        for frame in frames:
            offset, times = file.tell(), frame["time"].to_numpy()
            size = file.write(frame.write_ipc_stream(None, compression="lz4").getbuffer())
            spills.append(Spill(path, offset, size, frame.height, int(times.min()), int(times.max())))
    return spills


def read_spills(spills: Iterable[Spill], start: int, end: int) -> Iterator[pl.DataFrame]:
    """The frames that reach into the time from `start` up to but not including `end`, whole."""
    for spill in spills:
        if spill.first < end and spill.last >= start:
            with spill.path.open("rb") as file:
                file.seek(spill.offset)
                yield pl.read_ipc_stream(file.read(spill.size))


def between(frames: Iterable[pl.DataFrame], start: int, end: int) -> Iterator[pl.DataFrame]:
    """The rows of each frame from `start` up to but not including `end`."""
    return (frame.filter(pl.col("time").is_between(start, end, closed="left")) for frame in frames)


def even_cuts(frames: Iterable[pl.DataFrame], rows: int, most_rows: int, start: int, end: int) -> list[int]:
    """Times from `start` to `end` that cut the frames' `rows` rows into equal parts of about `most_rows` at most.

    They go by where the rows are, which may be a few minutes of that time. If one part will do, no frame is read.
    """
    if (parts := -(-rows // most_rows)) <= 1:
        return [start, end]
    step = most_rows // _TIMES_FOR_EACH_CUT | 1  # odd, so as not to fall in step with sweeps of 4 or 8 GPUs
    times = np.concatenate([frame["time"].gather_every(step).to_numpy().copy() for frame in frames])
    return sorted({start, *np.sort(times)[np.arange(1, parts) * len(times) // parts].tolist(), end})
