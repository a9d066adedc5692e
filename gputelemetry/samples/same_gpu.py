"""Check that the rows under one node and index are from one GPU at a time."""

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Ints
from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.core.schema import SECOND, as_datetime

_AT_ONCE_US = SECOND // 10
_CURE = (
    "If a column tells the machines apart, give --map COLUMN=node. If each has a file of its own, name the files after"
    " them, and give --map HOST_COLUMN=ignore. In one file, --map INDEX_COLUMN=ignore numbers the GPUs by these ids."
)


def card(column: str = "gpu_uuid") -> pl.Expr:
    """A UUID in one spelling. That of a MIG instance does not name its card."""
    uuid = pl.col(column).cast(pl.String).str.to_lowercase()
    return pl.when(~uuid.str.starts_with("mig-")).then(uuid.str.strip_prefix("gpu-")).alias("card")


def refuse_two_gpus_as_one(rows: pl.DataFrame, order: Ints, series: Ints) -> None:
    """A card that is swapped changes its id once; two cards take turns. `order` sorts the rows by `series` and time."""
    for name in (name for name in ("gpu_uuid", "pci_bus_id") if name in rows):
        named = order[rows[name].is_not_null().to_numpy()[order]] if rows[name].has_nulls() else order
        ids, own = rows[name].to_physical().fill_null(0).to_numpy()[named], series[named]
        change = np.flatnonzero((ids[1:] != ids[:-1]) & (own[1:] == own[:-1]))
        if not len(change):
            continue
        turns = rows[named[change], ["node", "gpu", "time", name]].with_columns(
            other=rows[name].gather(named[change + 1]),
            other_time=rows["time"].gather(named[change + 1]),
            is_back_at_once=np.append(np.diff(change) == 1, False) & (ids[change] == ids.take(change + 2, mode="clip")),
        )
        one, other = card(name), card("other")
        clashes = turns.filter(
            (pl.col("other_time") - pl.col("time") < _AT_ONCE_US) | pl.col("is_back_at_once"),
            ~(one.str.starts_with(other) | other.str.starts_with(one)),  # an id may have been cut short
        )
        for node, gpu, time, first, second, *_ in clashes.head(1).iter_rows():
            when = f"{as_datetime(time):%Y-%m-%d %H:%M:%S} UTC"
            raise TelemetryError(
                f"GPU {gpu} of {quoted(node)} is both {quoted(first)} and {quoted(second)}, at {when}.", _CURE
            )
