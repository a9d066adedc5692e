"""Delimited tables: `nvidia-smi --query-gpu`, Grafana's CSV, and whatever people write themselves."""

import re
from collections.abc import Iterator

import polars as pl

from gputelemetry.core.errors import NotTelemetryError, quoted
from gputelemetry.files.delimited import find_header, first_line_of, has_decimal_commas, header_given
from gputelemetry.files.source import Source
from gputelemetry.readers import smi_dmon
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.delimited import DelimitedRows, Layout
from gputelemetry.readers.layouts import Tables
from gputelemetry.readers.mapping import MAP_CURE

FORMAT = "table"


def sniff(source: Source) -> bool:
    """Any text may be a table; `read` says what is missing if it is not."""
    return True


def read(source: Source, context: ReadContext) -> Iterator[pl.DataFrame]:
    head, tables = source.head_lines(), Tables(context)
    header = find_header(head, tables.known_in)
    if header is None:
        if not context.options.column_names:
            raise _unknown_format(source, head)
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


def _unknown_format(source: Source, head: list[str]) -> NotTelemetryError:
    number, first = first_line_of(head)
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
