"""The manifest: the one file whose replacement commits a new state of the store.

Every other file is written once under a new name, and counts only when the manifest names it.
"""

import json
import os
import re
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gputelemetry.core.errors import TelemetryError

FORMAT = 3
MANIFEST = "manifest.json"
FOLDERS = SLICES, TABLES, HISTORY, STAGING = "slices", "tables", "history", "staging"
KEPT_FOLDERS = (SLICES, TABLES, HISTORY)
_DAY_TABLES = ("jobs", "pruned_jobs", "gpu_hours")
_OWN_FILE = re.compile(rf"({SLICES}|{TABLES}|{HISTORY})/[\w-]+\.parquet")


@dataclass(frozen=True)
class SliceEntry:
    """A file with the samples from `start` up to but not including `end`.

    `edges` is a file with the rows that the slices beside it need. Without one, those are picked from the samples.
    """

    file: str
    start: int
    end: int
    rows: int
    bytes: int
    columns: list[str] = field(hash=False)
    edges: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class DayEntry:
    """A file with the rows of a table that start on the UTC day from `start`. The last of them ends at `end`."""

    file: str
    start: int
    end: int
    version: int | str


@dataclass(frozen=True)
class History:
    """What has been made of the samples, by the code of one `version` and with the `settings` that are not default."""

    version: int | str = ""  # format 2 has a digest here, which is the version of no later code
    settings: dict[str, Any] = field(default_factory=dict)
    misalignments: list[str] = field(default_factory=list)  # these and the `notes` go with every job table
    notes: list[str] = field(default_factory=list)
    partials: dict[str, str] = field(default_factory=dict)  # by their slice's file
    carried: str | None = None  # the pruned slices' partials, for the jobs that are not among `pruned_jobs`
    lookback: str | None = None
    needed_from: int | None = None  # no record or label that ended before this bears on those jobs
    jobs: list[DayEntry] = field(default_factory=list)
    pruned_jobs: list[DayEntry] = field(default_factory=list)
    gpu_hours: list[DayEntry] = field(default_factory=list)

    @property
    def all_jobs(self) -> list[DayEntry]:
        return [*self.pruned_jobs, *self.jobs]

    @property
    def files(self) -> set[str]:
        days = (day.file for day in (*self.all_jobs, *self.gpu_hours))
        return {*self.partials.values(), *filter(None, [self.carried, self.lookback]), *days}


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
    pruned_before: int | None = None
    name: str | None = None  # without records or labels, its one job's id. A prune keeps it from the folder's.
    history: History = field(default_factory=History)  # that of format 1 is empty, and of no version

    @property
    def files(self) -> set[str]:
        return {*(entry.file for entry in self.slices), *self.edges, *self.tables.values(), *self.history.files}

    @property
    def edges(self) -> list[str]:
        return [entry.edges for entry in self.slices if entry.edges]


def root_of(path: str | os.PathLike[str]) -> Path:
    """Absolute, since workers and later calls may be in another folder."""
    return Path(path).expanduser().absolute()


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
        history = content.get("history", {})
        days = {name: [DayEntry(**day) for day in history.get(name, [])] for name in _DAY_TABLES}
        slices = [SliceEntry(**entry) for entry in content["slices"]]
        manifest = Manifest(**content | {"slices": slices, "history": History(**history | days)})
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
    draft.write_text(json.dumps({"gputelemetry_format": FORMAT, **vars(manifest)}, default=vars))
    for path in (draft, *(root / folder for folder in KEPT_FOLDERS)):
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
