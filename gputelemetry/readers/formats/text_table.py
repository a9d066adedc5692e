"""Delimited tables: `nvidia-smi --query-gpu`, Grafana's CSV, and whatever people write themselves."""

import re
from collections.abc import Iterator

import polars as pl

from gputelemetry.core.errors import quoted
from gputelemetry.files.delimited import (
    Header,
    doubtful_point,
    find_header,
    has_decimal_commas,
    header_given,
    split_line,
)
from gputelemetry.files.source import Source
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.formats import smi_dmon, smi_screen
from gputelemetry.readers.headers import map_key
from gputelemetry.readers.tables.delimited import DelimitedRows, Layout
from gputelemetry.readers.tables.refusals import unknown_format
from gputelemetry.readers.tables.stamps import STAMP, unstamped, unstamped_blocks
from gputelemetry.readers.tables.table import Tables

FORMAT = "table"


def read(source: Source, context: ReadContext) -> Iterator[pl.DataFrame]:
    head, tables = source.head_lines(), Tables(context)
    header, blocks = _header_in(head, tables, context), source.blocks()
    if stamped := _header_without_stamps(head, header, tables, context):
        head, header, blocks = unstamped(head), stamped, unstamped_blocks(source, context)
    if header is None and smi_screen.sniff(source):  # only now, since people also put such a table above a CSV log
        yield from smi_screen.read(source, context)
        return
    if header is None:
        raise unknown_format(source.path, head)
    header_line, separator, names = header
    decimal_comma = has_decimal_commas(head[header_line:], separator)
    if not decimal_comma and (cell := doubtful_point(head[header_line:], separator)):
        context.note(
            f"in numbers such as {quoted(cell)}, the point was read as a decimal point. If it marks thousands, save the"
            " file without such marks."
        )

    def find_layout(line: str) -> Layout | None:
        found = find_header([line], tables.known_in, lambda _: separator, prose_share=0)
        return found and Layout(line, separator, tables.under(found.names), decimal_comma)

    is_dmon = not header_line and smi_dmon.has_own_names(names)
    table = smi_dmon.table(names, context) if is_dmon else tables.under(names)
    layout = Layout(
        head[header_line - 1] if header_line else context.inherited_header or "", separator, table, decimal_comma
    )
    rows = DelimitedRows(layout, find_layout, context)
    for block in blocks:
        yield from rows.samples(block.after(header_line))
    yield from tables.rest()


def _header_in(head: list[str], tables: Tables, context: ReadContext) -> Header | None:
    def known_if_mapped(names: list[str]) -> int:
        return tables.known_in(names) if context.options.mapped.keys() & map(map_key, names) else 0

    if inherited := find_header([context.inherited_header or ""], tables.known_in):
        return inherited._replace(line=0)
    # One mapped name is enough to tell a header between blanks from prose.
    header = find_header(head, tables.known_in) or find_header(head, known_if_mapped, prose_share=0)
    return header or (header_given(names, head) if (names := context.options.column_names) else None)


def _header_without_stamps(head: list[str], raw: Header | None, tables: Tables, context: ReadContext) -> Header | None:
    """Find the header of a log to which a shell has added times; or give None, as when they are a column of it."""
    is_prefixed = raw and raw.line and re.match(STAMP, head[raw.line - 1])
    if raw and not is_prefixed and "time" in context.match(raw.names).roles:
        return None
    if (plain := unstamped(head)) == head or not (header := _header_in(plain, tables, context)):
        return None
    widths = [len(split_line(line, header.separator)) for line in plain[header.line :] if line.strip()]
    fits = widths.count(len(header.names)) > len(widths) / 2
    return header if fits and (is_prefixed or not raw or raw.separator == header.separator) else None
