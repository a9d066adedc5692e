"""Samples in Parquet files, and in polars, pandas or Arrow frames."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from gputelemetry.files.frames import open_parquet, to_polars
from gputelemetry.files.source import Source, row_numbers
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.tables.table import Tables

FORMAT = "Parquet"
_BATCH_ROWS = 2**18


def read(source: Source, context: ReadContext) -> Iterator[pl.DataFrame]:
    tables, first_row = Tables(context), 1
    with open_parquet(source) as file:
        table = tables.under(file.schema_arrow.names)
        for cells in map(pl.DataFrame, file.iter_batches(_BATCH_ROWS)):
            yield table.samples(cells, row_numbers(cells.height, first_row))
            first_row += cells.height
    yield from tables.rest()


def read_frame(frame: Any, context: ReadContext) -> Iterator[pl.DataFrame]:
    cells, tables = to_polars(frame), Tables(context)
    if cells.height:
        yield tables.under(cells.columns).samples(cells, row_numbers(cells.height))
    yield from tables.rest()
