"""Bring rows in any order to the one form that the store and the metrics work on.

That form is sorted by (node, gpu, time), with one row for each. Rows of two cards are never merged into one.
"""

from functools import partial
from typing import Any

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Bools, Floats, Ints, changes, run_starts
from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.core.executors import side_by_side
from gputelemetry.core.schema import KEYS, SAMPLES, SECOND, as_datetime
from gputelemetry.core.tally import Tally

_AT_ONCE_US = SECOND // 10  # no card is swapped this fast
_TWO_CARDS_CURE = (
    "If a column tells the machines apart, give --map COLUMN=node. If each has a file of its own, name the files after"
    " them, and give --map HOST_COLUMN=ignore. In one file, --map INDEX_COLUMN=ignore numbers the GPUs by these ids."
)
_FEW_ROWS = 10_000  # fewer are not worth threads


def consolidate(batches: list[pl.DataFrame], tally: Tally) -> pl.DataFrame:
    """Sort rows, and merge those of the same GPU and time. Of conflicting values the larger stays.

    Empties `batches`, and works a column at a time, so that the rows are never in memory twice.
    """
    rows = pl.concat(batches, how="diagonal")
    rows = pl.DataFrame([rows[name] for name in SAMPLES if name in rows])
    batches.clear()
    series, time = _series_keys(rows), rows["time"].to_numpy()

    # Dumps are nearly always in time order, and then a stable sort by series alone does the whole job.
    order: Ints = np.argsort(series, kind="stable")
    new_series = changes(series[order])
    sorted_time = time.take(order, mode="wrap")  # which spares the check of bounds
    if ((sorted_time[1:] < sorted_time[:-1]) & ~new_series[1:]).any():
        by_time = np.argsort(time, kind="stable")
        order = by_time[np.argsort(series[by_time], kind="stable")]
        sorted_time = time[order]

    refuse_two_gpus_as_one(rows, order, series)
    new_sample = new_series | changes(sorted_time)
    if not new_sample.all():
        order, new_sample = _without_copies(rows, order, new_sample, tally)
    if not new_sample.all():
        rows, order = _merge_repeats(rows, order, new_sample, tally)
    if rows.height < _FEW_ROWS:
        return rows.rechunk()[order]
    columns = rows.to_dict()
    # One large block gets huge pages, which are five times quicker to fault in than many small ones.
    narrow = [name for name, dtype in rows.schema.items() if dtype == pl.Float32 and rows[name].count()]
    room = dict(zip(narrow, np.empty((len(narrow), len(order)), np.float32), strict=True))
    del rows

    def taken_out(name: str) -> pl.Series:
        return _gathered(columns.pop(name), order, room.get(name))

    return pl.DataFrame(side_by_side([partial(taken_out, name) for name in columns]))


def _gathered(column: pl.Series, order: Ints, out: Floats | None = None) -> pl.Series:
    """Take a column's values in the given order, through numpy where possible, which needs half of polars' time.

    Samples never hold NaN, so NaN can stand for null on the way.
    """
    if column.null_count() == len(column):
        return column.clear(len(order))
    if column.dtype.is_float() or (column.dtype.is_integer() and not column.null_count()):
        values = np.concatenate([part.to_numpy() for part in nans_for_nulls(column).get_chunks()])
        return pl.Series(column.name, values.take(order, out=out, mode="wrap"), nan_to_null=column.has_nulls())
    return column.rechunk()[order]


def as_floats(column: pl.Series, dtype: type[np.floating[Any]]) -> Floats:
    """Copy a column of numbers into one array, with NaN for null."""
    if column.dtype != pl.Float32 and (column.dtype != pl.Int64 or column.has_nulls()):
        column = column.cast(pl.Float64)
    with np.errstate(over="ignore"):
        return np.concatenate([part.to_numpy() for part in nans_for_nulls(column).get_chunks()], dtype=dtype)


def nans_for_nulls(column: pl.Series) -> pl.Series:
    """Fill the nulls of floats with NaN on their way to numpy. `to_numpy` would do it in five times the time."""
    return column.fill_null(np.nan) if column.has_nulls() else column


def series_starts(samples: pl.DataFrame) -> Ints:
    """Find where each GPU's rows start in consolidated samples."""
    return run_starts(samples["node"].to_physical().to_numpy(), samples["gpu"].to_numpy())


def label_runs(column: pl.Series) -> Ints:
    """Find the rows at which a categorical column starts or changes its value, null included."""
    if column.null_count() == len(column):
        return np.zeros(min(len(column), 1), np.intp)
    return run_starts(column.to_physical().fill_null(2**32 - 1).to_numpy())


def _series_keys(rows: pl.DataFrame) -> Ints:
    """Number the GPUs in order of node name and index, in 16 bits if possible: numpy radix-sorts those."""
    node, names = rows["node"].to_physical().to_numpy(), pl.Categories()
    codes = np.array(sorted(np.bincount(node).nonzero()[0].tolist(), key=names.__getitem__))
    gpu = rows["gpu"].to_numpy()
    per_node = int(gpu.max()) + 1
    dtype = np.uint16 if len(codes) * per_node <= 2**16 else np.int64
    first_key = np.zeros(codes.max() + 1, dtype)
    first_key[codes] = np.arange(len(codes)) * per_node
    keys: Ints = first_key.take(node) + gpu.astype(dtype)
    return keys


def _without_copies(rows: pl.DataFrame, order: Ints, new_sample: Bools, tally: Tally) -> tuple[Ints, Bools]:
    """Drop from `order` the rows that repeat the one before exactly, as when a dump is given twice. Most repeats do."""
    copies = np.flatnonzero(~new_sample)
    for column in rows.drop(*KEYS):
        if len(copies):
            is_same = _gathered(column, order[copies]).eq_missing(_gathered(column, order[copies - 1]))
            copies = copies[is_same.to_numpy()]
    tally.rows_merged += len(copies)
    return np.delete(order, copies), np.delete(new_sample, copies)


def _merge_repeats(rows: pl.DataFrame, order: Ints, new_sample: Bools, tally: Tally) -> tuple[pl.DataFrame, Ints]:
    """Append one merged row for each repeated sample, and return an order that picks it instead."""
    sample = np.cumsum(new_sample) - 1
    repeated = ~(new_sample & np.append(new_sample[1:], True))
    values = [name for name in rows.columns if name not in KEYS]
    merged = (
        rows[order[repeated]]
        .with_columns(pl.col(pl.Categorical).exclude("node").cast(pl.String))
        .with_columns(sample=pl.Series(sample[repeated]).set_sorted())
        .group_by("sample", maintain_order=True)
        .agg(pl.col(*KEYS).first(), pl.col(values).max(), pl.col(values).min().name.suffix("_least"))
    )
    tally.rows_merged += int((~new_sample).sum())
    tally.conflicts += sum(int((merged[name] != merged[f"{name}_least"]).sum()) for name in values)

    order = order[new_sample]
    order[merged["sample"].to_numpy()] = rows.height + np.arange(merged.height)
    return pl.concat([rows, merged.select(rows.columns).cast(rows.schema)]), order


def card(column: str = "gpu_uuid") -> pl.Expr:
    """Give a GPU's UUID in one spelling, or null for that of a MIG instance, which does not name its card."""
    uuid = pl.col(column).cast(pl.String).str.to_lowercase()
    return pl.when(~uuid.str.starts_with("mig-")).then(uuid.str.strip_prefix("gpu-")).alias("card")


def refuse_two_gpus_as_one(rows: pl.DataFrame, order: Ints, series: Ints) -> None:
    """Raise an error if two cards' ids take turns under one node and index. A swapped card changes the id only once.

    `order` sorts the rows by `series` and time.
    """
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
                f"GPU {gpu} of {quoted(node)} is both {quoted(first)} and {quoted(second)}, at {when}.", _TWO_CARDS_CURE
            )
