"""Delimited tables: `nvidia-smi --query-gpu`, Grafana's CSV, and whatever people write themselves."""

import re
from collections.abc import Iterator

import polars as pl

from gputelemetry.core.errors import NotTelemetryError, quoted
from gputelemetry.files.source import Source
from gputelemetry.readers import smi_dmon
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.delimited import DelimitedRows, Layout, after_line, split_header
from gputelemetry.readers.layouts import Tables
from gputelemetry.readers.mapping import MAP_CURE

FORMAT = "table"
_SEPARATORS = ",;\t| "


def sniff(source: Source) -> bool:
    """Any text may be a table; `read` says what is missing if it is not."""
    return True


def read(source: Source, context: ReadContext) -> Iterator[pl.DataFrame]:
    head, tables = source.head_lines(), Tables(context)
    header_line, separator = _find_header(head, tables)
    if header_line:
        header = head[header_line - 1]
        names = split_header(header, separator)
    elif names := context.options.column_names:
        header = ""
        separator = max(_SEPARATORS, key=lambda mark: sum(len(split_header(row, mark)) == len(names) for row in head))
    else:
        raise _unknown_format(source, head)
    decimal_comma = has_decimal_commas(head[header_line:], separator)

    def find_layout(line: str) -> Layout | None:
        names = split_header(line, separator)
        return Layout(line, separator, tables.under(names), decimal_comma) if _score(names, tables) else None

    is_dmon = not header_line and smi_dmon.has_own_names(names)
    table = smi_dmon.table(names, context) if is_dmon else tables.under(names)
    rows = DelimitedRows(Layout(header, separator, table, decimal_comma), find_layout, context)
    for block in source.blocks():
        yield from rows.samples(after_line(block, header_line))
    yield from tables.rest()


def _score(names: list[str], tables: Tables) -> int:
    """How many of a line's cells are headers that we know; 0 unless it has a counter and no number."""
    return 0 if any(re.fullmatch(r"[-+]?[\d.]+", name) for name in names) else tables.known_in(names)


def _find_header(head: list[str], tables: Tables) -> tuple[int, str]:
    """Find the header's line number and separator. The number is 0 if there is none.

    A title can mention power too, so the header is the best match among the lines above the first row.
    """
    best, found = 0, (0, "")
    for number, line in enumerate(head[:50], 1):
        if best and re.search(r'(^|[,;\t|])\s*"?[-+]?\d', line):
            break
        for separator in _SEPARATORS:
            names = split_header(line, separator)
            score = _score(names, tables)
            is_prose = separator == " " and score <= len(names) / 2
            if score > best and not is_prose and (score > 1 or _is_header_of(names, head[number:], separator)):
                best, found = score, (number, separator)
    return found


def _is_header_of(names: list[str], below: list[str], separator: str) -> bool:
    """One known name is weak evidence, unless rows of the same shape follow."""
    rows = [split_header(row, separator) for row in below[:20] if row.strip()]
    return not rows or any(len(row) == len(names) and re.search(r"\d", "".join(row)) for row in rows)


def has_decimal_commas(rows: list[str], separator: str) -> bool:
    cells = [cell for row in rows for cell in split_header(row, separator)]
    # 1,234 could be a thousand; 0,812 and 12,5 cannot.
    certain = re.compile(r"[-+]?(0,\d+|[\d.]+,(\d{1,2}|\d{4,})|\d{4,},\d+)([eE][-+]?\d+)?\s*\D*")
    if any(certain.fullmatch(cell) for cell in cells):
        return True
    has_points = any(re.fullmatch(r"[-+]?[\d,]*\.\d+\s*\D*", cell) for cell in cells)
    return separator == ";" and not has_points and any(re.fullmatch(r"\d+,\d{3}\s*\D*", cell) for cell in cells)


def _unknown_format(source: Source, head: list[str]) -> NotTelemetryError:
    number, first = next(((number, line) for number, line in enumerate(head, 1) if line.strip()), (1, ""))
    if re.search(r"\bJobID(Raw)?\b|\b(billing|cpu|gres/gpu)=\d", first):
        cause, cure = (
            "this holds job records, not GPU samples.",
            "Give it with --jobs; without a header, add --job-columns.",
        )
    elif re.match(r"\W*\d", first) or re.match(r"(NVIDIA|Tesla|GPU-)[^,]*, ", first):
        cause = f"this log has no header; it starts {quoted(first)}."
        cure = "Name its columns as they were queried, such as --columns timestamp,index,utilization.gpu,power.draw."
    else:
        cause = f"no header here names a GPU counter that we know; the file starts {quoted(first)}."
        cure = f"{MAP_CURE} If the file has no header, name its columns with --columns."
    return NotTelemetryError(cause, cure, source.path, number)
