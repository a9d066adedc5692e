"""The cells of a small table, from a file, a frame or Python's own lists and dicts, with the line of each row."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from gputelemetry.core.errors import TelemetryError
from gputelemetry.files.delimited import (
    Header,
    find_header,
    first_line_of,
    has_decimal_commas,
    split_line,
    split_rows,
    with_cells_unbroken,
)
from gputelemetry.files.frames import is_frame, open_parquet, to_polars
from gputelemetry.files.json_text import are_rows, documents, frame_of, items, json_head, read_json
from gputelemetry.files.source import Block, Source

_MOST_BYTES = 2**30


class Cells(NamedTuple):
    """A table's cells, and where they came from. Only delimited text has `lines`, and `ragged` ones that do not fit."""

    frame: pl.DataFrame
    path: Path | None = None
    lines: pl.Series | None = None
    decimal_comma: bool = False
    ragged: Sequence[int] = ()


def read_cells(given: Any, is_wanted: Callable[[str], bool], *, most_lines: int | None = None) -> Cells:
    """Read a small table from a path, a frame, a dict of columns or a list of rows.

    `is_wanted` recognizes the column names by which a header is told from a title. `most_lines` limits a text file.
    """
    path = Path(given).expanduser() if isinstance(given, str | os.PathLike) else None
    try:
        if path is None:
            return Cells(_as_frame(given))
        with Source(path) as source:
            cells = _from_file(source, is_wanted, most_lines)
    except (pl.exceptions.PolarsError, ValueError, TypeError, OverflowError) as error:
        cause = f"this cannot be read as a table: {str(error).partition(chr(10))[0]}"
        raise TelemetryError(cause, "Give a data frame, or a CSV, JSON or Parquet file.", path) from error
    if source.cut_short:
        raise TelemetryError("the compressed file is cut short.", "Copy it again.", path)
    return cells


def _as_frame(given: Any) -> pl.DataFrame:
    if isinstance(given, Mapping):
        columns = {str(name): np.atleast_1d(np.asarray(values, object)).tolist() for name, values in given.items()}
        rows = max(map(len, columns.values()), default=0)
        return pl.DataFrame({name: v * rows if len(v) == 1 else v for name, v in columns.items()}, strict=False)
    if isinstance(given, list | tuple) and all(isinstance(row, Mapping) for row in given):
        return pl.DataFrame(list(given), infer_schema_length=None)
    if not is_frame(given):
        raise TypeError(f"it is a {type(given).__name__}.")
    return to_polars(given.to_frame() if getattr(given, "ndim", 2) == 1 else given)


def _from_file(source: Source, is_wanted: Callable[[str], bool], most_lines: int | None) -> Cells:
    if source.is_parquet:
        with open_parquet(source) as file:
            return Cells(pl.DataFrame(file.read()), source.path)
    if json_head(source):
        rows = [row for document in documents(read_json(source), source.path) for row in items(document)]
        if not are_rows(rows):
            raise ValueError("it is not a list of rows.")
        return Cells(frame_of(rows), source.path)

    head = source.head_lines()
    header = find_header(head, lambda names: sum(map(is_wanted, names)), prose_share=0)
    number, first = first_line_of(head)
    # Without any name that is wanted, the columns still go into the message.
    line, separator, names = (
        header or find_header(head, lambda names: len(names) > 1) or Header(number, ",", split_line(first, ","))
    )
    named = {str(position): name for position, name in enumerate(names) if name}
    if len(set(named.values())) < len(named):
        raise TelemetryError("two columns have the same name.", "Rename one.", source.path, line)

    content = source.read_all(_MOST_BYTES, "table", "Check that it is the right file.").rstrip(b"\x1a")
    lines = Block(content, 1, most_lines or content.count(b"\n") + 1).to_frame().filter(pl.col("line") > line)
    lines = with_cells_unbroken(lines, separator)
    # A header recurs in files that were joined end to end.
    lines = lines.filter(pl.col("text") != head[line - 1], ~pl.col("text").str.contains(r"^\s*#\s"))
    cells, fits = split_rows(lines["text"], separator, names)
    whole, ragged = lines.filter(fits), lines.filter(~fits)["line"].to_list()
    decimal_comma = has_decimal_commas(whole["text"].head(200).to_list(), separator)
    return Cells(cells.select(*named).rename(named), source.path, whole["line"], decimal_comma, ragged)
