"""Copy one whole state of a store while others write to it. Files never change, so only new ones are copied."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from gputelemetry.core.errors import TelemetryError
from gputelemetry.core.executors import Progress
from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure
from gputelemetry.files.output import give_access_of, make_private, replace_file
from gputelemetry.store import cleanup
from gputelemetry.store.lock import locked
from gputelemetry.store.state.manifest import (
    BACKUP_MARK,
    MANIFEST,
    STAGING,
    load_manifest,
    newest_spare,
    read_manifest,
    save_manifest,
    sync,
)
from gputelemetry.store.state.snapshot import Snapshot
from gputelemetry.store.state.tables import DamagedFileError
from gputelemetry.store.transaction import check_is_unused, has_manifest, make_folders, write_errors_explained
from gputelemetry.store.verify import checks_of

_ANOTHER_FOLDER = "Give a new or empty folder. The store comes first, and the backup second."


@dataclass(frozen=True)
class Backup:
    """What a backup did: the copy at `path` has `files` in all, of which it `copied` some, with their `bytes`."""

    path: Path
    files: int
    copied: int
    bytes: int

    def __str__(self) -> str:
        copied = f"{self.copied:,} of {counted(self.files, 'file')} ({figure(self.bytes / 1e6)} MB)"
        return f"Copied and checked {copied}. {self.path} is a whole store."


def back_up(root: Path, target: Path, wait: float, show: Progress) -> Backup:
    """Bring the copy in `target` up to the store's latest state. Until that is whole, it keeps its earlier one."""
    _check_target(root, target)
    with write_errors_explained(target):
        if not (target / BACKUP_MARK).exists():
            make_private(target)
        with locked(target, wait):
            _check_target(root, target)
            mark = json.dumps({"id": load_manifest(root).id, "path": str(root.resolve())}).encode()
            replace_file(target / BACKUP_MARK, lambda file: file.write(mark), is_private=True)
            make_folders(target)
            whole, copied = _checked_earlier(target), set[str]()
            while True:
                manifest, content = read_manifest(root)
                cleanup.check_is_whole(root, manifest, may_lack_files=True)
                try:
                    _copy(Snapshot(root, manifest), target, whole, copied, show)
                    break
                except DamagedFileError:  # or a writer has removed it, and has committed a state without it
                    if load_manifest(root).generation == manifest.generation:
                        raise
            save_manifest(target, content)
            cleanup.remove_unknown_files(target, replace(manifest, retired=[]))
            shutil.rmtree(target / STAGING)
            copied &= manifest.files
            size = sum((target / file).stat().st_size for file in copied)
    return Backup(target, len(manifest.files), len(copied), size)


def _check_target(root: Path, target: Path) -> None:
    """Refuse all but an empty folder, and an earlier backup of this store that nothing else has written to."""
    source = load_manifest(root)
    if target.resolve().is_relative_to(root.resolve()):
        raise TelemetryError("a backup cannot lie inside its store.", _ANOTHER_FOLDER, target)
    try:
        mark = dict(json.loads((target / BACKUP_MARK).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        if has_manifest(target):
            cause = "this is a store of its own, which a backup would overwrite."
            raise TelemetryError(cause, _ANOTHER_FOLDER, target) from None
        check_is_unused(target)
        return
    except OSError as error:
        raise TelemetryError(f"{error.strerror}.", "Check the folder's permissions.", target) from error
    # Formats 1 and 2 have no id.
    if not (mark["id"] == source.id if mark.get("id") else mark.get("path") == str(root.resolve())):
        raise TelemetryError("this is the backup of another store.", _ANOTHER_FOLDER, target)
    if (newest_spare(target) or 0) > source.generation:
        raise TelemetryError("this backup is newer than the store.", _ANOTHER_FOLDER, target)


def _checked_earlier(target: Path) -> set[str]:
    """List the files of the earlier backup that have not been touched since it checked them."""
    try:
        earlier, finished_ns = load_manifest(target), (target / MANIFEST).stat().st_mtime_ns
    except TelemetryError:
        return set()
    present = earlier.files & cleanup.files_in(target)
    return {file for file in present if (target / file).stat().st_mtime_ns <= finished_ns}


def _copy(store: Snapshot, target: Path, whole: set[str], copied: set[str], show: Progress) -> None:
    """Copy the files that are not `whole` yet, and add them to both sets. Small ones go first: they change most."""
    manifest = store.manifest
    check_original, check_copy = checks_of(store), checks_of(Snapshot(target, manifest))
    due = sorted(manifest.files - whole, key=lambda file: (file.startswith("slices"), file))
    for done, file in enumerate(due, 1):
        draft = target / STAGING / "copy"
        try:
            if not _passes(check_copy[file]):  # as it does where an interrupted backup has left it
                shutil.copyfile(store.root / file, draft)
                give_access_of(target, [draft])
                sync(draft)
                draft.replace(target / file)
                copied.add(file)
                check_copy[file]()
        except (FileNotFoundError, PermissionError, DamagedFileError) as error:
            check_original[file]()
            raise TelemetryError(
                "this could not be copied whole.", "Check this disk, and run this again.", target / file
            ) from error
        whole.add(file)
        show("Copying", done, len(due))


def _passes(check: Callable[[], object]) -> bool:
    try:
        check()
    except DamagedFileError:
        return False
    return True
