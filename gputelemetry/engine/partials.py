"""Reduce a slice to small partial results, and merge those of consecutive slices."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array
from gputelemetry.core.heap import keep_freed_memory
from gputelemetry.core.settings import Settings
from gputelemetry.engine.chunk import Chunk
from gputelemetry.engine.segments import Pieces, Segments
from gputelemetry.metrics import activity, energy, imbalance, memory, roofline, symptoms

SUMS = (*activity.SUMS, *roofline.SUMS, *energy.SUMS, *symptoms.SUMS)
PEAKS = (*activity.PEAKS, *memory.PEAKS, *symptoms.PEAKS)
PIECES = pl.Schema(
    {
        "job": pl.UInt32,
        **dict.fromkeys(("piece", "series", "window", "first_sample", "last_sample"), pl.Int64),
        **dict.fromkeys((*SUMS, *PEAKS, *energy.FIRSTS, *energy.LASTS), pl.Float64),
    }
)
_SCHEMAS = (PIECES, imbalance.CELLS, imbalance.WINDOWS, energy.FLATS)


@dataclass(frozen=True)
class Partial:
    """All that the job table needs from some samples."""

    pieces: pl.DataFrame
    cells: pl.DataFrame
    windows: pl.DataFrame
    flats: pl.DataFrame

    @classmethod
    def empty(cls) -> "Partial":
        return cls(*(schema.to_frame() for schema in _SCHEMAS))

    def filter(self, condition: pl.Expr) -> "Partial":
        return Partial(*(table.filter(condition) for table in (self.pieces, self.cells, self.windows, self.flats)))


def reduce_slice(
    read_chunks: Callable[[], Iterable[Chunk]], pieces: Pieces, settings: Settings, in_detail: bool
) -> Partial:
    keep_freed_memory()
    # `map` lets go of each chunk before the next is decoded, which then reuses memory that is still in the cache.
    reduce_chunk = partial(_reduce_chunk, pieces=pieces, settings=settings, in_detail=in_detail)
    reduced = list(filter(None, map(reduce_chunk, read_chunks())))
    return Partial(*(_stack([tables[at] for tables in reduced], schema) for at, schema in enumerate(_SCHEMAS)))


def _reduce_chunk(chunk: Chunk, pieces: Pieces, settings: Settings, in_detail: bool) -> tuple[dict[str, Array], ...]:
    segments = Segments(chunk, pieces)
    if not segments:
        return ()
    busy = activity.of(chunk)
    energy_columns, flats = energy.reduce(chunk, segments, settings)
    columns = {
        **segments.piece,
        "first_sample": chunk.time[segments.first],
        "last_sample": chunk.time[segments.end - 1],
        **activity.reduce(chunk, segments, busy),
        **roofline.reduce(chunk, segments, busy, settings),
        **memory.reduce(chunk, segments),
        **energy_columns,
        **(symptoms.reduce(chunk, segments, busy) if in_detail else {}),
    }
    return columns, *imbalance.reduce(chunk.time, segments, busy), flats


def _stack(tables: list[dict[str, Array]], schema: pl.Schema) -> pl.DataFrame:
    """Make one frame of chunks' columns. A column that a chunk lacks is null there, and so is a NaN."""
    if not (tables := [table for table in tables if table]):
        return schema.to_frame()

    def column(name: str) -> Array:
        parts = [table[name] if name in table else np.full(len(table["job"]), np.nan) for table in tables]
        return np.concatenate(parts, dtype=np.float64 if schema[name] == pl.Float64 else None)

    return pl.DataFrame([pl.Series(name, column(name), dtype, nan_to_null=True) for name, dtype in schema.items()])


def merge(partials: Sequence[Partial], until: int, settings: Settings) -> Partial:
    """Merge partials that are in time order and together hold every sample before `until`."""
    pieces = pl.concat((part.pieces for part in partials), rechunk=True)
    border_sums, border_flats = energy.across_borders(pieces, settings)
    has_reading = pl.col("first_time").is_not_null()
    totals = pieces.group_by("piece").agg(
        pl.col("job", "series", "window", "first_sample").first(),
        pl.col("last_sample").last(),
        pl.col(SUMS).sum(),
        pl.col(PEAKS).max(),
    )
    outermost = (
        pieces.select("piece", *energy.FIRSTS, *energy.LASTS)
        .filter(has_reading)
        .group_by("piece")
        .agg(pl.col(energy.FIRSTS).first(), pl.col(energy.LASTS).last())
    )
    pieces = (
        totals.join(outermost, on="piece", how="left")
        .join(border_sums.group_by("piece").sum(), on="piece", how="left", suffix="_border")
        .with_columns(pl.col(name) + pl.col(f"{name}_border").fill_null(0) for name in energy.SUMS)
        .select(PIECES.names())
    )

    cells, is_closed = pl.concat(part.cells for part in partials), pl.col("window") <= until
    windows = pl.concat([*(part.windows for part in partials), imbalance.close_cells(cells.filter(is_closed))])
    flats = energy.join_flats(pl.concat([*(part.flats for part in partials), border_flats]))
    return Partial(pieces, cells.filter(~is_closed), windows, flats)
