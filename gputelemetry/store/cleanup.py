"""Delete the files that a store no longer needs, but only on the word of a manifest that is whole and the newest."""

import os
from contextlib import suppress
from pathlib import Path

from gputelemetry.core.errors import TelemetryError, warn
from gputelemetry.core.tally import counted
from gputelemetry.store.state.manifest import (
    KEPT_FOLDERS,
    MANIFEST,
    Manifest,
    manifest_cure,
    newest_spare,
    parsed,
    read_manifest,
    save_spare,
    spare_path,
)
from gputelemetry.store.state.tables import damaged

_UNCLAIMED = "unclaimed"


def files_in(root: Path) -> set[str]:
    """List the data files that are on disk, named as a manifest names them."""
    folders = (folder for folder in KEPT_FOLDERS if (root / folder).is_dir())
    return {f"{folder}/{name}" for folder in folders for name in os.listdir(root / folder) if name.endswith(".parquet")}  # noqa: PTH208


def check_is_whole(root: Path, manifest: Manifest, *, may_lack_files: bool = False) -> None:
    """Refuse a manifest that has lost entries, or that names a file which is not there."""
    try:
        spare = parsed(spare_path(root, manifest.generation).read_bytes())
    except (FileNotFoundError, TelemetryError):
        spare = manifest
    if lost := spare.files - manifest.files:
        cause = f"this is damaged: it lacks {counted(len(lost), 'file')} that its spare copy names."
        raise TelemetryError(cause, manifest_cure(root), root / MANIFEST)
    if not may_lack_files and (missing := manifest.files - files_in(root)):
        raise damaged(root / min(missing), "it is missing")


def vouch_for_manifest(root: Path) -> None:
    """Give the manifest a spare copy, if it lacks one. Without any, it may be old, and unknown files are set aside."""
    (manifest, content), spare = read_manifest(root), newest_spare(root)
    # A kill just after a commit leaves the spare one behind.
    if (spare is None or spare < manifest.generation - 1) and (unknown := _unknown_files(root, manifest)):
        for file in unknown:
            (root / _UNCLAIMED / file).parent.mkdir(parents=True, exist_ok=True)
            (root / file).rename(root / _UNCLAIMED / file)
        warn(
            f"{counted(len(unknown), 'file')} that the manifest does not name went to {root / _UNCLAIMED}. They are"
            " left from a killed ingest, and can be deleted, unless the manifest was put back from a backup."
        )
    if spare != manifest.generation:
        save_spare(root, content)


def remove_unknown_files(root: Path, manifest: Manifest) -> None:
    for file in _unknown_files(root, manifest):
        with suppress(OSError):  # as when NFS holds it open; the next ingest tries again
            (root / file).unlink()


def _unknown_files(root: Path, manifest: Manifest) -> set[str]:
    return files_in(root) - manifest.files.union(*manifest.retired)
