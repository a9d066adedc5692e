"""LDMS `store_csv` dumps, with the header in the file or in a `.HEADER` file beside it."""

import re
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from gputelemetry.core.errors import NotTelemetryError
from gputelemetry.files.delimited import split_line
from gputelemetry.files.paths import COMPRESSED
from gputelemetry.files.source import Source
from gputelemetry.readers.context import Clock, ReadContext
from gputelemetry.readers.delimited import DelimitedRows, Layout
from gputelemetry.readers.table import Table

FORMAT = "LDMS store_csv"
_INTERVAL_S = 10.0
_HEADER = re.compile(r'#(.*,)?"?Time(_msec)?"?,"?Time_usec\b')
_ROW = re.compile(r"\d{10}\.\d{6},\d{1,6},|\d{13},\d{1,3},")


def sniff(source: Source) -> bool:
    first = source.head_lines(1)[0]
    return bool(_HEADER.match(first) or _ROW.match(first) or _header_file(source.path))


def read(source: Source, context: ReadContext) -> Iterator[pl.DataFrame]:
    context.clock, context.default_interval = Clock.ABSOLUTE, _INTERVAL_S

    def find_layout(line: str) -> Layout | None:
        return _layout(line, context) if _HEADER.match(line) else None

    header, header_line = source.head_lines(1)[0], 1
    if not _HEADER.match(header):
        header, header_line = _separate_header(source, context), 0
    if resumed := context.resume(source):
        header, header_line = resumed, 0
    rows = DelimitedRows(_layout(header, context), find_layout, context)
    if rows.layout.table is None and source.head.count(b"#") <= 1 and not context.bookmark:
        cause = "this LDMS dump has no GPU counters."
        raise NotTelemetryError(cause, "Give the files of the dcgm_sampler's schema.", source.path)

    lines_above = b""
    for block in source.blocks():
        is_suspect = block.unfinished and _may_be_cut(block.data, lines_above)
        yield from rows.samples(block.after(header_line), distrust_last_cell=is_suspect)
        lines_above = block.data[-8192:]
    context.set_bookmark(source, rows.layout.header)


def _may_be_cut(line: bytes, lines_above: bytes) -> bool:
    """LDMS ends every line, so one without an end may stop in mid-number: unless none above is longer."""
    rows = lines_above.rpartition(b"#")[2].splitlines()[1:]
    longest = max((len(row.rpartition(b",")[2]) for row in rows), default=len(line))
    return len(line.rstrip().rpartition(b",")[2]) < longest


def _layout(header: str, context: ReadContext) -> Layout:
    # With a decomposition, LDMS can write a comma after the # that the rows lack.
    names = split_line(header.removeprefix("#").removeprefix(","), ",")
    is_about_gpus = context.match(names, dcgm=True).names_gpus
    return Layout(header, ",", Table(names, context, dcgm=True) if is_about_gpus else None)


def _separate_header(source: Source, context: ReadContext) -> str:
    if names := context.options.column_names:
        return ",".join(names)
    if path := _header_file(source.path):
        with Source(path) as header:
            return header.head_lines(1)[0]
    cure = "Put its .HEADER file in the same folder, or name the columns with --columns."
    raise context.error("this looks like an LDMS dump, but it has no header.", cure, 1)


def _header_file(path: Path) -> Path | None:
    """`dcgm` pairs with `dcgm.HEADER`, and after a rollover `dcgm.<epoch>` with `dcgm.HEADER.<epoch>`."""
    name = re.sub(COMPRESSED, "", path.name)
    schema, _, epoch = name.rpartition(".")
    names = [f"{name}.HEADER"]
    if epoch.isdigit():
        names += [f"{schema}.HEADER.{epoch}", f"{schema}.HEADER"]
    candidates = (path.with_name(name + suffix) for name in names for suffix in ("", path.suffix))
    return next((candidate for candidate in candidates if candidate.is_file()), None)
