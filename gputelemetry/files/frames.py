"""Tables that already have typed columns: Parquet files, and polars, pandas or Arrow frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import polars as pl

from gputelemetry.core.errors import TelemetryError
from gputelemetry.files.source import Source

_MOST_BUFFERED_BYTES = 2**31  # a Parquet file that is compressed or piped must be held in memory whole


@contextmanager
def open_parquet(source: Source) -> Iterator[Any]:
    """Open a source as Arrow's `ParquetFile`. Read it inside the block, where damage becomes a `TelemetryError`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    cure = "Give the Parquet file itself, not compressed or through a pipe."
    content = source.path if source.is_plain else pa.BufferReader(source.read_all(_MOST_BUFFERED_BYTES, "file", cure))
    try:
        with pq.ParquetFile(content) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = f"this Parquet file is cut short or damaged ({str(error).strip()})."
        raise TelemetryError(cause, "Export or copy the file again.", source.path) from error


def is_frame(candidate: object) -> bool:
    return isinstance(candidate, pl.DataFrame | pl.LazyFrame) or hasattr(candidate, "__arrow_c_stream__")


def is_pandas(frame: object) -> bool:
    return hasattr(frame, "reset_index")


def to_polars(frame: Any) -> pl.DataFrame:
    if not is_pandas(frame):
        return frame.collect() if isinstance(frame, pl.LazyFrame) else pl.DataFrame(frame)
    # In pandas the time or the id is often the index.
    if frame.index.name is None and frame.index.dtype.kind in "Mm":
        frame = frame.rename_axis("time")
    frame = frame.reset_index(drop=not set(frame.index.names) - {None, *frame.columns})
    mixed = {name: "string" for name, dtype in frame.dtypes.items() if dtype == "object"}
    try:
        return pl.from_pandas(frame.astype(mixed).rename(columns=str))
    except (ValueError, TypeError) as error:
        raise TelemetryError(f"the frame cannot be read: {error}.", "Give flat, distinct columns.") from error
