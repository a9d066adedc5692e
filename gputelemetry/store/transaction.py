"""Change a store as its only writer, so that it goes from one whole state to the next or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
from filelock import FileLock, Timeout

from gputelemetry.core.errors import TelemetryError
from gputelemetry.core.executors import Progress, no_progress, workers
from gputelemetry.core.settings import Settings
from gputelemetry.store.censuses import is_outdated, with_new_census
from gputelemetry.store.history.ahead import Ahead
from gputelemetry.store.history.method import kept_settings, version
from gputelemetry.store.history.update import updated_history
from gputelemetry.store.manifest import (
    FOLDERS,
    KEPT_FOLDERS,
    MANIFEST,
    STAGING,
    Manifest,
    load_manifest,
    save_manifest,
)
from gputelemetry.store.snapshot import Snapshot
from gputelemetry.store.tables import read_table, write_table

_LOCK = "lock"
_COMMITS_KEPT = 2  # replaced files outlive this many commits, for the readers that are still using them


class Transaction:
    """The right to commit a new state on top of `before`. Only `transaction` gives it."""

    def __init__(self, root: Path, before: Manifest) -> None:
        self.root, self.before = root, before
        self.staged = before

    @property
    def is_outdated(self) -> bool:
        """Whether a commit is worth making even if nothing is new, because another version wrote the store."""
        return self.before.history.version != version() or is_outdated(self.root, self.before)

    def table(self, name: str, schema: pl.Schema) -> pl.DataFrame:
        file = self.before.tables.get(name)
        return read_table(self.root / file) if file else schema.to_frame()

    def stage(
        self,
        after: Manifest,
        tables: dict[str, pl.DataFrame],
        *,
        settings: Settings | None = None,
        executor: Any = None,
        show: Progress = no_progress,
        ahead: Ahead | None = None,
    ) -> Snapshot:
        """Make `after` the state to commit, with these tables written anew, and its census and history up to date."""
        written = {name: write_table(self.root, name, table) for name, table in tables.items()}
        after = replace(after, tables=after.tables | written)
        if after.slices != self.staged.slices or "census" not in after.tables or is_outdated(self.root, after):
            after = with_new_census(self.root, self.staged, after)
        states = (Snapshot(self.root, self.staged), Snapshot(self.root, after))
        with workers(executor) as pool:
            history = updated_history(*states, settings or kept_settings(after.history), pool, show, ahead)
        self.staged = replace(after, history=history)
        return Snapshot(self.root, self.staged)

    def commit(self, *, frees_space: bool = False) -> None:
        """Make the staged state the store's.

        `frees_space` lets go of replaced files at once. A reader that misses them starts again on the new state.
        """
        after = replace(self.staged, generation=self.before.generation + 1)
        retired = [] if frees_space else [sorted(self.before.files - after.files), *self.before.retired][:_COMMITS_KEPT]

        # Where locks do not reach across nodes (Lustre's localflock), another writer may have been at work.
        on_disk = load_manifest(self.root) if (self.root / MANIFEST).exists() else self.before
        if on_disk != self.before or not all((self.root / file).exists() for file in after.files - on_disk.files):
            cause = "another ingest changed the store meanwhile, so nothing of this one was kept."
            raise TelemetryError(cause, "Run it again, and always from the same node.", self.root)
        save_manifest(self.root, after := replace(after, retired=retired))
        self.before = self.staged = after


@contextmanager
def transaction(root: Path, wait: float, slice_length: int = 0) -> Iterator[Transaction]:
    """Lock the store, making it with that `slice_length` if need be. What is not committed by the end is removed."""
    try:
        _check_is_ours(root)
        was_there = root.exists()
        root.mkdir(parents=True, exist_ok=True)
        # The kernel releases this lock when its holder dies, so there is never a stale one to break.
        with FileLock(root / _LOCK, timeout=wait):
            before = load_manifest(root) if (root / MANIFEST).exists() else Manifest(slice_length)
            _remove_leftovers(root)
            for folder in FOLDERS:
                (root / folder).mkdir(exist_ok=True)
            if not (root / MANIFEST).exists():
                # From here on, a kill leaves an empty store and not a folder of unknown files.
                save_manifest(root, before)
            try:
                yield Transaction(root, before)
            finally:
                _remove_leftovers(root)
                if not was_there and load_manifest(root).generation == 0:
                    shutil.rmtree(root, ignore_errors=True)
    except Timeout as error:
        cure = "Try again when it has finished, or queue behind it with --wait SECONDS."
        cause = "another ingest is writing to this store, or a prune or an erase is."
        raise TelemetryError(cause, cure, root) from error
    except OSError as error:
        cause = f"cannot write to the store: {error.strerror or error}. It is as it was before."
        raise TelemetryError(cause, "Free some space or check permissions, then run this again.", root) from error


def _check_is_ours(root: Path) -> None:
    """We delete what the manifest does not name, so we must never adopt a folder of someone's files."""
    if not root.exists() or (root / MANIFEST).exists():
        return
    names = {entry.name for entry in root.iterdir()} if root.is_dir() else {""}
    has_data = any(any((root / folder).glob("*")) for folder in KEPT_FOLDERS)
    has_foreign_staging = any(not entry.name.startswith("manifest-") for entry in (root / STAGING).glob("*"))
    if (names - {_LOCK, *FOLDERS} or has_data or has_foreign_staging) and not (root / MANIFEST).exists():
        cause = f"this is not a store: it is not an empty folder, and has no {MANIFEST}."
        raise TelemetryError(cause, "Give a new or empty folder for the store.", root)


def _remove_leftovers(root: Path) -> None:
    if not (root / MANIFEST).exists():
        return
    manifest = load_manifest(root)
    kept = manifest.files.union(*manifest.retired)
    shutil.rmtree(root / STAGING, ignore_errors=True)
    for folder in KEPT_FOLDERS:
        for path in (root / folder).glob("*.parquet"):
            if f"{folder}/{path.name}" not in kept:
                with suppress(OSError):  # as when NFS holds it open; the next ingest tries again
                    path.unlink()
