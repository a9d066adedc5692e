"""Read many small LDMS dumps, such as a file for each node, as one block: each costs more to start than to parse."""

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

import polars as pl

from gputelemetry.core import limits
from gputelemetry.core.errors import TelemetryError
from gputelemetry.files.source import Block, count_byte
from gputelemetry.readers import ldms
from gputelemetry.readers.context import Bookmark, ReadContext
from gputelemetry.readers.options import ReadOptions

SMALL_BYTES = limits.LINE_BYTES  # so no line can be too long


@dataclass
class JoinedContext(ReadContext):
    """Its lines are those under the files' headers, counted from 0."""

    paths: list[Path] = field(default_factory=list)
    first_lines: list[int] = field(default_factory=list)
    bookmarks: list[Bookmark] = field(default_factory=list)

    def where(self, line: int | None) -> tuple[str, int | None]:
        file = bisect_right(self.first_lines, line or 0) - 1
        return str(self.paths[file]), None if line is None else line - self.first_lines[file] + 2


def read_joined(paths: list[Path], options: ReadOptions) -> tuple[pl.DataFrame, JoinedContext] | None:
    """None unless all have one header that names hosts and GPUs, and nothing in them has to be judged by its file."""
    try:
        with paths[0].open("rb") as first:
            header = (first_line := first.readline(SMALL_BYTES)).decode(errors="replace").rstrip("\r\n")
        if options.mapped or not ldms.is_header(header):
            return None
        contents = [path.read_bytes() for path in paths]
    except OSError:
        return None
    if not all(own.startswith(first_line) and own.endswith(b"\n") and own != first_line for own in contents):
        return None
    data = b"".join(memoryview(own)[len(first_line) :] for own in contents)
    lines = [count_byte(own, b"\n") - 1 for own in contents]
    context = JoinedContext(str(paths[0]), "", options, paths=paths, first_lines=[0, *accumulate(lines[:-1])])
    roles = context.match(ldms.names_in(header), dcgm=True).roles
    if not data.isascii() or b"\0" in data or not {"node", "gpu"} <= roles.keys():
        return None
    try:
        rows = ldms.rows_under(header, context)
        notes_on_header = list(context.tally.notes)
        samples = rows.regular(Block(data, 0, sum(lines)))
    except TelemetryError:
        return None
    if samples is None or context.tally.rows_set_aside or context.tally.notes != notes_on_header:
        return None
    context.tally.files_read = len(paths)
    context.bookmarks = [Bookmark(len(own), count + 2, header) for own, count in zip(contents, lines, strict=True)]
    return samples, context
