"""Split delimited text into cells: at full speed where it is regular, and line by line where it is not."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from gputelemetry.core import schema
from gputelemetry.core.arrays import union
from gputelemetry.files.source import COLOUR_CODE, Block, count_byte, decode, line_starts
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.layouts import AnyTable

_PROBE_BYTES = 2**16
_LINES_PER_ODD_LINE = 5000  # with more of them, a piece costs more to start than to read line by line
_BARE_NUMBER = re.compile(r"[-+.\deE]*")
_NUMERIC_ROLES = {"time": pl.Float64(), "value": pl.Float64()} | dict.fromkeys(
    ("gpu", "index", "microseconds"), pl.Int32()
)
_QUOTED = r'"(?:[^"]|"")*"'


@dataclass
class Layout:
    """How to read the lines under one header. Without a `table`, they hold no GPU counters."""

    header: str
    separator: str
    table: AnyTable | None
    decimal_comma: bool = False
    types: pl.Schema | None = None


def split_header(line: str, separator: str) -> list[str]:
    """Split one line into names. A space as separator stands for any run of blanks."""
    line = line.strip("\r\n\ufeff").lstrip("#")
    if separator == " ":
        return line.split()
    try:
        return [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except (csv.Error, StopIteration):
        return []


def after_line(block: Block, line: int) -> Block:
    """The part of a block that comes after a line of the file."""
    skipped = min(max(line + 1 - block.first_line, 0), block.lines)
    start = 0
    for _ in range(skipped):
        start = block.data.index(b"\n", start) + 1
    return Block(block.data[start:], block.first_line + skipped, block.lines - skipped, block.unfinished)


def lines_of(block: Block) -> pl.DataFrame:
    """A block's lines that are not blank, as `text` and `line` number."""
    text = pl.Series("text", [decode(block.data)]).str.split("\n").explode().head(block.lines)
    if b"\x1b" in block.data:
        text = text.str.replace_all(COLOUR_CODE, "")
    lines = text.str.strip_chars("\r\ufeff").to_frame().with_row_index("line")
    lines = lines.with_columns(pl.col("line").cast(pl.Int64) + block.first_line)
    return lines.filter(pl.col("text").str.contains(r'[^\s,;|"]'))


class DelimitedRows:
    """Reads blocks under a header that may recur or change. `find_layout` recognizes a header line."""

    def __init__(self, layout: Layout, find_layout: Callable[[str], Layout | None], context: ReadContext) -> None:
        self.layout, self._find_layout, self._context = layout, find_layout, context

    def samples(self, block: Block, *, distrust_last_cell: bool = False) -> Iterator[pl.DataFrame]:
        if not block.lines:
            return
        if not block.unfinished and (rows := self._regular(block)) is not None:
            yield rows
        elif self.layout.types and len(pieces := _around_odd_lines(block, self.layout.separator)) > 1:
            for piece in pieces:
                yield from self.samples(piece)
        else:
            yield from self._line_by_line(block, distrust_last_cell)

    def _line_by_line(self, block: Block, distrust_last_cell: bool) -> Iterator[pl.DataFrame]:
        lines = lines_of(block)
        # No cell of a header starts with a digit.
        numeric = rf"""(^|{re.escape(self.layout.separator)})\s*"?[-+]?\.?\d"""
        wordy = lines.filter(~pl.col("text").str.contains(numeric)) if not block.unfinished else lines.clear()
        layouts = {text: self._layout_of(text) for text in wordy["text"].unique()}
        headers = wordy.filter(pl.col("text").is_in([text for text, layout in layouts.items() if layout]))
        lines = lines.join(headers, on="line", how="anti", maintain_order="left")

        self._context.repeated_headers += headers.height
        for line, text in headers.filter(
            pl.col("text") != pl.col("text").shift(fill_value=self.layout.header)
        ).iter_rows():
            above = lines["line"].search_sorted(line)
            yield from self._irregular(lines[:above], block.unfinished, distrust_last_cell)
            lines, self.layout = lines[above:], layouts[text] or self.layout
        yield from self._irregular(lines, block.unfinished, distrust_last_cell)

    def _layout_of(self, text: str) -> Layout | None:
        return self.layout if text == self.layout.header else self._find_layout(text)

    def _regular(self, block: Block) -> pl.DataFrame | None:
        """Parse straight into numbers. None means that some line needs a closer look."""
        layout, data = self.layout, block.data
        if layout.table is None or layout.separator == " " or layout.decimal_comma or b"\0" in data:
            return None
        if layout.types is None:
            layout.types = _types(layout.table, layout.separator, data, with_integers=True)
        if not any(dtype.is_numeric() for dtype in layout.types.values()):
            return None  # a header among the rows would pass for one
        cells = _parse(data, layout.separator, layout.types)
        if cells is None and pl.Int64 in layout.types.values():
            # Doubles that start with zeros look like integers, so that guess is given up for good.
            layout.types = _types(layout.table, layout.separator, data, with_integers=False)
            cells = _parse(data, layout.separator, layout.types)
        if cells is None:
            return None
        # polars refuses a long row but pads a short one, which then ends in a null.
        if cells.height != block.lines or (
            cells.to_series(-1).null_count()
            and count_byte(data, layout.separator.encode()) != block.lines * (cells.width - 1)
        ):
            return None
        lines = pl.int_range(block.first_line, block.first_line + block.lines, eager=True)
        return layout.table.samples(cells.rechunk(), lines)

    def _irregular(self, lines: pl.DataFrame, unfinished: bool, distrust_last: bool) -> Iterator[pl.DataFrame]:
        layout = self.layout
        if lines.is_empty():
            return
        if layout.table is None:
            self._context.skip_lines("under a header without GPU counters", lines.height, lines["line"][0])
            return
        names = layout.table.headers.names
        lines = lines.with_columns(cells=split_cells(lines["text"], layout.separator))
        # Spreadsheets leave out or add empty cells at the end of a line.
        needed = max(position for position, name in enumerate(names) if name) + 1
        surplus = pl.col("cells").list.slice(len(names)).list.join("").str.strip_chars()
        fits = (pl.col("cells").list.len() >= needed) & (surplus == "") & ~pl.col("text").str.contains("\0")
        if (unfit := lines.filter(~fits)).height:
            reason = "last line cut short" if unfinished else "wrong number of fields"
            self._context.skip_lines(reason, unfit.height, unfit["line"][0])
            lines = lines.filter(fits)
        if lines.is_empty():
            return

        cells = lines.select(
            pl.col("cells").list.get(position, null_on_oob=True).alias(str(position)) for position in range(len(names))
        )
        if unfinished and distrust_last:
            what = f"{names[-1]} = {cells.item(0, cells.width - 1)!r}"
            self._context.set_cells_aside("may be cut short by the end of the file", 1, lines["line"][0], what)
            cells = cells.with_columns(pl.lit(None, pl.String).alias(cells.columns[-1]))
        elif unfinished:
            self._context.note("the last line has no line end; if the file was cut, its last value may be too.")
        yield layout.table.samples(cells, lines["line"], decimal_comma=layout.decimal_comma)


def _around_odd_lines(block: Block, separator: str) -> list[Block]:
    """Give each header and each line of unusual width a block of its own, so that it does not slow down the others."""
    if block.lines < _LINES_PER_ODD_LINE:
        return [block]
    data = np.frombuffer(block.data, np.uint8)
    starts = line_starts(data)
    widths = np.diff(np.flatnonzero(data == ord(separator)).searchsorted(starts))
    odd = np.flatnonzero((widths != np.bincount(widths).argmax()) | (data[starts[:-1]] == ord("#")))
    if not 0 < len(odd) <= block.lines // _LINES_PER_ODD_LINE:
        return [block]
    cuts = union(odd, odd + 1, np.array([0, block.lines])).tolist()
    return [
        Block(block.data[starts[first] : starts[end]], block.first_line + first, end - first)
        for first, end in pairwise(cuts)
    ]


def split_cells(text: pl.Series, separator: str) -> pl.Series:
    if separator == " ":
        return text.str.extract_all(r"\S+")
    if not text.str.contains('"', literal=True).any():
        return text.str.split(separator)
    mark = re.escape(separator)
    fields = (text + separator).str.extract_all(rf" *{_QUOTED} *{mark}|[^{mark}]*{mark}")
    unquoted = pl.element().str.strip_suffix(separator).str.strip_chars(" ").str.replace(r'^"(.*)"$', "$1")
    return fields.list.eval(unquoted.str.replace_all('""', '"', literal=True))


def _parse(data: bytes, separator: str, types: pl.Schema) -> pl.DataFrame | None:
    quote = '"' if b'"' in data else None
    try:
        return pl.read_csv(data, has_header=False, separator=separator, schema=types, quote_char=quote)
    except pl.exceptions.PolarsError:
        return None


def _types(table: AnyTable, separator: str, data: bytes, *, with_integers: bool) -> pl.Schema:
    """Choose each column's type from what it means, and from whether the first lines have bare numbers in it.

    Integers parse faster than floats, so `with_integers` tries them for the columns that are usually whole.
    """
    types: list[pl.DataType] = [pl.String()] * len(table.headers.names)
    first_lines = decode(data[:_PROBE_BYTES]).splitlines()[:20]
    rows = [row for line in first_lines if len(row := split_header(line, separator)) == len(types)]

    def is_numeric(position: int) -> bool:
        return sum(bool(_BARE_NUMBER.fullmatch(row[position])) for row in rows) >= len(rows) / 2

    def is_whole(position: int) -> bool:
        return with_integers and all(re.fullmatch(r"0|[1-9][0-9]*", row[position]) for row in rows)

    for column in table.headers.counters:
        # A column of uncertain unit stays text, because how it is written helps to tell the unit.
        if (column.certain or column.scale) and is_numeric(column.position):
            is_ratio = column.meaning in schema.FRACTIONS and column.scale == 1
            narrow = column.scale == 1 and schema.COUNTERS.get(column.meaning, pl.Float32) == pl.Float32
            types[column.position] = pl.Float32() if narrow and column.certain else pl.Float64()
            if column.certain and not is_ratio and is_whole(column.position):
                types[column.position] = pl.Int64()
    for role, column in table.headers.roles.items():
        if role == "job_id" and is_whole(column.position):
            types[column.position] = pl.Int64()
        elif role in ("node", *schema.LABELS):
            types[column.position] = pl.Categorical()
        elif role in _NUMERIC_ROLES and is_numeric(column.position):
            types[column.position] = _NUMERIC_ROLES[role]
    return pl.Schema({str(position): dtype for position, dtype in enumerate(types)})
