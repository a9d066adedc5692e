"""Stretches of time, as tables with `from` and `to` in microseconds. `to` is not part of a stretch."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np
import polars as pl

from gputelemetry.core.schema import FOREVER, HOUR
from gputelemetry.files.period import Period

STRETCHES = pl.Schema({"from": pl.Int64, "to": pl.Int64})
# The stretch of a row that has a `start` and an `end`. One of no length still has a place in time.
FROM_START_TO_END = (
    pl.col("start").cast(pl.Int64).alias("from"),
    pl.max_horizontal(pl.col("end").cast(pl.Int64), pl.col("start").cast(pl.Int64) + 1).alias("to"),
)


class HasEnds(Protocol):
    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...


def stretches_of(entries: Iterable[HasEnds]) -> pl.DataFrame:
    return pl.DataFrame([(entry.start, entry.end) for entry in entries], STRETCHES, orient="row")


def one_stretch(since: int, until: int) -> pl.DataFrame:
    return pl.DataFrame([(since, until)], STRETCHES, orient="row")


def touches(own: pl.DataFrame, stretches: pl.DataFrame) -> pl.Series:
    """Tell whether each of one table's `own` stretches overlaps any of the other `stretches`."""
    stretches = stretches.sort("from")
    reach = np.append(-FOREVER, stretches["to"].cum_max().to_numpy())
    return pl.Series(reach[stretches["from"].to_numpy().searchsorted(own["to"].to_numpy())] > own["from"].to_numpy())


def joined_up(stretches: pl.DataFrame, *, across: int = 0, by: tuple[str, ...] = (), **more: pl.Expr) -> pl.DataFrame:
    """Join the stretches that overlap or are at most `across` apart, and that are alike in the columns `by`.

    `more` are further columns, as aggregates of the stretches that were joined.
    """
    reach = pl.col("to").cum_max().shift()
    is_first = (pl.col("from") - across > (reach.over(by) if by else reach)).fill_null(True)
    groups = stretches.sort(*by, "from").group_by(stretch=is_first.cum_sum(), maintain_order=True)
    return groups.agg(pl.first(*by, "from"), pl.max("to"), **more).drop("stretch")


def whole_hours(stretches: pl.DataFrame) -> pl.DataFrame:
    return stretches.select(pl.col("from") // HOUR * HOUR, pl.col("to") + -pl.col("to") % HOUR)


def hull(*stretches: pl.DataFrame) -> Period:
    """Give the shortest period that holds all the stretches, of which there must be some."""
    return Period(*pl.concat(stretches).select(pl.min("from"), pl.max("to")).row(0))
