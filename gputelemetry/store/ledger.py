"""Remember how far each file has been read, so that ingesting it again costs only what is new.

The ledger only saves time: rows that are read twice merge into one sample anyway.
"""

import hashlib
import os
from dataclasses import astuple, dataclass
from pathlib import Path

import polars as pl

from gputelemetry.readers.reading import Bookmark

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


def path_hash(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


def look_at(path: Path) -> Entry | None:
    """Describe a file as it is now; None for a pipe, or if it cannot be read, which its reader will report."""
    try:
        status = path.stat()
        if not path.is_file():
            return None
        return Entry(path_hash(path), status.st_size, status.st_mtime_ns, _fingerprint(path, status.st_size))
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


def entries_for(ledger: pl.DataFrame, paths: list[Path]) -> dict[str, Entry]:
    known = ledger.filter(pl.col("path_hash").is_in([path_hash(path) for path in paths]))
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
