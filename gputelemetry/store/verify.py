"""Find the damaged files of a store, and let go of them."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from gputelemetry.store.manifest import MANIFEST
from gputelemetry.store.slices import SliceFile
from gputelemetry.store.snapshot import Snapshot
from gputelemetry.store.tables import DamagedFileError, read_table
from gputelemetry.store.transaction import transaction

_FOUND_WHOLE: set[tuple[Path, int]] = set()


def find_damage(snapshot: Snapshot) -> dict[str, DamagedFileError]:
    """Read every page against its checksum."""
    checks: dict[str, Callable[[], object]] = {
        **{part.entry.file: partial(read_through, part) for part in snapshot.slices},
        **{file: partial(read_table, snapshot.root / file) for file in snapshot.manifest.tables.values()},
    }
    damage = {}
    for file, check in checks.items():
        try:
            check()
        except DamagedFileError as error:
            damage[file] = error
    if not damage:
        with suppress(OSError):  # after a copy, this is what clears the slices of suspicion
            os.utime(snapshot.root / MANIFEST)
    return damage


def check_for_other_readers(snapshot: Snapshot) -> None:
    """DuckDB and polars ignore checksums. Reading everything for them would be slow, so read what is suspect."""
    committed_ns = (snapshot.root / MANIFEST).stat().st_mtime_ns
    for part in snapshot.slices:
        modified_ns = part.check_size().st_mtime_ns
        if modified_ns > committed_ns and (part.path, modified_ns) not in _FOUND_WHOLE:
            read_through(part)
            _FOUND_WHOLE.add((part.path, modified_ns))


def read_through(part: SliceFile) -> None:
    part.stored_census()
    for _ in part.frames():
        pass


def drop_damage(root: Path) -> dict[str, DamagedFileError]:
    """Commit a state without the damaged files, and without the ledger, so that dumps are read afresh."""
    with transaction(root, slice_length=0, wait=0) as change:
        before = change.before
        if damage := find_damage(Snapshot(root, before)):
            slices = [entry for entry in before.slices if entry.file not in damage]
            tables = {name: file for name, file in before.tables.items() if name == "jobs" and file not in damage}
            change.commit(replace(before, slices=slices, tables=tables), {})
        return damage
