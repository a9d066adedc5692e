"""Each GPU's last few samples before the pruned line, on which the spans and steps just after it depend."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from gputelemetry.core.schema import KEYS, SAMPLES
from gputelemetry.engine.chunk import Chunk, chunks_of
from gputelemetry.samples.edges import edge_rows, edges_of
from gputelemetry.samples.timeline import FURTHEST
from gputelemetry.store.state.manifest import HISTORY, Manifest
from gputelemetry.store.state.slices import SliceFile, read_rows, rows_to_bytes
from gputelemetry.store.state.tables import write_file

_STEM = f"{HISTORY}/last_samples"


@dataclass(frozen=True)
class Lookback:
    """The last samples before the line, as a slice. Only the jobs that cross the line are reduced in it."""

    path: Path
    start: int
    end: int

    def edges(self, nodes: Sequence[str] | None) -> pl.DataFrame:
        return edges_of(read_rows(self.path))

    def chunks(self, nodes: Sequence[str] | None, columns: Collection[str]) -> Iterable[Chunk]:
        return chunks_of(read_rows(self.path), columns)


def lookback_of(root: Path, manifest: Manifest) -> Lookback | None:
    """Give a store's lookback, or None. Format 2's has no readings, and counts as none."""
    file, line = manifest.history.lookback, manifest.pruned_before
    return (
        Lookback(root / file, line - FURTHEST, line) if file and file.startswith(_STEM) and line is not None else None
    )


def save_lookback(root: Path, earlier: Lookback | None, pruned: Sequence[SliceFile], line: int) -> str:
    """Pick the rows by the slices' edges, and then read all their counters."""
    near = [part for part in pruned if part.end > line - FURTHEST]
    kept = [read_rows(earlier.path)] if earlier else []
    last = _latest([*kept, *(part.edges(None) for part in near)], line).select(KEYS.names())
    for part in near:
        nodes = last.filter(pl.col("time").is_between(part.start, part.end))["node"].cast(pl.String).unique().sort()
        kept += [part.samples(SAMPLES, nodes.to_list()).join(last, on=KEYS.names(), how="semi")] if len(nodes) else []
    return save_rows(root, _latest(kept, line))


def save_rows(root: Path, rows: pl.DataFrame) -> str:
    return write_file(root, _STEM, rows_to_bytes(rows))


def _latest(frames: list[pl.DataFrame], line: int) -> pl.DataFrame:
    rows = pl.concat([KEYS.to_frame(), *frames], how="diagonal").filter(pl.col("time") >= line - FURTHEST)
    rows = rows.sort(pl.col("node").cast(pl.String), "gpu", "time")
    return rows.filter(edge_rows(rows, first=False)) if rows.height else rows
