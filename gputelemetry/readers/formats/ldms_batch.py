"""Read many small LDMS dumps, such as a file for each node, as one block: each costs more to start than to parse."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from gputelemetry.core import limits
from gputelemetry.core.errors import TelemetryError
from gputelemetry.files.context import joined_lines
from gputelemetry.files.source import Source, count_byte, decode
from gputelemetry.readers.context import Bookmark, ReadContext
from gputelemetry.readers.formats import ldms
from gputelemetry.readers.options import ReadOptions

SMALL_BYTES = limits.LINE_BYTES  # so no line can be too long


@dataclass
class JoinedContext(ReadContext):
    bookmarks: list[Bookmark] = field(default_factory=list)  # one for each file


def read_joined(paths: list[Path], options: ReadOptions) -> tuple[pl.DataFrame, JoinedContext] | None:
    """Read small dumps as one, or give None if they must be read one by one.

    They can be joined if all are plain files under one header that names hosts and GPUs, and no row needs a note.
    """
    if options.mapped:
        return None
    contents = []
    try:
        for path in paths:
            with Source(path) as source:
                # Bookmarks are places in the file on disk.
                if not source.is_plain or source.holes or not source.head.startswith(b"#"):
                    return None
                contents.append(source.read_all(SMALL_BYTES, "dump", ""))
    except TelemetryError:
        return None
    first_line = contents[0][: contents[0].find(b"\n") + 1]
    header = decode(first_line).rstrip("\r\n")
    if not first_line.isascii() or not ldms.is_header(header):
        return None
    if not all(own.startswith(first_line) and own.endswith(b"\n") and own != first_line for own in contents):
        return None
    data = b"".join(memoryview(own)[len(first_line) :] for own in contents)
    lines = [count_byte(own, b"\n") - 1 for own in contents]
    context = JoinedContext(str(paths[0]), "", options, later_names=[str(path) for path in paths[1:]])
    roles = context.match(ldms.names_in(header), dcgm=True).roles
    if not data.isascii() or b"\0" in data or not {"node", "gpu"} <= roles.keys():
        return None
    try:
        rows = ldms.rows_under(header, context)
        notes_on_header = list(context.tally.notes)
        own_lines = pl.Series(np.concatenate([np.arange(2, count + 2) for count in lines]))
        samples = rows.regular(data, joined_lines(own_lines, lines))
    except TelemetryError:
        return None
    if samples is None or context.tally.rows_set_aside or context.tally.notes != notes_on_header:
        return None
    context.tally.files_read = len(paths)
    context.bookmarks = [Bookmark(len(own), count + 2, header) for own, count in zip(contents, lines, strict=True)]
    return samples, context
