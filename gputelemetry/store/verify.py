"""Find the damaged files of a store, and let go of them."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl

from gputelemetry.store.cleanup import check_is_whole
from gputelemetry.store.draft import Draft
from gputelemetry.store.state.manifest import MANIFEST, DayEntry, History, Manifest, WeekEntry, load_manifest
from gputelemetry.store.state.slices import SliceFile
from gputelemetry.store.state.snapshot import Snapshot
from gputelemetry.store.state.stretches import stretches_of
from gputelemetry.store.state.tables import DamagedFileError, checked, read_table
from gputelemetry.store.transaction import transaction

_IRREPLACEABLE = ("jobs", "pruned_census", "mig_nodes")
_FOUND_WHOLE: set[tuple[Path, int]] = set()


def checks_of(snapshot: Snapshot) -> dict[str, Callable[[], object]]:
    """Give a function for each file, which reads it against its checksums and raises an error if it is damaged."""
    manifest, root = snapshot.manifest, snapshot.root
    return {
        **{file: partial(checked, root / file) for file in sorted(manifest.files)},
        **{file: partial(read_table, root / file) for file in manifest.tables.values()},
        **{part.entry.file: partial(read_through, part) for part in snapshot.slices},
    }


def find_damage(snapshot: Snapshot) -> dict[str, DamagedFileError]:
    """Read every page against its checksum."""
    check_is_whole(snapshot.root, snapshot.manifest, may_lack_files=True)
    damage = {}
    for file, check in checks_of(snapshot).items():
        try:
            check()
        except DamagedFileError as error:
            damage[file] = error
    # That can take hours, in which writers remove the files that they have replaced.
    still_named = load_manifest(snapshot.root).files
    damage = {file: error for file, error in damage.items() if file in still_named}
    if not damage:
        with suppress(OSError):  # after a copy, this is what clears the slices of suspicion
            os.utime(snapshot.root / MANIFEST)
    return damage


def _made_again(manifest: Manifest) -> set[str]:
    """List the files whose loss costs no samples."""
    return {*manifest.history.files, *manifest.edges}


def check_for_other_readers(snapshot: Snapshot) -> None:
    """Check slices before DuckDB or polars read them, since those ignore checksums.

    Only suspect ones are read through.
    """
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
    """Commit a state without the damaged files. That rebuilds the history where samples remain."""
    with transaction(root, wait=0, may_lack_files=True) as change:
        after = change.before
        if damage := find_damage(Snapshot(root, after)):
            slices = [replace(entry, edges=None) if entry.edges in damage else entry for entry in after.slices]
            after = replace(after, slices=slices, history=_without(after, damage))
            if damage.keys() - _made_again(change.before):
                # The ledger goes too, so that dumps are read afresh; and all that was made of what is lost.
                tables = {name: after.tables[name] for name in _IRREPLACEABLE if name in after.tables}
                after = replace(
                    after,
                    slices=[entry for entry in after.slices if entry.file not in damage],
                    tables={name: file for name, file in tables.items() if file not in damage},
                    records=[entry for entry in after.records if entry.file not in damage],
                    history=replace(after.history, version=""),
                )
            files: list[DayEntry | WeekEntry] = [*change.before.records, *change.before.history.all_jobs]
            lost = stretches_of(entry for entry in files if entry.file in damage)
            mended = Draft(root, change.before).update(after, {}, redone=lost.with_columns(pl.col("to") + 1))
            change.commit(mended.manifest)
        return damage


def _without(manifest: Manifest, damage: Collection[str]) -> History:
    """Drop damaged files from a history, and the partials of lost days of `gpu_hours`, so that those are made again."""

    def whole(days: list[DayEntry]) -> list[DayEntry]:
        return [day for day in days if day.file not in damage]

    history = manifest.history
    lost = [day for day in history.gpu_hours if day.file in damage]
    redone = {
        entry.file for entry in manifest.slices for day in lost if entry.start < day.end and entry.end > day.start
    }
    return replace(
        history,
        partials={name: file for name, file in history.partials.items() if name not in redone and file not in damage},
        carried=None if history.carried in damage else history.carried,
        lookback=None if history.lookback in damage else history.lookback,
        jobs=whole(history.jobs),
        pruned_jobs=whole(history.pruned_jobs),
        displaced_jobs=whole(history.displaced_jobs),
        gpu_hours=whole(history.gpu_hours),
    )
