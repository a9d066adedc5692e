"""Remember how far each file or server has been read, so that ingesting it again costs only what is new.

Rows that are read twice merge into one sample anyway. The ledger also keeps the headers of logs that lose theirs.
"""

import hashlib
import os
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import polars as pl

from gputelemetry.readers.context import Bookmark, ReadContext
from gputelemetry.readers.inputs import Input
from gputelemetry.readers.options import ReadOptions
from gputelemetry.readers.prometheus.server import Stretch
from gputelemetry.readers.rotation import unrotated

SCHEMA = pl.Schema(
    {
        "path_hash": pl.String,
        "size": pl.Int64,
        "modified_ns": pl.Int64,
        "fingerprint": pl.String,
        "offset": pl.Int64,
        "line": pl.Int64,
        "header": pl.String,
    }
)
_FINGERPRINT_BYTES = 2**16


@dataclass(frozen=True)
class Entry:
    """The ledger's note of one file, as that was when it was read.

    `fingerprint` is a digest of both ends of its first `size` bytes; and then, after colons, the places at which it
    had holes. An entry of size 0 with a `header` is for the file that opens with certain lines, whatever its name.
    """

    path_hash: str
    size: int
    modified_ns: int
    fingerprint: str
    offset: int | None = None
    line: int | None = None
    header: str | None = None

    @property
    def digest(self) -> str:
        return self.fingerprint.split(":")[0]

    @property
    def holes(self) -> list[int]:
        return [int(place) for place in self.fingerprint.split(":")[1:]]


def key_of(item: Input, options: ReadOptions) -> str | None:
    """Give the key by which an input is remembered. It includes --map, under which a file gives other columns."""
    if item.path:
        name = os.fsencode(os.path.realpath(item.path))
    elif isinstance(item.content, Stretch):
        name = item.content.identity.encode()
    else:
        return None
    mapped = repr(sorted(options.mapped.items())).encode() if options.mapped else b""
    return hashlib.sha256(name + mapped).hexdigest()[:32]


def look_at(item: Input, options: ReadOptions) -> Entry | None:
    """Describe an input as it is now. None if it cannot be remembered, or read, which its reader will report."""
    key, path = key_of(item, options), item.path
    if key is None or path is None:
        return Entry(key, 0, 0, "") if key and item.content.settled else None
    try:
        status = path.stat()
        if not path.is_file():
            return None
        return Entry(key, status.st_size, status.st_mtime_ns, _fingerprint(path, status.st_size))
    except OSError:
        return None


def is_unchanged(item: Input, now: Entry, before: Entry) -> bool:
    is_alike = (now.size, now.modified_ns, now.digest) == (before.size, before.modified_ns, before.digest)
    return is_alike and _are_zeros(item.content, before.holes)


def bookmark(path: Path, now: Entry, before: Entry) -> Bookmark | None:
    """Tell where to go on reading a file, if it has only grown since its ledger entry was made."""
    if before.offset is None or before.line is None or now.size <= before.size or now.size < before.offset:
        return None
    is_same_file = _fingerprint(path, before.size) == before.digest and _are_zeros(path, before.holes)
    return Bookmark(before.offset, before.line, before.header) if is_same_file else None


def entries_after(now: Entry, reading: ReadContext) -> list[Entry]:
    """Make the ledger entries of an input that has been read."""
    fingerprint = ":".join([now.digest, *map(str, sorted(set(reading.holes)))])
    entry = replace(now, fingerprint=fingerprint, header=reading.last_header or None)
    entries = [replace(entry, **vars(reading.bookmark)) if reading.bookmark else entry]
    return entries + [Entry(reading.opening, 0, 0, "", header=reading.inherited_header)] * bool(reading.opening)


def entries_for(ledger: pl.DataFrame, items: list[Input], options: ReadOptions) -> dict[str, Entry]:
    keys = pl.Series([key for item in items for key in keys_near(item, options)], dtype=pl.String)
    known = ledger.filter(pl.col("path_hash").is_in(keys.implode()))
    return {row[0]: Entry(*row) for row in known.iter_rows()}


def keys_near(item: Input, options: ReadOptions) -> list[str]:
    """List the keys of an input, and of the log that it was rotated from."""
    log = [replace(item, content=unrotated(item.path))] if item.path and unrotated(item.path) != item.path else []
    return [key for near in (item, *log) if (key := key_of(near, options))]


def headers_by_opening(ledger: pl.DataFrame) -> dict[str, str]:
    return dict(ledger.filter(size=0).select("path_hash", "header").drop_nulls().iter_rows())


def updated(ledger: pl.DataFrame, entries: list[Entry]) -> pl.DataFrame:
    new = pl.DataFrame([astuple(entry) for entry in entries], SCHEMA, orient="row")
    return pl.concat([ledger, new]).unique("path_hash", keep="last", maintain_order=True)


def _are_zeros(path: Path, places: list[int]) -> bool:
    """Tell whether a file still has its holes. On NFS or Lustre one can fill without a change of size or time."""
    if not places:
        return True
    with path.open("rb") as file:
        return all(file.seek(place) == place and file.read(1) == b"\0" for place in places)


def _fingerprint(path: Path, size: int) -> str:
    digest, length = hashlib.sha256(), min(size, _FINGERPRINT_BYTES)
    with path.open("rb") as file:
        for offset in (0, size - length):
            file.seek(offset)
            digest.update(file.read(length))
    return digest.hexdigest()[:32]
