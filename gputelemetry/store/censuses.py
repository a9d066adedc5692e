"""Keep the census of a whole store, and take it again where an older version's lacks something."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

import polars as pl

from gputelemetry.core.errors import warn
from gputelemetry.core.executors import workers
from gputelemetry.samples.census import SCHEMAS, Census, merge_censuses
from gputelemetry.store.manifest import Manifest, SliceEntry
from gputelemetry.store.slices import SliceFile
from gputelemetry.store.tables import is_whole_census, pack_census, read_table, unpack_census

_UNSETTLED_SLICES = 6  # late rows usually land in the newest few slices
_CENSUSES_PER_MERGE = 48
_SLOW_TO_READ_SLICES = 48
# The labels, or the work that stands in for them, are by far the largest part.
_SMALL_TABLES = [name for name in SCHEMAS if name not in ("labels", "work")]


def census_of(root: Path, manifest: Manifest, *, labels: bool) -> Census:
    """It may lack the labels and the work, unless they are asked for."""
    names = list(SCHEMAS) if labels else _SMALL_TABLES
    return _stored(root, manifest, "census", names) or _taken_again(root, tuple(manifest.slices))


def is_outdated(root: Path, manifest: Manifest) -> bool:
    """Whether the store has a census that lacks something."""
    return "census" in manifest.tables and not _is_whole(root / manifest.tables["census"])


def new_censuses(root: Path, before: Manifest, after: Manifest) -> tuple[dict[str, pl.DataFrame], int]:
    """The tables for `after`, and how many slices are settled. Appending starts from those, and so stays cheap."""
    done, settled = before.settled_slices, max(len(after.slices) - _UNSETTLED_SLICES, 0)
    is_kept = done <= settled and after.slices[:done] == before.slices[:done]
    kept = _stored(root, after, "settled_census", list(SCHEMAS)) if is_kept else None
    census = extended(root, kept or pruned_census(root, after), after.slices[done if kept else 0 : settled])
    whole = extended(root, census, after.slices[settled:])
    return {"settled_census": pack_census(census), "census": pack_census(whole)}, settled


def pruned_census(root: Path, manifest: Manifest) -> Census:
    """What is still needed of the census of the slices that were pruned."""
    return _stored(root, manifest, "pruned_census", list(SCHEMAS)) or Census.empty()


def _stored(root: Path, manifest: Manifest, table: str, names: list[str]) -> Census | None:
    path = root / manifest.tables[table] if table in manifest.tables else None
    return unpack_census(read_table(path, names)) if path and _is_whole(path) else None


def _is_whole(path: Path) -> bool:
    return is_whole_census(read_table(path, rows=pl.Series(dtype=pl.Int64)).schema)


@lru_cache(maxsize=1)
def _taken_again(root: Path, slices: tuple[SliceEntry, ...]) -> Census:
    """A reader cannot write it down, so it keeps it for its next question. Slices' names are never reused."""
    if len(slices) >= _SLOW_TO_READ_SLICES:
        warn(
            "an older version wrote this store, so all its samples are read first. Its owner can spare readers"
            " that with any ingest, even of files that it already has."
        )
    return extended(root, Census.empty(), slices)


def extended(root: Path, census: Census, slices: Sequence[SliceEntry]) -> Census:
    with workers(None) as pool:
        parts = pool.in_order(SliceFile(root, entry).census for entry in slices)
        while some := list(islice(parts, _CENSUSES_PER_MERGE)):
            census = merge_censuses([census, *some])
    return census
