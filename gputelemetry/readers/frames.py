"""Tables that already have typed columns: Parquet files, and polars, pandas or Arrow frames."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from gputelemetry.core.errors import TelemetryError
from gputelemetry.files.source import Source
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.layouts import Tables

FORMAT = "Parquet"
_BATCH_ROWS = 2**18


def sniff(source: Source) -> bool:
    return source.head.startswith(b"PAR1")


def read(source: Source, context: ReadContext) -> Iterator[pl.DataFrame]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    tables = Tables(context)
    content = source.path if source.is_plain else pa.BufferReader(source.read_all(2**31) or b"")
    try:
        with pq.ParquetFile(content) as file:
            table = tables.under(file.schema_arrow.names)
            first_row = 1
            for batch in file.iter_batches(_BATCH_ROWS):
                cells = pl.DataFrame(batch)
                yield table.samples(cells, pl.int_range(first_row, first_row + cells.height, eager=True))
                first_row += cells.height
    except (pa.ArrowException, OSError) as error:
        cause = f"this Parquet file is cut short or damaged ({str(error).strip()})."
        raise context.error(cause, "Export or copy the file again.") from error
    yield from tables.rest()


def is_frame(candidate: object) -> bool:
    return isinstance(candidate, pl.DataFrame | pl.LazyFrame) or hasattr(candidate, "__arrow_c_stream__")


def read_frame(frame: Any, context: ReadContext) -> Iterator[pl.DataFrame]:
    cells, tables = to_polars(frame), Tables(context)
    if cells.height:
        yield tables.under(cells.columns).samples(cells, pl.int_range(1, cells.height + 1, eager=True))
    yield from tables.rest()


def to_polars(frame: Any) -> pl.DataFrame:
    if isinstance(frame, pl.LazyFrame):
        return frame.collect()
    if not hasattr(frame, "reset_index"):
        return frame if isinstance(frame, pl.DataFrame) else pl.DataFrame(frame)
    # In pandas the time is often the index.
    if frame.index.name is None and frame.index.dtype.kind in "Mm":
        frame = frame.rename_axis("time")
    frame = frame.reset_index(drop=not any(frame.index.names))
    mixed = {name: "string" for name, dtype in frame.dtypes.items() if dtype == "object"}
    try:
        return pl.from_pandas(frame.astype(mixed).rename(columns=str))
    except (ValueError, TypeError) as error:
        raise TelemetryError(f"the frame cannot be read: {error}.", "Give flat, distinct columns.") from error
