"""When each GPU was last sampled before the pruned line, and which counters it had then. Sampling rates need that."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from gputelemetry.core.schema import KEYS
from gputelemetry.engine.chunk import Chunk, Slice, chunk_of
from gputelemetry.samples.align import aligned
from gputelemetry.samples.hardware import READINGS
from gputelemetry.samples.rates import LOOKBACK_ROWS, LOOKBACK_US
from gputelemetry.store.manifest import HISTORY
from gputelemetry.store.snapshot import Snapshot
from gputelemetry.store.tables import read_table, to_bytes, write_file


@dataclass(frozen=True)
class _Lookback:
    """A slice in which every reading is 0."""

    path: Path
    start: int
    end: int

    def rows(self) -> pl.DataFrame:
        return read_table(self.path).cast(KEYS)

    def chunks(self, nodes: Sequence[str], columns: Collection[str]) -> Iterator[Chunk]:
        if (rows := self.rows().filter(pl.col("node").is_in(nodes))).height:
            yield chunk_of(rows, columns)


def _lookback(store: Snapshot) -> list[_Lookback]:
    file, line = store.history.lookback, store.pruned_before
    return [_Lookback(store.root / file, line - LOOKBACK_US, line)] if file and line is not None else []


def slices_for_rates(store: Snapshot) -> list[Slice]:
    return [*_lookback(store), *store.slices]


def save_lookback(store: Snapshot, line: int) -> str:
    near = (part for part in store.slices if line - LOOKBACK_US < part.end <= line)
    frames = [KEYS.to_frame(), *(earlier.rows() for earlier in _lookback(store))]
    for frame in (aligned(frame) for part in near for frame in part.frames()):
        has = (pl.col(name).clip(0, 0) for name in READINGS if name in frame.columns)
        frames.append(_latest(frame.select(*KEYS, *has)))
    rows = pl.concat(frames, how="diagonal").filter(pl.col("time") >= line - LOOKBACK_US).cast({"node": pl.String})
    content = to_bytes(
        _latest(rows.sort("node", "gpu", "time")),
        row_group_size=2**20,
        use_dictionary=[name for name in rows.columns if name != "time"],
        column_encoding={"time": "DELTA_BINARY_PACKED"},
    )
    return write_file(store.root, f"{HISTORY}/lookback", content)


def _latest(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.filter(pl.int_range(pl.len(), 0, -1).over("node", "gpu") <= LOOKBACK_ROWS)
