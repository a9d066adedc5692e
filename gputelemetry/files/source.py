"""A file's bytes as blocks of whole UTF-8 lines, however it was compressed and encoded."""

import codecs
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np

from gputelemetry.core import limits
from gputelemetry.core.arrays import Array, Ints
from gputelemetry.core.errors import NoSamplesError, NotTelemetryError, TelemetryError
from gputelemetry.core.heap import keep_freed_memory

BLOCK_BYTES = 24 * 2**20  # under the size from which glibc maps, and faults in, each block afresh
COLOUR_CODE = r"\x1b\[[0-9;]*[mK]"  # in a log captured from a terminal
_HEAD_BYTES = 256 * 2**10
_CONTROL_BYTES = bytes([*range(8), *range(14, 26), *range(28, 32)])


@dataclass(frozen=True)
class Block:
    """Consecutive lines. Only a file's last line can be `unfinished`, and it comes as a block of its own."""

    data: bytes
    first_line: int
    lines: int
    unfinished: bool = False


class Source:
    """An open file. It is read once from start to end, so a pipe does as well."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.cut_short = False
        self.offset = 0  # of the end of the last whole line handed out
        self.next_line = 1
        try:
            self._file = path.open("rb")
        except OSError as error:
            raise TelemetryError(f"{error.strerror}.", "Check the path and its permissions.", path) from error
        try:
            self._read_head()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> "Source":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._file.close()

    @property
    def position(self) -> int:
        """How far into the file on disk we are, for a progress bar."""
        return self._file.tell() if self._file.seekable() else 0

    @property
    def is_plain(self) -> bool:
        """Whether offsets in what we hand out are offsets in the file."""
        return self._stream is self._file and self._file.seekable() and not self._is_rewritten

    def require_text(self) -> None:
        start = re.sub(rb"\0{256,}", b"\0", self.head[:4096])  # a hole left by a crash; see `_block`
        if len(start.translate(None, _CONTROL_BYTES)) < 0.98 * len(start):
            cure = "Give a text, JSON or Parquet file, plain or compressed with gzip, zstd, bzip2 or xz."
            if start.startswith(b"PK"):
                cure = "Unpack the archive, or save the spreadsheet as CSV."
            raise NotTelemetryError("this is a binary file, not a table of text.", cure, self.path)

    def head_lines(self, most: int = 200) -> list[str]:
        return [re.sub(COLOUR_CODE, "", line).rstrip("\r") for line in decode(self.head).split("\n", most)[:most]]

    def resume_at(self, offset: int, line: int) -> None:
        self._file.seek(offset)
        self._unread, self.offset, self.next_line = b"", offset, line

    def read_all(self, most: int) -> bytes | None:
        """The whole content, or None if there is more than `most` bytes of it."""
        content = self._unread + self._read(max(most + 1 - len(self._unread), 0))
        return content if len(content) <= most else None

    def blocks(self) -> Iterator[Block]:
        rest, self._unread = self._unread, b""
        keep_freed_memory()
        if self.is_plain:
            self._file.seek(self.offset)
            rest = b""
        while True:
            more = self._read(self._to_a_line_end(BLOCK_BYTES) if self.is_plain else BLOCK_BYTES)
            cut = more.rfind(b"\n") + 1
            if cut == len(more) and not rest:
                data = more
            elif cut:
                data, rest = b"".join((rest, memoryview(more)[:cut])), more[cut:]
            else:
                data, newline, rest = (rest + more).rpartition(b"\n")
                data += newline
            if data:
                self.offset += len(data)
                yield self._block(data)
            if len(rest.strip(b"\0")) > limits.LINE_BYTES:
                raise self._line_too_long(self.next_line)
            if not more:
                break
        if rest.strip(b" \t\r\x1a"):
            yield Block(rest + b"\n", self.next_line, 1, unfinished=True)

    def _to_a_line_end(self, size: int) -> int:
        """Stretch a read so that it ends with a line, which saves copying it to join the rest of one."""
        here = self._file.tell()
        self._file.seek(here + size)
        rest_of_line = len(self._file.readline(2**16))
        self._file.seek(here)
        return size + rest_of_line

    def _block(self, data: bytes) -> Block:
        if b"\0" in data:
            # A crash can leave megabytes of zeros in a file on Lustre or NFS. They spoil one line.
            data = re.sub(rb"\0+", b"\0", data)
        start = 0
        while len(data) - start > limits.LINE_BYTES:
            end = data.rfind(b"\n", start, start + limits.LINE_BYTES + 1)
            if end < 0:
                raise self._line_too_long(self.next_line + data.count(b"\n", 0, start))
            start = end + 1
        block = Block(data, self.next_line, count_byte(data, b"\n"))
        self.next_line += block.lines
        return block

    def _line_too_long(self, line: int) -> TelemetryError:
        cause = f"this line is longer than the limit of {limits.LINE_BYTES // 2**20} MiB."
        return TelemetryError(cause, "Check that this is the right file, or delete the line.", self.path, line)

    def _read_head(self) -> None:
        self._stream = _decompressed(self._file)
        self._decoder: codecs.IncrementalDecoder | None = None
        self._lone_returns = False
        head = self._read(_HEAD_BYTES)
        if len(head) == _HEAD_BYTES and head.count(b"\n") < 3:  # a header can name thousands of series
            head += self._read(limits.LINE_BYTES)
        if encoding := _wide_encoding(head):
            self._decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
            head = self._decoder.decode(head).encode()
        if b"\r" in head and b"\n" not in head and not head.startswith(b"PAR1"):
            self._lone_returns, head = True, head.replace(b"\r", b"\n")
        self._is_rewritten = bool(self._decoder) or self._lone_returns or head.startswith(codecs.BOM_UTF8)
        self.head = self._unread = head.removeprefix(codecs.BOM_UTF8)
        if not self.head.strip():
            cause = "the compressed file is cut short." if self.cut_short else "the file is empty."
            raise NoSamplesError(cause, "Check that whatever writes or copies it has finished.", self.path)

    def _read(self, size: int) -> bytes:
        try:
            data = self._file.read(size) if self._stream is self._file else self._read_compressed(size)
        except OSError as error:
            raise TelemetryError(f"cannot be read: {error}.", "Check the disk.", self.path) from error
        if self._decoder:
            data = self._decoder.decode(data).encode()
        return data.replace(b"\r", b"\n") if self._lone_returns else data

    def _read_compressed(self, size: int) -> bytes:
        """Read in small steps, so that a stream that is cut short still gives all that comes before."""
        import lzma

        pieces = []
        while size > 0 and not self.cut_short:
            try:
                piece = self._stream.read1(min(size, 2**16))
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                if not isinstance(error, EOFError) and "Truncated" not in str(error):
                    cause = f"the compressed data is damaged ({error})."
                    raise TelemetryError(cause, "Copy or compress the file again.", self.path) from error
                self.cut_short, piece = True, b""
            if not piece:
                break
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)


def decode(data: bytes) -> str:
    """Read UTF-8, or else Latin-1, in which every byte is a character."""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data":
            return data[: error.start].decode()
        return data.decode("latin-1")


def line_starts(data: Array) -> Ints:
    """Where each line of a block's bytes starts, and then where the last one ends."""
    return np.append(0, np.flatnonzero(data == ord("\n")) + 1)


def count_byte(data: bytes, byte: bytes) -> int:
    """`bytes.count`, several times faster; the steps keep the comparison in the cache."""
    values, step = np.frombuffer(data, np.uint8), 2**19
    return sum(int(np.count_nonzero(values[at : at + step] == byte[0])) for at in range(0, len(data), step))


def _decompressed(file: io.BufferedReader) -> Any:
    magic = file.peek(6)[:6]
    if magic.startswith(b"\x1f\x8b"):
        import gzip

        return gzip.GzipFile(fileobj=file)
    if re.match(rb"BZh\d", magic):
        import bz2

        return bz2.BZ2File(file)
    if magic.startswith(b"\xfd7zXZ"):
        import lzma

        return lzma.LZMAFile(file)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow as pa

        return pa.CompressedInputStream(file, "zstd")
    return file


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, text, zeros in (
        ("utf-16-le", head[0:64:2], head[1:64:2]),
        ("utf-16-be", head[1:64:2], head[0:64:2]),
    ):
        if len(text) > 4 and not any(zeros) and all(text):
            return encoding
    return None
