"""Keep the census of a whole store, and take it again where an older version's lacks something.

Appending must not cost more as the store grows. So it starts from the census of the *settled* slices, and the spans of
labels that have ended, which are nearly all of a census, lie apart in files that are not written again.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path

import polars as pl

from gputelemetry.core.errors import warn
from gputelemetry.core.executors import workers
from gputelemetry.samples.census import SCHEMAS, Census, merge_censuses
from gputelemetry.samples.labels import MAY_GO_ON
from gputelemetry.store.state.manifest import Manifest, SliceEntry
from gputelemetry.store.state.slices import SliceFile
from gputelemetry.store.state.tables import is_whole_census, pack_census, read_table, unpack_census, write_table

_UNSETTLED_SLICES = 6  # late rows usually land in the newest few slices
_CENSUSES_PER_MERGE = 48
_SLOW_TO_READ_SLICES = 48
_ENDED_LABELS = "ended_labels_"
_LABELS_PER_FILE = 50_000  # a file with fewer is added to


def census_of(root: Path, manifest: Manifest, *, without: Collection[str]) -> Census:
    """Read a store's census. It may lack the tables named in `without`, which saves reading them."""
    census = _stored(root, manifest, "census", [name for name in SCHEMAS if name not in without])
    if census is None:
        return _taken_again(root, manifest.tables.get("pruned_census"), tuple(manifest.slices))
    if "labels" in without:
        return census
    ended = (read_table(root / manifest.tables[name]) for name in _ended_labels(manifest))
    return replace(census, labels=pl.concat([*ended, census.labels], rechunk=True))


def is_outdated(root: Path, manifest: Manifest) -> bool:
    """Tell whether a store's census lacks a table or a column, as one that an older version wrote does."""
    file, no_rows = manifest.tables.get("census"), pl.Series(dtype=pl.Int64)
    return file is not None and not is_whole_census(read_table(root / file, rows=no_rows).schema)


def with_new_census(root: Path, before: Manifest, after: Manifest) -> Manifest:
    """Write the census of `after`."""
    done, settled = before.settled_slices, max(len(after.slices) - _UNSETTLED_SLICES, 0)
    is_kept = after.slices[:done] == before.slices[:done]
    settled = max(settled, done * is_kept)  # the newest slices can be joined into fewer
    kept = _stored(root, after, "settled_census", list(SCHEMAS)) if is_kept else None
    earlier = kept or pruned_census(root, after.tables.get("pruned_census"))
    census = extended(root, earlier, after.slices[done if kept else 0 : settled])

    tables = {name: file for name, file in after.tables.items() if kept or not name.startswith(_ENDED_LABELS)}
    if (ended := census.labels.filter(~MAY_GO_ON)).height:
        names = _ended_labels(replace(after, tables=tables))
        if names and (newest := read_table(root / tables[names[-1]])).height < _LABELS_PER_FILE:
            ended, names = pl.concat([newest, ended]), names[:-1]
        name = f"{_ENDED_LABELS}{len(names):05}"
        tables[name] = write_table(root, name, ended)
    census = replace(census, labels=census.labels.filter(MAY_GO_ON))
    both = {"settled_census": census, "census": extended(root, census, after.slices[settled:])}
    tables |= {name: write_table(root, name, pack_census(each)) for name, each in both.items()}
    return replace(after, tables=tables, settled_slices=settled)


def pruned_census(root: Path, file: str | None) -> Census:
    """Read what is kept of the census of pruned slices. It cannot be taken again, so whatever it lacks stays empty."""
    return unpack_census(read_table(root / file)) if file else Census.empty()


def extended(root: Path, census: Census, slices: Sequence[SliceEntry]) -> Census:
    with workers(None) as pool:
        parts = pool.in_order(SliceFile(root, entry).census for entry in slices)
        while some := list(islice(parts, _CENSUSES_PER_MERGE)):
            census = merge_censuses([census, *some])
    return census


def _ended_labels(manifest: Manifest) -> list[str]:
    return sorted(name for name in manifest.tables if name.startswith(_ENDED_LABELS))


def _stored(root: Path, manifest: Manifest, table: str, names: list[str]) -> Census | None:
    if table not in manifest.tables:
        return None
    packed = read_table(root / manifest.tables[table], names)
    return unpack_census(packed) if is_whole_census(packed.schema, names) else None


@lru_cache(maxsize=1)
def _taken_again(root: Path, pruned_file: str | None, slices: tuple[SliceEntry, ...]) -> Census:
    """Take a census from the samples, and keep it in memory, since a reader cannot write it into the store."""
    if len(slices) >= _SLOW_TO_READ_SLICES:
        warn(
            "an older version wrote this store, so all its samples are read first. Its owner can spare readers"
            " that with any ingest, even of files that it already has."
        )
    return extended(root, pruned_census(root, pruned_file), slices)
