"""Find the header of a log that was copied and truncated, and so goes on without one, perhaps in mid-line."""

import hashlib
import re
from functools import lru_cache
from pathlib import Path

import polars as pl

from gputelemetry.core.errors import TelemetryError
from gputelemetry.files.delimited import SEPARATORS, find_header
from gputelemetry.files.source import Source
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.rotation import older_copies
from gputelemetry.readers.tables.delimited import has_number
from gputelemetry.readers.tables.table import Tables

_IS_ROW = has_number(SEPARATORS.strip(" "))
_TWO_NAMES = re.compile(r"[^\W\d]{3}.{0,200}\W[^\W\d]{3}")


def inherit_header(source: Source, context: ReadContext) -> str | None:
    """Find the last header that a log had before this file, if the file starts with rows."""
    first, *others = source.head_lines()
    starts_with_rows = any(re.search(_IS_ROW, line) for line in (first, *others[:1]))
    is_header = _TWO_NAMES.search(first) and not re.search(_IS_ROW, first)
    if context.options.column_names or is_header or not starts_with_rows:
        return None
    opening = hashlib.sha256("\n".join([first, *others[:1]]).encode()).hexdigest()[:32]
    known = context.known_headers
    if header := known.get(opening) or _in_older_copies(source.path, context) or known.get(""):
        context.opening, context.inherited_header = opening, header
        start, *starts = (re.sub(r"\d", "0", re.split(r"[,;\t|]", line)[0]) for line in (first, *others))
        # Going by the form of the first cell, with all digits alike, it is the end of a longer one.
        if first and start not in starts and any(other.endswith(start) for other in starts) and not context.bookmark:
            source.skip_first_line()
            context.skip_lines("first line cut short", 1, 1)
    return header


def _in_older_copies(path: Path, context: ReadContext) -> str | None:
    for copy in older_copies(path):
        try:
            lines = _lines_of_words(copy, copy.stat().st_size, copy.stat().st_mtime_ns)
        except (TelemetryError, OSError):
            continue
        for line in reversed(lines):
            if find_header([line], Tables(context).known_in):
                return line
    return None


@lru_cache(maxsize=1024)
def _lines_of_words(path: Path, *version: int) -> list[str]:
    """Give a file's last lines without numbers, which may be headers.

    `version` only keeps the cache from going stale.
    """
    with Source(path) as source:
        blocks = (block.to_frame() for block in source.blocks() if not block.unfinished)
        wordy = (lines.filter(~pl.col("text").str.contains(_IS_ROW)) for lines in blocks)
        return [line for lines in wordy for line in lines["text"].tail(20)]
