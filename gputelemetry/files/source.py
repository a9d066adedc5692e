"""A file's bytes as blocks of whole UTF-8 lines, however it was compressed and encoded."""

import codecs
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import islice
from math import inf
from pathlib import Path
from typing import Self, cast

import numpy as np
import polars as pl

from gputelemetry.core import limits
from gputelemetry.core.arrays import Array, Ints, keep_freed_memory
from gputelemetry.core.errors import NoSamplesError, NotTelemetryError, TelemetryError
from gputelemetry.core.executors import one_ahead

BLOCK_BYTES = 20 * 2**20  # under the size from which glibc maps, and faults in, each block afresh
_HEAD_BYTES = 256 * 2**10
_BLOCK_LINES = 2**20
_MOST_HOLES = 100
_ZEROS = re.compile(rb"\0+")
_LINE_WITH_ZEROS = re.compile(rb"(?m)^[^\0\n]*+\0.*")
_CONTROL_BYTES = bytes([*range(8), *range(14, 26), *range(28, 32)])
# Colour codes, in a log captured from a terminal; and byte-order marks, in files that were joined with cat.
_INVISIBLE = re.compile("\x1b\\[[0-9;]*[mK]|\ufeff")


class LineTooLongError(TelemetryError):
    """A line is past the limit. A format that has a way to write shorter ones gives its own cure."""


@dataclass(frozen=True)
class Block:
    """Consecutive lines. Only a file's last line can be `unfinished`, and it comes as a block of its own."""

    data: bytes
    first_line: int
    lines: int
    unfinished: bool = False

    def after(self, line: int) -> Self:
        """The part that comes after a line of the file."""
        skipped = min(max(line + 1 - self.first_line, 0), self.lines)
        data = self.data.split(b"\n", skipped)[-1]
        return replace(self, data=data, first_line=self.first_line + skipped, lines=self.lines - skipped)

    def to_frame(self) -> pl.DataFrame:
        """The lines that hold more than separators, as `line` number and `text`."""
        text = pl.Series([decode(self.data)]).str.split("\n").explode().head(self.lines).str.strip_chars("\r")
        lines = pl.DataFrame({"line": row_numbers(len(text), self.first_line), "text": text})
        return lines.filter(pl.col("text").str.contains(r'[^\s,;|"\x1a]'))


class Source:
    """An open file. It is read once from start to end, so a pipe does as well."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.cut_short = False  # whether the compressed data ended too soon
        self.unfinished_line: int | None = None  # the number of a last line without an end, once it is reached
        self.offset = 0  # of the end of the last whole line handed out
        self.next_line = 1
        self.holes: dict[int, int] = {}  # runs of zeros, as {end: start}: data that has yet to arrive, or was lost
        self._encoding: str | None = None  # open for as long as all is ASCII
        self._decoder: codecs.IncrementalDecoder | None = None
        self._has_bom = self._lone_returns = False
        self._cleanup = ExitStack()
        try:
            self._file = path.open("rb")
        except OSError as error:
            raise TelemetryError(f"{error.strerror}.", "Check the path and its permissions.", path) from error
        try:
            self._read_head()
            self._check_head()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()
        self._file.close()

    @property
    def position(self) -> int:
        """How far into the file on disk we are, for a progress bar."""
        return self._file.tell() if self._file.seekable() else 0

    @property
    def is_plain(self) -> bool:
        """Whether `offset` and `holes` are places in the file, at which reading can start."""
        is_rewritten = self._encoding not in (None, "utf_8", "latin_1") or self._lone_returns or self._has_bom
        return self._stream is self._file and self._file.seekable() and not is_rewritten

    def head_lines(self, most: int = 200) -> list[str]:
        lines = b"\n".join(self.head.split(b"\n", most)[:most])
        return [line.rstrip("\r") for line in decode(lines).split("\n")]

    def resume_at(self, offset: int, line: int) -> None:
        self._file.seek(offset)
        self._unread, self.offset, self.next_line = b"", offset, line

    def skip_first_line(self) -> None:
        line, _, self._unread = self._unread.partition(b"\n")
        self.offset, self.next_line = self.offset + self._size_on_disk(line) + 1, 2

    def read_all(self, most: int, what: str, cure: str) -> bytes:
        """The whole content, which is refused if it has more than `most` bytes."""
        content = self._unread + self._read(max(most + 1 - len(self._unread), 0))
        if len(content) > most:
            raise TelemetryError(f"this {what} is larger than the limit of {most // 2**20:,} MiB.", cure, self.path)
        return content

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, with its number."""
        for block in self.blocks():
            lines = enumerate(decode(block.data).split("\n"), block.first_line)
            yield from ((number, line.removesuffix("\r")) for number, line in lines if line.strip(" \t\r\x1a"))

    def blocks_ahead(self, prepare: Callable[[Block], Block]) -> Iterator[Block]:
        """As `blocks`, but each is read and prepared while the caller has the last. `offset` runs ahead too."""
        is_long = self._file.seekable() and (not self.is_plain or os.fstat(self._file.fileno()).st_size > BLOCK_BYTES)
        blocks = map(prepare, self.blocks())
        return self._cleanup.enter_context(closing(one_ahead(blocks))) if is_long else blocks

    def blocks(self) -> Iterator[Block]:
        rest, self._unread = self._unread, b""
        keep_freed_memory()
        if self.is_plain:
            self._file.seek(self.offset)
            rest = b""
        while True:
            more = self._read(self._to_a_line_end(BLOCK_BYTES) if self.is_plain else BLOCK_BYTES)
            data = rest + more
            # A hole can stand for the end of one line and the start of another.
            if (self.holes or not self.is_plain) and b"\0" in data:
                data = _LINE_WITH_ZEROS.sub(b"\0", data)
            cut = data.rfind(b"\n") + 1
            data, rest = data[:cut], data[cut:]
            if data:
                if self.is_plain and b"\0" not in rest:
                    self.offset = self._file.tell() - self._size_on_disk(rest)
                yield from self._blocks_of(data)
            if len(rest) > limits.LINE_BYTES:
                raise self._line_too_long(self.next_line)
            if not more:
                break
        if rest.strip(b" \t\r\x1a"):
            self.unfinished_line = self.next_line
            yield Block(rest + b"\n", self.next_line, 1, unfinished=True)

    def _size_on_disk(self, data: bytes) -> int:
        return len(data.decode() if self._decoder else data)  # of a plain file, so in Latin-1 if it is decoded

    def _to_a_line_end(self, size: int) -> int:
        """Stretch a read so that it ends with a line, which saves copying it to join the rest of one."""
        here = self._file.tell()
        self._file.seek(here + size)
        rest_of_line = len(self._file.readline(2**16))
        self._file.seek(here)
        return size + rest_of_line

    def _blocks_of(self, data: bytes) -> Iterator[Block]:
        start = 0
        while len(data) - start > limits.LINE_BYTES:
            end = data.rfind(b"\n", start, start + limits.LINE_BYTES + 1)
            if end < 0:
                raise self._line_too_long(self.next_line + data.count(b"\n", 0, start))
            start = end + 1
        lines = count_byte(data, b"\n")
        if lines > _BLOCK_LINES and data.strip():  # a line costs far more memory than its bytes
            middle = data.index(b"\n", min(len(data) // 2, data.rindex(b"\n", 0, -1))) + 1
            yield from self._blocks_of(data[:middle])
            yield from self._blocks_of(data[middle:])
            return
        self.next_line += lines
        if lines <= _BLOCK_LINES:
            yield Block(data, self.next_line - lines, lines)

    def _line_too_long(self, line: int) -> LineTooLongError:
        cause = f"this line is longer than the limit of {limits.LINE_BYTES // 2**20} MiB."
        return LineTooLongError(cause, "Check that this is the right file, or delete the line.", self.path, line)

    def _read_head(self) -> None:
        self._stream = _decompressed(self._file)
        head = self._read_bytes(_HEAD_BYTES)
        starts_late = head.startswith(bytes(8))  # a writer can go on at its old place in a file that was truncated
        while starts_late and head.startswith(b"\0"):
            text = head.lstrip(b"\0")
            self.offset += len(head) - len(text)
            head = text + self._read_bytes(_HEAD_BYTES - len(text))
        if len(head) == _HEAD_BYTES and len(head.split(b"\n", 3)) <= 3:  # a header can name thousands of series
            head += self._read_bytes(limits.LINE_BYTES)
        self.is_parquet, self._has_bom = head.startswith(b"PAR1"), head.startswith(codecs.BOM_UTF8)
        self._unread = head if self.is_parquet else self._as_utf8(head.removeprefix(codecs.BOM_UTF8))
        if b"\r" in self._unread and b"\n" not in self._unread and not self.is_parquet:
            self._lone_returns, self._unread = True, self._unread.replace(b"\r", b"\n")
        self.head = self._unread[: 2 * len(head)]  # Latin-1 can double in size

    def _check_head(self) -> None:
        if not self.head.strip():
            cause = "the compressed file is cut short." if self.cut_short else "the file is empty."
            raise NoSamplesError(cause, "Check that whatever writes or copies it has finished.", self.path)
        start = re.sub(rb"\0\0{255,}", b"", self.head[:4096])  # a hole left by a crash
        if not self.is_parquet and len(start.translate(None, _CONTROL_BYTES)) < 0.98 * len(start):
            cure = "Give a text, JSON or Parquet file, plain or compressed with gzip, zstd, bzip2 or xz."
            if start.startswith(b"PK"):
                cure = "Unpack the archive, or save the spreadsheet as CSV."
            raise NotTelemetryError("this is a binary file, not a table of text.", cure, self.path)
        if b"\0" in self.head:
            self.head = _LINE_WITH_ZEROS.sub(b"\0", self.head)

    def _read(self, size: int) -> bytes:
        data = self._read_bytes(size) if self.is_parquet else self._as_utf8(self._read_bytes(size))
        return data.replace(b"\r", b"\n") if self._lone_returns else data

    def _as_utf8(self, data: bytes) -> bytes:
        """The encoding is chosen once, by a block's worth from where the file first has more than ASCII."""
        if self._encoding is None and (not data.isascii() or _is_wide(data)):
            data += self._read_bytes(BLOCK_BYTES)
            self._encoding = _encoding_of(data)
            if self._encoding != "utf_8":
                self._decoder = codecs.getincrementaldecoder(self._encoding)(errors="replace")
        return self._decoder.decode(data).encode() if self._decoder else data

    def _read_bytes(self, size: int) -> bytes:
        if self._stream is self._file:
            try:
                return self._noting_holes(self._file.read(size))
            except OSError as error:
                raise TelemetryError(f"cannot be read: {error}.", "Check the disk.", self.path) from error
        # In small steps, so that a stream that is cut short still gives all that comes before.
        pieces = []
        try:
            while size > 0 and not self.cut_short and (piece := self._stream.read1(min(size, 2**16))):
                pieces.append(piece)
                size -= len(piece)
        except EOFError:
            self.cut_short = True
        except Exception as error:  # each codec has a class of its own
            cause = f"the compressed data is damaged ({error})."
            raise TelemetryError(cause, "Copy or compress the file again.", self.path) from error
        return b"".join(pieces)

    def _noting_holes(self, data: bytes) -> bytes:
        if len(self.holes) < _MOST_HOLES and (first := data.find(b"\0")) >= 0 and self._file.seekable():
            start = self._file.tell() - len(data)
            for hole in islice(_ZEROS.finditer(data, first), _MOST_HOLES):
                begin, end = start + hole.start(), start + hole.end()
                self.holes[end] = self.holes.pop(begin, begin)  # it may go on from the read before
        return data


def _decompressed(file: io.BufferedReader) -> io.BufferedIOBase:
    if file.peek().isascii():  # which no compressed data is; loading the codecs takes 10 ms
        return file
    import gzip

    from xopen import xopen

    # Without a name, xopen goes by the content. Browsers unpack a download and still call it .gz.
    cast(io.FileIO, file.raw).name = ""
    stream = cast(io.BufferedIOBase, xopen(file, "rb", threads=0))
    # Its gzip reader and the buffer around its zstd reader read ahead, and lose that part if the stream is cut short.
    if isinstance(stream, gzip.GzipFile):
        return gzip.GzipFile(fileobj=file)
    is_buffered = isinstance(stream, io.BufferedReader) and stream is not file
    return cast(io.BufferedIOBase, stream.detach()) if is_buffered else stream


def _is_wide(data: bytes) -> bool:
    """Whether there are zeros between the characters, as in UTF-16 and UTF-32."""
    return b"\0" in data[:64].strip(b"\0")


def _encoding_of(data: bytes) -> str:
    from charset_normalizer import from_bytes

    # The data may stop in the middle of a character, which no encoding would fit.
    if _is_wide(data):
        whole, candidates = data[: len(data) // 4 * 4], ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
    else:
        lines = data[: data.rfind(b"\n") + 1]
        whole, candidates = data if lines.isascii() else lines, ["utf_8", "latin_1"]
    # Without a threshold, since a few odd symbols in a short file can pass any, and no encoding would be left.
    matches = from_bytes(whole, cp_isolation=candidates, threshold=inf, preemptive_behaviour=False)
    fitting = [match.encoding for match in matches]
    # Any bytes fit Latin-1, and the library can rank it above UTF-8 for a few Chinese names. So it comes last.
    return min(fitting, key=lambda name: name == "latin_1", default="utf_8")


def decode(data: bytes) -> str:
    """The text of bytes that a `Source` handed out, without what an editor would not show."""
    return visible(data.decode(errors="replace"))


def visible(text: str) -> str:
    return _INVISIBLE.sub("", text) if "\x1b" in text or "\ufeff" in text else text


def row_numbers(count: int, first: int = 1) -> pl.Series:
    return pl.int_range(first, first + count, eager=True).alias("line")


def line_starts(data: Array) -> Ints:
    """Where each line of a block's bytes starts, and then where the last one ends."""
    return np.append(0, np.flatnonzero(data == ord("\n")) + 1)


def count_byte(data: bytes, byte: bytes) -> int:
    """`bytes.count`, several times faster; the steps keep the comparison in the cache."""
    values, step = np.frombuffer(data, np.uint8), 2**19
    return sum(int(np.count_nonzero(values[at : at + step] == byte[0])) for at in range(0, len(data), step))
