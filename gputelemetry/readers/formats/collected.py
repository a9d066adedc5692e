"""The collector's own traces. `trace_format.py` defines them."""

import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from gputelemetry.core import schema
from gputelemetry.core.arrays import Ints
from gputelemetry.core.errors import NoSamplesError, TelemetryError
from gputelemetry.files.delimited import split_line
from gputelemetry.files.source import Block, Source, count_byte, decode, line_starts
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.tables.delimited import DelimitedRows, Layout
from gputelemetry.readers.tables.table import Table
from gputelemetry.readers.trace_format import DECIMALS, ONLY_IN_TRACES, SIGNATURE, VERSION, Remark

FORMAT = "the collector's trace"

_SIGNATURE = re.compile(rf'\s*"?{SIGNATURE} (\d+)', re.I)
_HEADER = re.compile(r"(?=[^#]*\btime\b)[^#\d]*?([,;\t|])", re.I)
_REMARK_LINE = re.compile(rb'^"?#[^\n]*', re.M)
_TYPES: dict[str, pl.DataType] = {**dict.fromkeys(DECIMALS, pl.Float64()), **schema.SAMPLES, "time": pl.String()}


def sniff(source: Source) -> bool:
    return any(_SIGNATURE.match(line) for line in source.head_lines(10))


def read(source: Source, context: ReadContext) -> Iterator[pl.DataFrame]:
    head = source.head_lines()
    _take_remarks(list(enumerate(head[:10], 1)), context, with_remarks=False)
    header_line, header = next(((at, line) for at, line in enumerate(head, 1) if _HEADER.match(line)), (0, ""))
    if not header_line:
        cause = "this trace of the collector's has no header."
        raise NoSamplesError(cause, "If it was edited, put back the line that starts with time,node,gpu.", source.path)
    if resumed := context.resume(source):
        header, header_line = resumed, 0

    def find_layout(line: str) -> Layout | None:
        return _layout(line, head, context) if _HEADER.match(line) else None

    rows = DelimitedRows(_layout(header, head, context), find_layout, context)
    for block in (block.after(header_line) for block in source.blocks()):
        remarks, row_bytes, row_lines = _split(block)
        _take_remarks(remarks, context, with_remarks=not block.unfinished)
        if not block.unfinished and (samples := _as_written(row_bytes, row_lines, rows.layout)) is not None:
            yield samples
        else:
            bare = Block(_REMARK_LINE.sub(b"", block.data), block.first_line, block.lines, block.unfinished)
            yield from rows.samples(bare)
    context.set_bookmark(source, rows.layout.header)


def _layout(header: str, head: list[str], context: ReadContext) -> Layout:
    separator = _HEADER.findall(header)[0]
    names = [_for_table(name) for name in split_line(header, separator)]
    has_decimal_commas = separator != "," and any(re.search(r"\d,\d", line) for line in head if "#" not in line)
    return Layout(header, separator, Table(names, context), has_decimal_commas)


def _for_table(name: str) -> str:
    """Add the unit that the trace format fixes to a column's name, so that nothing is guessed from the values."""
    if name.lower() in schema.FRACTIONS:
        return f"{name} [fraction]"
    return {"time": "time [utc]", **dict.fromkeys(ONLY_IN_TRACES, "")}.get(name.lower(), name)


def _split(block: Block) -> tuple[list[tuple[int, str]], bytes, Ints]:
    """Split a block into its remarks, each with its line number; the bytes of its rows; and the rows' line numbers."""
    data = np.frombuffer(block.data, np.uint8)
    starts = line_starts(data)
    is_remark = data[starts[:-1]] == ord("#")
    if b'"' in block.data:  # a spreadsheet may have quoted them
        is_remark |= (data[starts[:-1]] == ord('"')) & (data.take(starts[:-1] + 1, mode="clip") == ord("#"))
    at = np.flatnonzero(is_remark)
    remarks = [(block.first_line + int(line), decode(block.data[starts[line] : starts[line + 1]])) for line in at]
    between = zip([0, *starts[at + 1]], [*starts[at], len(data)], strict=True)
    rows = b"".join(block.data[start:end] for start, end in between)
    return remarks, rows, block.first_line + np.flatnonzero(~is_remark)


def _as_written(rows: bytes, lines: Ints, layout: Layout) -> pl.DataFrame | None:
    """Read rows at full speed if they are just as the collector wrote them, or else give None."""
    names = layout.header.split(",")
    is_regular = count_byte(rows, b",") == len(lines) * (len(names) - 1) and b'"' not in rows and b"\0" not in rows
    if not (rows and is_regular and layout.table and names[0] == "time"):
        return None
    types = {str(at): _TYPES.get(name, pl.String()) for at, name in enumerate(names)}
    # polars has a quick parser for this pattern, but not for one with the Z in it.
    time = pl.col("0").str.strip_suffix("Z").str.to_datetime("%Y-%m-%dT%H:%M:%S.%6f", cache=False)
    try:
        cells = pl.read_csv(rows, has_header=False, schema=types, quote_char=None).with_columns(time)
    except pl.exceptions.PolarsError:
        return None
    return layout.table.samples(cells.rechunk(), pl.Series(lines)) if cells.height == len(lines) else None


def _take_remarks(lines: list[tuple[int, str]], context: ReadContext, *, with_remarks: bool = True) -> None:
    for number, line in lines:
        if (signature := _SIGNATURE.match(line)) and float(signature[1]) > VERSION:
            cause = f"this trace has format {signature[1][:9]}, and this version of gputelemetry reads up to {VERSION}."
            raise TelemetryError(cause, "Upgrade gputelemetry to read it.", context.name, number)
        if not with_remarks or not (remark := Remark.parse(line)):
            continue
        context.remarks.append(remark)
        if remark.kind == "note":
            context.tally.note(f"when it was collected: {remark.text}")  # with no file name, a job's nodes say it once
        elif remark.kind == "start" and (interval := re.search(r"\binterval_s=(\d{1,4}(\.\d+)?)\b", remark.text)):
            context.default_interval = float(interval[1]) or context.default_interval
