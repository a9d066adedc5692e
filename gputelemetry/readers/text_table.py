"""Delimited tables: `nvidia-smi --query-gpu`, Grafana's CSV, and whatever people write themselves."""

from collections.abc import Iterator

import polars as pl

from gputelemetry.files.delimited import find_header, has_decimal_commas, header_given
from gputelemetry.files.source import Source
from gputelemetry.readers import smi_dmon
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.delimited import DelimitedRows, Layout
from gputelemetry.readers.layouts import Tables
from gputelemetry.readers.refusals import unknown_format

FORMAT = "table"


def sniff(source: Source) -> bool:
    """Any text may be a table; `read` says what is missing if it is not."""
    return True


def read(source: Source, context: ReadContext) -> Iterator[pl.DataFrame]:
    head, tables = source.head_lines(), Tables(context)
    # One mapped name is enough to tell a header between blanks from prose.
    header = find_header(head, tables.known_in, prose_share=0 if context.options.mapped else 0.5)
    if header is None:
        if not context.options.column_names:
            raise unknown_format(source.path, head)
        header = header_given(context.options.column_names, head)
    header_line, separator, names = header
    decimal_comma = has_decimal_commas(head[header_line:], separator)

    def find_layout(line: str) -> Layout | None:
        found = find_header([line], tables.known_in, lambda _: separator, prose_share=0)
        return found and Layout(line, separator, tables.under(found.names), decimal_comma)

    is_dmon = not header_line and smi_dmon.has_own_names(names)
    table = smi_dmon.table(names, context) if is_dmon else tables.under(names)
    layout = Layout(head[header_line - 1] if header_line else "", separator, table, decimal_comma)
    rows = DelimitedRows(layout, find_layout, context)
    for block in source.blocks():
        yield from rows.samples(block.after(header_line))
    yield from tables.rest()
