"""Tables of jobs that have typed columns: Parquet files, and polars, pandas or Arrow frames."""

from typing import Any

import polars as pl

from gputelemetry.files.frames import is_pandas, open_parquet, to_polars
from gputelemetry.files.json_text import text_of
from gputelemetry.files.source import Source, row_numbers
from gputelemetry.records.context import RecordsContext
from gputelemetry.records.formats import headers


def read(source: Source, context: RecordsContext) -> pl.DataFrame:
    with open_parquet(source) as file:
        names = file.schema_arrow.names
        # It may be a large file of samples, given by mistake.
        known = [names[at] for at in headers.positions(names).values()]
        return fields(file.read(known) if headers.names_jobs(names) else file.schema_arrow.empty_table(), context)


def fields(given: Any, context: RecordsContext) -> pl.DataFrame:
    if is_pandas(given):  # a column of objects can mix lists, numbers and text
        given = given.loc[:, ~given.columns.duplicated()].rename(columns=str)
        given = given.assign(**{name: given[name].map(_object_as_text) for name in given if given[name].dtype == "O"})
    frame = to_polars(given)
    cells = {at: _as_text(frame[:, at], context) for at in headers.positions(frame.columns).values()}
    return headers.as_fields(frame.columns, cells, row_numbers(frame.height), context, None)


def _object_as_text(value: Any) -> str | None:
    if hasattr(value, "isoformat"):
        return str(value.isoformat())
    value = value.tolist() if hasattr(value, "tolist") else value
    return text_of(list(value) if isinstance(value, tuple | set) else value)


def _as_text(column: pl.Series, context: RecordsContext) -> pl.Series:
    dtype = column.dtype
    if isinstance(dtype, pl.Datetime):
        return column.dt.epoch("us").cast(pl.String) if dtype.time_zone else column.cast(pl.String)
    if isinstance(dtype, pl.Duration):
        return column.dt.total_seconds().cast(pl.String) + " s"
    if dtype.is_float():
        return column.fill_nan(None).cast(pl.Float64).cast(pl.String).str.strip_suffix(".0")
    try:
        if isinstance(dtype, pl.List | pl.Array):
            # The brackets tell a list of one index from a count.
            return "[" + column.cast(pl.List(pl.String)).list.join(",") + "]"
        if not dtype.is_nested():
            return column.cast(pl.String)
    except pl.exceptions.PolarsError:
        pass
    raise context.error(f"the column {column.name} holds {dtype}.", "Give text, numbers, times or lists of them.")
