"""Rows as JSON: a NERSC export (an array, bare or in an envelope), or one object a line as LDMS sends them."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from gputelemetry import limits
from gputelemetry.errors import NoSamplesError, NotTelemetryError
from gputelemetry.readers.delimited import lines_of
from gputelemetry.readers.headers import match_headers
from gputelemetry.readers.reading import Bookmark, Reading
from gputelemetry.readers.source import Block, Source, decode
from gputelemetry.readers.table import Table

_LDMS_INTERVAL_S = 10.0


def sniff(source: Source) -> bool:
    return bool(re.match(rb'\s*(\{\s*["}]|\[\s*[\[\]{])', source.head))


def read(source: Source, reading: Reading) -> Iterator[pl.DataFrame]:
    first = next(line for line in source.head_lines(len(source.head)) if line.strip()).strip().rstrip(",")
    is_one_row = first.startswith("{") and first.endswith("}") and not re.search(r'\[\s*\{|"data"\s*:', first)
    yield from _read_lines(source, reading) if is_one_row else _read_document(source, reading)


def _read_document(source: Source, reading: Reading) -> Iterator[pl.DataFrame]:
    document = _parse_document(source, reading)
    envelope: dict[str, Any] = document if isinstance(document, dict) else {"data": document}
    rows = envelope.get("data")
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        cure = 'Give an array of rows such as {"timestamp": ..., "gpu_id": 0, ...}, bare or under "data".'
        raise NotTelemetryError("this JSON is not a list of samples.", cure, source.path)
    if not rows:
        raise NoSamplesError("the list of samples is empty.", "Check the export's job and time.", source.path)
    if isinstance(stated := envelope.get("num_rows"), int) and stated != len(rows):
        reading.note(f"the export says that it has {stated:,} rows, but it has {len(rows):,}.")

    cells = _frame_of(rows, reading)
    if isinstance(job_id := envelope.get("job_id"), str | int) and "job_id" not in cells.columns:
        cells = cells.with_columns(job_id=pl.lit(str(job_id)))
    if isinstance(user := envelope.get("userid"), str):
        reading.user = user
    yield Table(cells.columns, reading).samples(cells, pl.int_range(1, cells.height + 1, eager=True))


def _parse_document(source: Source, reading: Reading) -> Any:
    content = source.read_all(limits.JSON_DOCUMENT_BYTES)
    if content is None:
        cause = f"this JSON document is larger than the limit of {limits.JSON_DOCUMENT_BYTES // 2**20} MiB."
        raise reading.error(cause, "Export it as Parquet or as one object a line, which can be of any size.")
    _check_depth(content, reading)
    try:
        return json.loads(decode(content))
    except json.JSONDecodeError as error:
        is_cut = error.pos >= len(error.doc.rstrip()) - 8 or error.msg.startswith("Unterminated")
        cause = "the JSON is cut short." if is_cut else f"not valid JSON: {error.msg.lower()}."
        raise reading.error(cause, "Export or copy the file again.", error.lineno) from error
    except ValueError as error:
        raise reading.error(f"not valid JSON: {error}.", "Export the file again.") from error


def _check_depth(content: bytes, reading: Reading) -> None:
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, bytes(set(range(256)) - set(b'"[]{}'))), np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~is_quote & ~np.logical_xor.accumulate(is_quote)]
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > limits.JSON_DEPTH:
        cause = f"this JSON is nested deeper than the limit of {limits.JSON_DEPTH} levels."
        raise reading.error(cause, "Give flat rows, one for each GPU and moment.")


def _frame_of(rows: list[dict[str, Any]], reading: Reading) -> pl.DataFrame:
    names = list(dict.fromkeys(name for keys in dict.fromkeys(map(tuple, rows)) for name in keys))
    Table(names, reading)  # refuses too many or unknown columns before any is built
    return pl.DataFrame([_column(name, [row.get(name) for row in rows]) for name in names])


def _column(name: str, cells: list[Any]) -> pl.Series:
    """Numbers if all cells are; otherwise text, so that one odd cell is judged alone."""
    kinds = set(map(type, cells)) - {type(None)}
    try:
        if kinds <= {int, float}:
            return pl.Series(name, cells, dtype=pl.Float64 if float in kinds else pl.Int64)
        if kinds == {str}:
            return pl.Series(name, cells, dtype=pl.String)
    except (TypeError, OverflowError, ValueError):
        pass
    text = [cell if cell is None else str(cell).encode(errors="replace").decode() for cell in cells]
    return pl.Series(name, text, dtype=pl.String)


def _read_lines(source: Source, reading: Reading) -> Iterator[pl.DataFrame]:
    reading.default_interval = _LDMS_INTERVAL_S
    from_ldms = b'"producer"' in source.head or b'"ProducerName"' in source.head
    if reading.bookmark and from_ldms and source.is_plain:
        source.resume_at(reading.bookmark.offset, reading.bookmark.line)
    tables: dict[tuple[str, ...], Table] = {}
    for block in source.blocks():
        cells, lines = _parse_lines(block, reading)
        if cells.is_empty():
            continue
        names = tuple(cells.columns)
        if tables and not match_headers(names).counters:
            reading.skip_lines("no GPU counters", len(lines), lines[0])
            continue
        if names not in tables:
            tables[names] = Table(names, reading, dcgm=from_ldms)
        yield tables[names].samples(cells, lines)
    reading.bookmark = Bookmark(source.offset, source.next_line, None) if from_ldms and source.is_plain else None


def _parse_lines(block: Block, reading: Reading) -> tuple[pl.DataFrame, pl.Series]:
    text = pl.col("text")
    lines = lines_of(block).with_columns(text.str.strip_chars_end(", "))
    # Rows are flat but for a few arrays, so this bounds their depth before any parser meets it.
    is_object = text.str.contains(r"^\s*\{.*\}\s*$") & (text.str.count_matches(r"[\[{]") <= limits.JSON_DEPTH)
    objects = lines.filter(is_object)
    try:
        cells = _parse_objects(objects)
    except pl.exceptions.PolarsError:
        # C's printf writes nan and inf, which JSON does not allow.
        objects = objects.with_columns(text.str.replace_all(r'(?i)(":\s*)-?(nan|inf(inity)?)\b', '$1"nan"'))
        objects = objects.filter(text.str.json_path_match("$").is_not_null())
        try:
            cells = _parse_objects(objects)
        except pl.exceptions.PolarsError as error:
            cause = f"from here on, the lines do not agree on what their keys hold ({error})."
            raise reading.error(cause, "Give flat rows of numbers and text.", block.first_line) from error
    if (broken := lines.join(objects, on="line", how="anti", maintain_order="left")).height:
        reason = "last line cut short" if block.unfinished else "not a flat JSON object"
        reading.skip_lines(reason, broken.height, broken["line"][0])
    return cells, objects["line"]


def _parse_objects(objects: pl.DataFrame) -> pl.DataFrame:
    if objects.is_empty():
        return pl.DataFrame()
    return pl.read_ndjson(objects["text"].str.join("\n")[0].encode(), infer_schema_length=None)
