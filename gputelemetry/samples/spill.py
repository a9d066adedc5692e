"""Let rows that do not fit in memory wait on disk, and take them back a stretch of time at once."""

import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from gputelemetry.core.errors import TelemetryError
from gputelemetry.core.schema import FOREVER

ALL_TIME = (-FOREVER, FOREVER)
_TIMES_FOR_EACH_CUT = 3001  # so many times from each part place a cut to within a few percent
_ROWS_PER_SPILL = 2**16  # few, so that a stretch of time is read back with little else


@dataclass(frozen=True)
class Spill:
    """Where one frame lies in a temporary file. `first` and `last` are its earliest and latest `time`."""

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
    """Yield, whole, each frame that reaches into the time from `start` up to but not including `end`."""
    for spill in spills:
        if spill.first < end and spill.last >= start:
            with spill.path.open("rb") as file:
                file.seek(spill.offset)
                yield pl.read_ipc_stream(file.read(spill.size))


def between(frames: Iterable[pl.DataFrame], start: int, end: int) -> Iterator[pl.DataFrame]:
    """Yield the rows of each frame from `start` up to but not including `end`."""
    return (frame.filter(pl.col("time").is_between(start, end, closed="left")) for frame in frames)


def even_cuts(frames: Iterable[pl.DataFrame], rows: int, most_rows: int, start: int, end: int) -> list[int]:
    """Choose times from `start` to `end` that cut the frames' `rows` into equal parts of about `most_rows` or less.

    They go by where the rows are, which may be a few minutes of that time. If one part will do, no frame is read.
    """
    if (parts := -(-rows // most_rows)) <= 1:
        return [start, end]
    step = most_rows // _TIMES_FOR_EACH_CUT | 1  # odd, so as not to fall in step with sweeps of 4 or 8 GPUs
    times = np.concatenate([frame["time"].gather_every(step).to_numpy().copy() for frame in frames])
    return sorted({start, *np.sort(times)[np.arange(1, parts) * len(times) // parts].tolist(), end})


class SpillFolder:
    """A temporary folder that is made when first needed, and lasts as long as this object."""

    @cached_property
    def _path(self) -> Path:
        path = tempfile.mkdtemp(prefix="gputelemetry-")
        weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        return Path(path)

    def write(self, frames: Iterable[pl.DataFrame]) -> list[Spill]:
        try:
            return write_spills(frames, self._path)
        except OSError as error:
            cause = f"the samples do not fit in memory, and cannot wait in a temporary file: {error}."
            raise TelemetryError(cause, "Set TMPDIR to a folder that has room.") from error


class WaitingRows:
    """A buffer of frames that have a `time`: in memory up to `most_rows`, and past that in a `SpillFolder`."""

    def __init__(self, most_rows: float) -> None:
        self.frames: list[pl.DataFrame] = []
        self._most_rows, self._rows_in_memory = most_rows, 0
        self._spills: list[Spill] = []
        self._changes: list[Callable[[pl.DataFrame], pl.DataFrame]] = []
        self._no_rows = pl.DataFrame()  # with every column that was spilled
        self._folder = SpillFolder()

    @property
    def is_spilled(self) -> bool:
        return bool(self._spills)

    @property
    def columns(self) -> set[str]:
        return {name for frame in (self._no_rows, *self.frames) for name in frame.columns}

    def add(self, frame: pl.DataFrame) -> None:
        self.frames.append(frame)
        self._rows_in_memory += frame.height
        if self._rows_in_memory > self._most_rows:
            self._spill()

    def change(self, change: Callable[[pl.DataFrame], pl.DataFrame]) -> None:
        """Pass the rows through a function that keeps their times, once all have been added."""
        if self.is_spilled:
            self._changes.append(change)
        else:
            self.frames = [change(pl.concat(self.frames, how="diagonal"))]

    def stretches(self, most_rows: int) -> list[tuple[int, int]]:
        """Cut time into stretches of about `most_rows` rows or less, each a start and an end.

        Rows in memory make only one.
        """
        if not self.is_spilled:
            return [ALL_TIME] * bool(self.frames)
        self._spill()
        count = sum(spill.rows for spill in self._spills)
        cuts = even_cuts(read_spills(self._spills, *ALL_TIME), count, most_rows, *ALL_TIME)
        return [(start, end) for start, end in pairwise(cuts) if end > min(spill.first for spill in self._spills)]

    def in_stretches(self, most_rows: int) -> Iterator[pl.DataFrame]:
        return (self.between(start, end) for start, end in self.stretches(most_rows))

    def between(self, start: int, end: int) -> pl.DataFrame:
        """Give the rows of one of the `stretches`, in any order."""
        if not self.is_spilled:
            return pl.concat(self.frames, how="diagonal")
        rows = pl.concat([self._no_rows, *between(read_spills(self._spills, start, end), start, end)], how="diagonal")
        for change in self._changes:
            rows = change(rows)
        return rows

    def _spill(self) -> None:
        if not self.frames:
            return
        rows = pl.concat(self.frames, how="diagonal", rechunk=True)
        self.frames, self._rows_in_memory = [], 0
        self._no_rows = pl.concat([self._no_rows, rows.clear()], how="diagonal")
        order = np.argsort(rows["time"].to_numpy(), kind="stable")
        # Within a spill the rows keep their order, which may save sorting them later.
        parts = (rows[np.sort(order[at : at + _ROWS_PER_SPILL])] for at in range(0, len(order), _ROWS_PER_SPILL))
        self._spills += self._folder.write(parts)
