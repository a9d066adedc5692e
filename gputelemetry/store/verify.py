"""Find the damaged files of a store, and let go of them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from gputelemetry.store.slices import SliceFile
from gputelemetry.store.snapshot import Snapshot
from gputelemetry.store.tables import DamagedFileError, read_table
from gputelemetry.store.transaction import transaction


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
    return damage


def read_through(part: SliceFile) -> None:
    part.census()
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
