"""Remember how far each file or server has been read, so that ingesting it again costs only what is new.

The ledger only saves time: rows that are read twice merge into one sample anyway.
"""

import hashlib
import os
from dataclasses import astuple, dataclass
from pathlib import Path

import polars as pl

from gputelemetry.readers.context import Bookmark
from gputelemetry.readers.inputs import Input
from gputelemetry.readers.options import ReadOptions
from gputelemetry.readers.prometheus.server import Stretch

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
    """A file as it was when read. `fingerprint` covers both ends of its first `size` bytes."""

    path_hash: str
    size: int
    modified_ns: int
    fingerprint: str
    offset: int | None = None
    line: int | None = None
    header: str | None = None


def key_of(item: Input, options: ReadOptions) -> str | None:
    """What an input is remembered by. Under another --map it gives other columns, so then it is read again."""
    if item.path:
        name = os.fsencode(item.path.resolve())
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


def is_unchanged(now: Entry, before: Entry) -> bool:
    return astuple(now)[:4] == astuple(before)[:4]


def bookmark(path: Path, now: Entry, before: Entry) -> Bookmark | None:
    """Where to go on, if the file has only grown."""
    if before.offset is None or before.line is None or now.size <= before.size or now.size < before.offset:
        return None
    is_same_file = _fingerprint(path, before.size) == before.fingerprint
    return Bookmark(before.offset, before.line, before.header) if is_same_file else None


def entries_for(ledger: pl.DataFrame, items: list[Input], options: ReadOptions) -> dict[str, Entry]:
    keys = pl.Series([key_of(item, options) for item in items], dtype=pl.String)
    known = ledger.filter(pl.col("path_hash").is_in(keys.implode()))
    return {row[0]: Entry(*row) for row in known.iter_rows()}


def updated(ledger: pl.DataFrame, entries: list[Entry]) -> pl.DataFrame:
    new = pl.DataFrame([astuple(entry) for entry in entries], SCHEMA, orient="row")
    return pl.concat([ledger, new]).unique("path_hash", keep="last", maintain_order=True)


def _fingerprint(path: Path, size: int) -> str:
    digest, length = hashlib.sha256(), min(size, _FINGERPRINT_BYTES)
    with path.open("rb") as file:
        for offset in (0, size - length):
            file.seek(offset)
            digest.update(file.read(length))
    return digest.hexdigest()[:32]
