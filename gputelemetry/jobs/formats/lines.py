"""The lines of a text file, for the readers that take them one by one."""

import re
from collections.abc import Iterator

from gputelemetry.files.source import COLOUR_CODE, Source, decode
from gputelemetry.jobs.context import RecordsContext


class Lines:
    """Each line that is not blank, with its number. `unfinished` becomes the number of a last line without an end."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.unfinished: int | None = None

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for block in self._source.blocks():
            if block.unfinished:
                self.unfinished = block.first_line
            # Files that were joined with cat have a byte-order mark in the middle.
            text = re.sub(COLOUR_CODE, "", decode(block.data)).replace("\ufeff", "").replace("\r\n", "\n")
            for number, line in enumerate(text.split("\n"), block.first_line):
                if line.strip(" \t\r\x1a"):
                    yield number, line

    def set_aside(self, context: RecordsContext, reason: str, line: int) -> None:
        context.set_aside("last line cut short" if line == self.unfinished else reason, line)

    def note_if_unfinished(self, context: RecordsContext, line: int) -> None:
        if line == self.unfinished:
            context.note("the last line has no line end. It was kept, but its last field may be cut short.", line)
