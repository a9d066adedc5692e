"""Find the files that the user means by paths, folders and patterns."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from gputelemetry.core.arguments import checked_path
from gputelemetry.core.errors import TelemetryError

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]

COMPRESSED = r"(\.(gz|zst|bz2|xz))?$"  # the end of a file's name
_COMPANION = re.compile(r"\.(HEADER|KIND)(\.|$)")  # such a file only describes the one beside it


def find_files(paths: Paths, *, exclude: Iterable[Path] = ()) -> dict[Path, bool]:
    """List each file once, with whether it was found in a folder and not named. `exclude` applies inside folders."""
    excluded = {path.resolve() for path in exclude}
    found: dict[Path, tuple[Path, bool]] = {}
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        for path in _matches(given):
            for file in _walk(path, excluded) if path.is_dir() else [path]:
                if not _COMPANION.search(file.name):
                    found.setdefault(file.resolve(), (file, path.is_dir()))
    return dict(found.values())


def _matches(given: PathLike) -> list[Path]:
    if not isinstance(given, str | os.PathLike):
        raise TelemetryError(f"cannot read a {type(given).__name__} among paths.", "Give only paths.")
    path = checked_path(given).expanduser()
    if os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, this does not raise for a name too long
        return [path]
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207 - the pattern may be absolute
        return [Path(match) for match in matches]
    raise TelemetryError("no such file or folder.", "Check the path.", given)


def _walk(folder: Path, excluded: set[Path]) -> Iterator[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise TelemetryError(f"{error.strerror}.", "Check the folder's permissions.", folder) from error
    excluded.add(folder.resolve())  # so that a link back to it is not followed for ever
    for entry in entries:
        if entry.name.startswith(".") or entry.resolve() in excluded:
            continue
        if entry.is_dir():
            yield from _walk(entry, excluded)
        elif entry.is_file():
            yield entry
