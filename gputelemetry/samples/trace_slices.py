"""A trace's finished samples: whole in memory, or on disk as stretches of time that each fit."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from gputelemetry.core.tally import Tally
from gputelemetry.samples.align import SWEEP_US, aligned
from gputelemetry.samples.consolidate import consolidate
from gputelemetry.samples.spill import ALL_TIME, Spill, SpillFolder, WaitingRows, between, read_spills

PART_ROWS = 2**19  # the engine has a part on each of its threads, and needs some 400 bytes for a row
_MARGIN_US = 8 * SWEEP_US  # the rows of one sweep can follow one another for several times `SWEEP_US`


@dataclass(frozen=True)
class TracePart:
    """One slice of a trace: consolidated and aligned samples with `start` <= time < `end`."""

    start: int
    end: int
    content: pl.DataFrame | Spill
    folder: SpillFolder | None = None  # held here, so that it is not removed

    def samples(self) -> pl.DataFrame:
        return next(read_spills([self.content], *ALL_TIME)) if isinstance(self.content, Spill) else self.content

    @property
    def columns(self) -> list[str]:
        return self.samples().columns

    @property
    def last(self) -> int:
        return int(self.samples()["time"].to_numpy().max())

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the samples themselves, since a copy may outlive the temporary folder."""
        return type(self), (self.start, self.end, self.samples())


def parts_of(rows: WaitingRows, tally: Tally) -> list[TracePart]:
    if not rows.is_spilled:
        return [TracePart(*ALL_TIME, _aligned(consolidate(rows.frames, tally), tally))]
    parts, folder = [], SpillFolder()
    for start, end in rows.stretches(PART_ROWS):
        if (own := [rows.between(start, end)])[0].is_empty():  # in a list, for `consolidate` to empty
            continue
        as_they_came = consolidate(own, tally)
        if (samples := _aligned(as_they_came, tally)).height < as_they_came.height:
            # A sweep's rows may lie on both sides of a cut.
            wider = aligned(consolidate([rows.between(start - _MARGIN_US, end + _MARGIN_US)], Tally()))
            samples = next(between([wider], start, end))
        parts += [TracePart(start, end, spill, folder) for spill in folder.write([samples] if samples.height else [])]
    return parts


def _aligned(rows: pl.DataFrame, tally: Tally) -> pl.DataFrame:
    samples = aligned(rows) if any(column.has_nulls() for column in rows) else rows
    tally.rows_merged += rows.height - samples.height
    return samples
