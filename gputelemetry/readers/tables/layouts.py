"""Choose how to read a table by its header: as samples, or as series."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import polars as pl

from gputelemetry.core import limits
from gputelemetry.core.errors import JobTableError
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.series.points import Points
from gputelemetry.readers.series.tables import LongTable, WideTable, series_columns
from gputelemetry.readers.tables.table import Table

AnyTable: TypeAlias = Table | LongTable | WideTable


class Tables:
    """The tables of one input. Those of series give their samples only at the end, through `rest`."""

    def __init__(self, context: ReadContext) -> None:
        self._context = context
        self._points: Points | None = None

    def known_in(self, names: Sequence[str]) -> int:
        """How many of a line's cells are headers that we know; 0 unless they give us something to read."""
        headers = self._context.match(names)
        readable = len(headers.counters) + len(series_columns(headers)) + headers.is_long
        return readable and readable + len(headers.roles)

    def under(self, names: Sequence[str], *, dcgm: bool = False) -> AnyTable:
        if {"bound", "activity_mean"} <= set(names):
            cure = "Give the samples that it was made from. A job table goes to report or scaling, or to gt.study."
            raise JobTableError("this is a job table or another result, not GPU samples.", cure, self._context.name)
        headers = self._context.match(names[: limits.COLUMNS])
        if len(names) > limits.COLUMNS or not (headers.is_long or series_columns(headers)):
            return Table(names, self._context, dcgm=dcgm)
        time = headers.roles.get("time")
        self._points = self._points or Points(self._context, time.scale if time else None)
        return (LongTable if headers.is_long else WideTable)(headers, self._points, self._context)

    def rest(self) -> Iterator[pl.DataFrame]:
        if self._points:
            yield from self._points.samples()
