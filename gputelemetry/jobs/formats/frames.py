"""Tables of jobs that have typed columns: Parquet files, and polars, pandas or Arrow frames."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from gputelemetry.files.source import Source
from gputelemetry.jobs.context import RecordsContext
from gputelemetry.jobs.formats import headers
from gputelemetry.jobs.formats.json_values import text_of

_MOST_BYTES = 2**31


def read(source: Source, context: RecordsContext) -> Iterator[pl.DataFrame]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    content = source.path if source.is_plain else pa.BufferReader(source.read_all(_MOST_BYTES) or b"")
    try:
        with pq.ParquetFile(content) as file:
            names = file.schema_arrow.names
            # It may be a large file of samples, given by mistake.
            known = [names[at] for at in headers.positions(names).values()]
            frame = pl.DataFrame(file.read(known) if headers.names_jobs(names) else file.schema_arrow.empty_table())
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = f"this Parquet file is cut short or damaged ({str(error).strip()})."
        raise context.error(cause, "Export or copy the file again.") from error
    yield fields(frame, context)


def fields(given: Any, context: RecordsContext) -> pl.DataFrame:
    frame = _to_polars(given)
    cells = {at: _as_text(frame[:, at], context) for at in headers.positions(frame.columns).values()}
    return headers.as_fields(frame.columns, cells, pl.int_range(1, frame.height + 1, eager=True), context, None)


def _to_polars(frame: Any) -> pl.DataFrame:
    if not hasattr(frame, "reset_index"):
        return frame.collect() if isinstance(frame, pl.LazyFrame) else pl.DataFrame(frame)
    # In pandas the id is often the index, and a column of objects can mix lists, numbers and text.
    frame = frame.reset_index(drop=not set(frame.index.names) - {None, *frame.columns})
    frame = frame.loc[:, ~frame.columns.duplicated()].rename(columns=str)
    objects = {name: frame[name].map(_object_as_text) for name, dtype in frame.dtypes.items() if dtype == "object"}
    return pl.from_pandas(frame.assign(**objects))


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
