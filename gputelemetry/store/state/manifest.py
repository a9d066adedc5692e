"""The manifest: the one file whose replacement commits a new state of the store.

Every other file is written once under a new name, and counts only when the manifest names it. A spare copy, named
after its generation, shows when the manifest has been replaced by an older one.
"""

import json
import os
import re
import shlex
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from gputelemetry.core.errors import TelemetryError
from gputelemetry.files.output import give_access_of

FORMAT = 3
MANIFEST = "manifest.json"
FOLDERS = SLICES, TABLES, HISTORY, SPARES, STAGING = "slices", "tables", "history", "spare", "staging"
BACKUP_MARK = "backup.json"  # in a backup that nothing else has written to
KEPT_FOLDERS = (SLICES, TABLES, HISTORY)
_DAY_TABLES = ("jobs", "pruned_jobs", "displaced_jobs", "gpu_hours")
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
class WeekEntry:
    """A file with the job records that start in the week from `start`. The last of them ends at `end`."""

    file: str
    start: int
    end: int
    rows: int


@dataclass(frozen=True)
class History:
    """What has been made of the samples, by the code of one `version` and with the `settings` that are not default."""

    version: int | str = ""  # format 2 has a digest here, which is the version of no later code
    settings: dict[str, Any] = field(default_factory=dict)
    misalignments: list[str] = field(default_factory=list)  # these and the `notes` go with every job table
    notes: list[str] = field(default_factory=list)
    partials: dict[str, str] = field(default_factory=dict)  # by their slice's file
    carried: str | None = None  # the pruned slices' partials, for the jobs that go on after the line
    carried_method: str | None = None
    lookback: str | None = None
    needed_from: int | None = None  # no record or label that ended before this bears on those jobs
    jobs: list[DayEntry] = field(default_factory=list)
    pruned_jobs: list[DayEntry] = field(default_factory=list)  # format 2 has those apart that ended before the line
    displaced_jobs: list[DayEntry] = field(default_factory=list)  # rows of pruned time that no record fits at present
    gpu_hours: list[DayEntry] = field(default_factory=list)

    @property
    def all_jobs(self) -> list[DayEntry]:
        return [*self.pruned_jobs, *self.jobs]

    @property
    def files(self) -> set[str]:
        days = (day.file for day in (*self.all_jobs, *self.displaced_jobs, *self.gpu_hours))
        return {*self.partials.values(), *filter(None, [self.carried, self.lookback]), *days}


@dataclass(frozen=True)
class Manifest:
    """One state of a store. docs/reference/store.md describes the fields."""

    slice_length: int
    generation: int = 0
    id: str | None = None  # tells this store's backups from those of others
    default_interval: int | None = None
    slices: list[SliceEntry] = field(default_factory=list)
    tables: dict[str, str] = field(default_factory=dict)
    records: list[WeekEntry] = field(default_factory=list)
    exported: list[list[int]] = field(default_factory=list)  # the stretches of time for which records were given
    settled_slices: int = 0
    retired: list[list[str]] = field(default_factory=list)
    pruned_before: int | None = None
    name: str | None = None  # without records or labels, its one job's id. A prune keeps it from the folder's.
    history: History = field(default_factory=History)  # that of format 1 is empty, and of no version

    @property
    def files(self) -> set[str]:
        own = (entry.file for entries in (self.slices, self.records) for entry in entries)
        return {*own, *self.edges, *self.tables.values(), *self.history.files}

    @property
    def edges(self) -> list[str]:
        return [entry.edges for entry in self.slices if entry.edges]


def root_of(path: str | os.PathLike[str]) -> Path:
    """Make a store's path absolute, since workers and later calls may be in another folder."""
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
    """Read a store's manifest. It is an error if that is missing, damaged, or older than its spare copy."""
    return read_manifest(root)[0]


def read_manifest(root: Path) -> tuple[Manifest, bytes]:
    """Do as `load_manifest`, and also return the file's content."""
    path, spare = root / MANIFEST, newest_spare(root)  # in this order, since a commit writes the spare last
    try:
        manifest = parsed(content := path.read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        if spare is not None:
            raise TelemetryError("this file is missing.", manifest_cure(root), path) from error
        cause = f"this is not a store: it has no {MANIFEST}." if root.exists() else "no such store."
        raise TelemetryError(cause, "Make one with: gputelemetry ingest FILES --store FOLDER", root) from error
    except OSError as error:
        raise TelemetryError(f"{error.strerror}.", "Check the store's permissions.", path) from error
    except TelemetryError as error:
        raise TelemetryError(error.cause, error.cure or manifest_cure(root), root if error.cure else path) from error
    if spare is not None and spare > manifest.generation:
        cause = f"this is an old manifest: it is of commit {manifest.generation}, and the store has had {spare}."
        raise TelemetryError(cause, manifest_cure(root), path)
    return manifest, content


@lru_cache(maxsize=2)  # one command opens a store many times, and years of it have thousands of files
def parsed(content: bytes) -> Manifest:
    try:
        fields = json.loads(content)
        if (version := fields.pop("gputelemetry_format")) > FORMAT:
            cause = f"this store has format {version}, and this version of gputelemetry reads up to {FORMAT}."
            raise TelemetryError(cause, "Upgrade gputelemetry to open it.")
        history = fields.get("history", {})
        days = {name: [DayEntry(**day) for day in history.get(name, [])] for name in _DAY_TABLES}
        fields["slices"] = [SliceEntry(**entry) for entry in fields["slices"]]
        fields["records"] = [WeekEntry(**entry) for entry in fields.get("records", [])]
        manifest = Manifest(**fields | {"history": History(**history | days)})
        if not all(_OWN_FILE.fullmatch(file) for file in manifest.files):
            raise ValueError("it names a file outside the store")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"this is damaged, or not a store's manifest ({type(error).__name__}: {error})."
        raise TelemetryError(cause) from error
    return manifest


def spare_path(root: Path, generation: int) -> Path:
    return root / SPARES / f"manifest-{generation}.json"


def newest_spare(root: Path) -> int | None:
    """Find the generation of the newest spare manifest. Formats 1 and 2 have none."""
    numbers = (path.stem.removeprefix("manifest-") for path in (root / SPARES).glob("manifest-*.json"))
    with suppress(OSError):
        return max((int(number) for number in numbers if number.isdecimal()), default=None)
    return None


def manifest_cure(root: Path) -> str:
    """Say how to get a whole manifest back. One from a backup names other files, and must not be used alone."""
    if (generation := newest_spare(root)) is not None:
        with suppress(OSError, TelemetryError):
            parsed((spare := spare_path(root, generation)).read_bytes())
            return f"Put its spare copy in its place: {shlex.join(['cp', str(spare), str(root / MANIFEST)])}"
    return "Move this folder away, copy a whole backup to its place, and ingest the newer dumps again."


def encoded(manifest: Manifest) -> bytes:
    return json.dumps({"gputelemetry_format": FORMAT, **vars(manifest)}, default=vars).encode()


def save_manifest(root: Path, content: bytes) -> None:
    """Replace the manifest in one step, after all that it names is safely on disk; and then its spare copy."""
    for folder in KEPT_FOLDERS:
        sync(root / folder)
    _put(root, root / MANIFEST, content)
    with suppress(OSError):  # the commit stands, and the next writer makes up for this
        save_spare(root, content)


def save_spare(root: Path, content: bytes) -> None:
    _put(root, spare := spare_path(root, parsed(content).generation), content)
    for older in set(spare.parent.glob("manifest-*.json")) - {spare}:
        older.unlink()


def _put(root: Path, path: Path, content: bytes) -> None:
    draft = root / STAGING / f"manifest-{unique_suffix()}.json"
    draft.write_bytes(content)
    give_access_of(root, [draft])
    sync(draft)
    draft.replace(path)
    sync(path.parent)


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
