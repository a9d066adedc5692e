"""The manifest: the one file whose replacement commits a new state of the store.

Every other file is written once under a new name, and counts only when the manifest names it.
"""

import json
import os
import re
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gputelemetry.core.errors import TelemetryError

FORMAT = 1
MANIFEST = "manifest.json"
FOLDERS = SLICES, TABLES, STAGING = "slices", "tables", "staging"
_OWN_FILE = re.compile(rf"({SLICES}|{TABLES})/[\w-]+\.parquet")


@dataclass(frozen=True)
class SliceEntry:
    """A file with the samples from `start` up to but not including `end`."""

    file: str
    start: int
    end: int
    rows: int
    bytes: int
    columns: list[str] = field(hash=False)


@dataclass(frozen=True)
class Manifest:
    """One state of a store. docs/store.md describes the fields."""

    slice_length: int
    generation: int = 0
    default_interval: int | None = None
    slices: list[SliceEntry] = field(default_factory=list)
    tables: dict[str, str] = field(default_factory=dict)
    settled_slices: int = 0
    retired: list[list[str]] = field(default_factory=list)

    @property
    def files(self) -> set[str]:
        return {*(entry.file for entry in self.slices), *self.tables.values()}


def is_store(path: object) -> bool:
    """Tell a store, even a damaged one, from a folder of traces that happens to have a manifest."""
    if not isinstance(path, str | os.PathLike):
        return False
    folder = Path(path).expanduser()
    try:
        with (folder / MANIFEST).open("rb") as manifest:
            return (folder / SLICES).is_dir() or b'"gputelemetry_format"' in manifest.read(200)
    except (OSError, ValueError):
        return os.path.isdir(folder / SLICES) and os.path.isdir(folder / TABLES)  # noqa: PTH112 - never raises


def load_manifest(root: Path) -> Manifest:
    path = root / MANIFEST
    try:
        content = json.loads(path.read_bytes())
        if (version := content.pop("gputelemetry_format")) > FORMAT:
            cause = f"this store has format {version}, and this version of gputelemetry reads up to {FORMAT}."
            raise TelemetryError(cause, "Upgrade gputelemetry to open it.", root)
        manifest = Manifest(**content | {"slices": [SliceEntry(**entry) for entry in content["slices"]]})
        if not all(_OWN_FILE.fullmatch(file) for file in manifest.files):
            raise ValueError("it names a file outside the store")
    except (FileNotFoundError, NotADirectoryError) as error:
        cause = f"this is not a store: it has no {MANIFEST}." if root.exists() else "no such store."
        raise TelemetryError(cause, "Make one with: gputelemetry ingest FILES --store FOLDER", root) from error
    except OSError as error:
        raise TelemetryError(f"{error.strerror}.", "Check the store's permissions.", path) from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"this is damaged, or not a store's manifest ({type(error).__name__}: {error})."
        raise TelemetryError(cause, "Restore it from a backup, or ingest into a new store.", path) from error
    return manifest


def save_manifest(root: Path, manifest: Manifest) -> None:
    """Replace the manifest in one step, after all that it names is safely on disk."""
    draft = root / STAGING / f"manifest-{unique_suffix()}.json"
    draft.write_text(json.dumps({"gputelemetry_format": FORMAT, **asdict(manifest)}))
    for path in (draft, root / SLICES, root / TABLES):
        sync(path)
    draft.replace(root / MANIFEST)
    sync(root)


def unique_suffix() -> str:
    return uuid.uuid4().hex[:12]


def sync(path: Path) -> None:
    """Flush a file or a folder. On NFS and Lustre, this is also where a full disk shows."""
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
