"""The cells of a small table of the user's own, from a frame or a file, with the line that each row came from."""

import io
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from gputelemetry.core.errors import TelemetryError
from gputelemetry.files.source import Block, Source, decode
from gputelemetry.readers import frames
from gputelemetry.readers.delimited import lines_of, split_cells, split_header
from gputelemetry.readers.text_table import has_decimal_commas

_MOST_BYTES = 2**30
_SEPARATORS = ",;\t| "


@dataclass(frozen=True)
class Cells:
    """`lines` are row numbers unless `is_text`. `ragged` has the lines that do not fit the header."""

    frame: pl.DataFrame
    lines: pl.Series
    path: Path | None = None
    is_text: bool = False
    decimal_comma: bool = False
    ragged: list[int] = field(default_factory=list)


def read_cells(given: Any, is_wanted: Callable[[str], bool], *, most_lines: int | None = None) -> Cells:
    """`is_wanted` recognizes the names by which a header is told from a title. `most_lines` limits a text file."""
    path = Path(given).expanduser() if isinstance(given, str | os.PathLike) else None
    try:
        return _from_file(path, is_wanted, most_lines) if path else _numbered(_as_frame(given))
    except (pl.exceptions.PolarsError, ValueError, TypeError, OverflowError) as error:
        cause = f"this cannot be read as a table: {str(error).partition(chr(10))[0]}"
        raise TelemetryError(cause, "Give a data frame, or a CSV, JSON or Parquet file.", path) from error


def _numbered(frame: pl.DataFrame, path: Path | None = None) -> Cells:
    return Cells(frame, pl.int_range(1, frame.height + 1, eager=True), path)


def _as_frame(given: Any) -> pl.DataFrame:
    if isinstance(given, Mapping):
        columns = {str(name): np.atleast_1d(np.asarray(values, object)).tolist() for name, values in given.items()}
        rows = max(map(len, columns.values()), default=0)
        return pl.DataFrame({name: v * rows if len(v) == 1 else v for name, v in columns.items()}, strict=False)
    if isinstance(given, list | tuple) and all(isinstance(row, Mapping) for row in given):
        return pl.DataFrame(list(given), infer_schema_length=None)
    if not frames.is_frame(given):
        raise TypeError(f"it is a {type(given).__name__}.")
    return frames.to_polars(given.to_frame() if getattr(given, "ndim", 2) == 1 else given)


def _from_file(path: Path, is_wanted: Callable[[str], bool], most_lines: int | None) -> Cells:
    with Source(path) as source:
        if not (is_parquet := frames.sniff(source)):
            source.require_text()
        content = source.read_all(_MOST_BYTES)
        if source.cut_short:
            raise TelemetryError("the compressed file is cut short.", "Copy it again.", path)
    if content is None:
        raise TelemetryError("this table is larger than 1 GiB.", "Check that it is the right file.", path)
    if is_parquet:
        return _numbered(pl.read_parquet(io.BytesIO(content)), path)
    if opening := re.match(rb'\s*(\[\s*[{\]]|\{\s*")', content):
        read = pl.read_json if opening[1].startswith(b"[") else pl.read_ndjson
        return _numbered(read(io.BytesIO(decode(content).encode()), infer_schema_length=None), path)
    content = content.rstrip(b"\x1a")
    return _from_text(lines_of(Block(content, 1, most_lines or content.count(b"\n") + 1)), path, is_wanted)


def _from_text(lines: pl.DataFrame, path: Path, is_wanted: Callable[[str], bool]) -> Cells:
    def merit(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        row, separator = candidate
        names = split_header(lines["text"][row], separator)
        fits = any(len(split_header(text, separator)) == len(names) for text in lines["text"][row + 1 : row + 4])
        return sum(map(is_wanted, names)), fits and len(names) > 1, -_SEPARATORS.index(separator), -row

    if lines.is_empty():
        raise ValueError("it has only blank lines.")
    row, separator = max(((row, mark) for row in range(min(lines.height, 30)) for mark in _SEPARATORS), key=merit)
    header = lines["text"][row]
    names = split_header(header, separator)
    named = {position: name for position, name in enumerate(names) if name}
    if len(set(named.values())) < len(named):
        raise TelemetryError("two columns have the same name.", "Rename one.", path, lines["line"][row])

    # A header recurs in files that were joined end to end.
    rows = lines[row + 1 :].filter(pl.col("text") != header, ~pl.col("text").str.contains(r"^\s*#\s"))
    rows = rows.with_columns(cells=split_cells(rows["text"], separator))
    surplus = pl.col("cells").list.slice(len(names)).list.join("").str.strip_chars()
    fits = (pl.col("cells").list.len() > max(named, default=0)) & (surplus == "")
    whole = rows.filter(fits)
    frame = whole.select(pl.col("cells").list.get(position).alias(name) for position, name in named.items())
    decimal_comma = has_decimal_commas(whole["text"].head(200).to_list(), separator)
    return Cells(frame, whole["line"], path, True, decimal_comma, rows.filter(~fits)["line"].to_list())
