"""Turn what the user names (files, folders, patterns, frames) into a list of inputs."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Any, TypeVar

from gputelemetry.core.errors import TelemetryError
from gputelemetry.core.text import printable
from gputelemetry.files.frames import is_frame
from gputelemetry.files.paths import COMPRESSED, find_files
from gputelemetry.readers.prometheus.server import Prometheus
from gputelemetry.readers.rotation import unrotated

T = TypeVar("T")

_SUFFIXES = re.compile(rf"(\.(csv|tsv|txt|log|out|dat|jsonl?|ndjson|parquet|pq))?{COMPRESSED}", re.I)


@dataclass(frozen=True)
class Input:
    """One thing to read samples from: a file, a frame, or a stretch of a server's time.

    `label` is short, and differs between files. `node` is for samples that name no host; see `node_names`.
    """

    content: Any
    label: str
    in_folder: bool = False
    node: str | None = None

    @property
    def path(self) -> Path | None:
        return self.content if isinstance(self.content, Path) else None

    @property
    def node_names(self) -> list[str]:
        """List names for a node that the file does not name: the file's stem, then longer ones to tell it apart."""
        names = [self.label]
        if self.path:
            stem = _stem(unrotated(self.path))
            names[:0] = [stem, f"{self.path.absolute().parent.name}/{stem}"]
        # A dot would later be taken for the start of a domain.
        return [printable(name).replace(".", "_") for name in names]

    @property
    def size(self) -> int:
        try:
            return self.path.stat().st_size if self.path else 0
        except OSError:  # it was rotated away after the folder was listed
            return 0

    def absolute(self) -> "Input":
        """Give the input with an absolute path, for a worker that has a working folder of its own."""
        return replace(self, content=self.path.absolute()) if self.path else self


def find_inputs(given: Any, *, exclude: Iterable[Path] = ()) -> Iterable[Input]:
    """List the inputs that the user gave.

    Files are found at once, so a wrong path fails early; frames stay a stream.
    """
    if is_frame(given):
        return [Input(given, "trace")]
    if isinstance(given, Prometheus):
        return [Input(stretch, "prometheus") for stretch in given._stretches()]
    if isinstance(given, str | os.PathLike):
        given = [given]
    if not isinstance(given, Iterable):
        raise TelemetryError(f"cannot read a {type(given).__name__}.", "Give paths or a data frame.")
    items = iter(given)
    first = next(items, None)
    if first is None:
        return []
    if is_frame(first):
        return _frame_inputs(first, items)
    found = find_files([first, *items], exclude=exclude)
    return [Input(path, label, found[path]) for path, label in zip(found, _labels(list(found)), strict=True)]


def bundled(items: Iterable[T], size_of: Callable[[T], int], enough: int, most_items: float = inf) -> list[list[T]]:
    """Bundle small inputs into tasks, each of which ends once it has `enough` bytes.

    >>> bundled([1, 2, 9, 3, 1, 1], int, 10, most_items=2)
    [[1, 2], [9, 3], [1, 1]]
    """
    bundles: list[list[T]] = []
    size = enough
    for item in items:
        if size >= enough or len(bundles[-1]) >= most_items:
            bundles.append([])
            size = 0
        bundles[-1].append(item)
        size += size_of(item)
    return bundles


def _frame_inputs(first: Any, rest: Iterator[Any]) -> Iterator[Input]:
    yield Input(first, "trace1")
    del first
    for number, frame in enumerate(rest, 2):
        if not is_frame(frame):
            raise TelemetryError(f"cannot read a {type(frame).__name__} among frames.", "Give only frames.")
        yield Input(frame, f"trace{number}")


def _stem(path: Path) -> str:
    return _SUFFIXES.sub("", path.name) or path.name


def _labels(paths: list[Path]) -> list[str]:
    """Name each file by its stem, or by as much more of its path as it takes to tell it from the others."""
    stems = list(map(_stem, paths))
    labels = stems
    for longer in (
        [f"{path.absolute().parent.name}/{stem}" for path, stem in zip(paths, stems, strict=True)],
        [str(path) for path in paths],
    ):
        counts = Counter(labels)
        labels = [short if counts[short] == 1 else long for short, long in zip(labels, longer, strict=True)]
    return list(map(printable, labels))  # a name need not be UTF-8
