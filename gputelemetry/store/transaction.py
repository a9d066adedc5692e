"""Change a store as its only writer, so that it goes from one whole state to the next or not at all."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import polars as pl

from gputelemetry.core.errors import TelemetryError
from gputelemetry.files.output import give_access_of, make_private
from gputelemetry.store import cleanup, reserve
from gputelemetry.store.lock import LOCK, locked
from gputelemetry.store.state.manifest import (
    BACKUP_MARK,
    FOLDERS,
    KEPT_FOLDERS,
    MANIFEST,
    SPARES,
    STAGING,
    Manifest,
    encoded,
    load_manifest,
    save_manifest,
    unique_suffix,
)
from gputelemetry.store.state.snapshot import Snapshot
from gputelemetry.store.state.tables import read_table

_COMMITS_KEPT = 2  # replaced files outlive this many commits, for the readers that are still using them


class NoSpaceError(TelemetryError):
    """The store's disk, or its owner's quota, is full."""


class Transaction:
    """The right to commit a new state on top of `before`. Only `transaction` gives it."""

    def __init__(self, root: Path, before: Manifest) -> None:
        self.root, self.before = root, before

    def table(self, name: str, schema: pl.Schema) -> pl.DataFrame:
        file = self.before.tables.get(name)
        return read_table(self.root / file) if file else schema.to_frame()

    def commit(self, state: Manifest, *, frees_space: bool = False) -> None:
        """Make a state the store's. All the files that it names must have been written.

        `frees_space` lets go of replaced files at once. A reader that misses them starts again on the new state.
        """
        after = replace(state, generation=self.before.generation + 1, id=self.before.id or unique_suffix())
        retired = [] if frees_space else [sorted(self.before.files - after.files), *self.before.retired][:_COMMITS_KEPT]

        # Where locks do not reach across nodes (Lustre's localflock), another writer may have been at work.
        on_disk = load_manifest(self.root) if (self.root / MANIFEST).exists() else self.before
        if on_disk != self.before or not all((self.root / file).exists() for file in after.files - on_disk.files):
            cause = "another ingest changed the store meanwhile, so nothing of this one was kept."
            raise TelemetryError(cause, "Run it again, and always from the same node.", self.root)
        give_access_of(self.root, (self.root / file for file in after.files - on_disk.files))
        (self.root / BACKUP_MARK).unlink(missing_ok=True)
        save_manifest(self.root, encoded(after := replace(after, retired=retired)))
        self.before = after


@contextmanager
def transaction(
    root: Path, wait: float, slice_length: int = 0, *, uses_reserve: bool = False, may_lack_files: bool = False
) -> Iterator[Transaction]:
    """Lock the store, making it with that `slice_length` if need be. What is not committed by the end is removed."""
    with write_errors_explained(root):
        was_there = root.exists()
        if not has_manifest(root):
            check_is_unused(root)
            make_private(root)
        with locked(root, wait):
            is_new = not has_manifest(root)
            before = Manifest(slice_length) if is_new else load_manifest(root)
            cleanup.check_is_whole(root, before, may_lack_files=may_lack_files)
            if uses_reserve:
                reserve.release(root)
            make_folders(root)
            if is_new:  # from here on, a kill leaves an empty store and not a folder of unknown files
                save_manifest(root, encoded(before))
            cleanup.vouch_for_manifest(root)
            cleanup.remove_unknown_files(root, before)
            try:
                yield (change := Transaction(root, before))
            finally:
                shutil.rmtree(root / STAGING, ignore_errors=True)
                cleanup.remove_unknown_files(root, after := load_manifest(root))
                if not was_there and after.generation == 0:
                    shutil.rmtree(root, ignore_errors=True)
                elif after.id and (uses_reserve or change.before is not before):
                    reserve.top_up(root, after, Snapshot(root, after).census(labels=False).gpus.height)


@contextmanager
def write_errors_explained(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot write to the store: {error.strerror or error}. It is as it was before."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise NoSpaceError(cause, "Free some space, as prune can, and run this again.", root) from error
        raise TelemetryError(cause, "Check the space and permissions, and run this again.", root) from error


def has_manifest(root: Path) -> bool:
    """Tell whether a folder has a manifest, or has had one."""
    return (root / MANIFEST).exists() or any((root / SPARES).glob("manifest-*.json"))


def make_folders(root: Path) -> None:
    """Make those of a store's folders that it lacks, and empty the one for drafts."""
    shutil.rmtree(root / STAGING, ignore_errors=True)
    for folder in (root / name for name in FOLDERS):
        if not folder.exists():
            folder.mkdir()
            give_access_of(root, [folder])


def check_is_unused(root: Path) -> None:
    """Refuse a folder of someone's files, since we delete what the manifest does not name."""
    if not root.exists():
        return
    names = {entry.name for entry in root.iterdir()} if root.is_dir() else {""}
    has_data = any(any((root / folder).glob("*")) for folder in KEPT_FOLDERS)
    has_foreign_staging = any(not entry.name.startswith("manifest-") for entry in (root / STAGING).glob("*"))
    # Another writer may have made it a store meanwhile.
    if (names - {LOCK, *FOLDERS} or has_data or has_foreign_staging) and not has_manifest(root):
        cause = f"this is not a store: it is not an empty folder, and has no {MANIFEST}."
        raise TelemetryError(cause, "Give a new or empty folder for the store.", root)
