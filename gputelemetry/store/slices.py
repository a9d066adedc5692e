"""Write and read slices: Parquet files of one stretch of time, sorted by node, GPU and time."""

import base64
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from gputelemetry.arrays import run_starts
from gputelemetry.census import Census, take_census
from gputelemetry.chunk import METRIC_INPUTS, NO_ROWS, Chunk, Readings
from gputelemetry.schema import SAMPLES, SECOND, TIME
from gputelemetry.store.manifest import SLICES, SliceEntry, sync, unique_suffix
from gputelemetry.store.tables import damaged, pack_census, to_bytes, unpack_census

# About 64 nodes of an hour. Small enough that one job is quick to fetch and that kernels stay in the cache.
_ROW_GROUP_ROWS = 90_000
_CENSUS_KEY = b"gputelemetry.census"
_TEXT = [name for name, dtype in SAMPLES.items() if dtype == pl.Categorical()]


def write_slice(root: Path, start: int, end: int, samples: pl.DataFrame) -> SliceEntry:
    """Write consolidated samples under a new name."""
    file = f"{SLICES}/{datetime.fromtimestamp(start // SECOND, UTC):%Y%m%dT%H%M%S}-{unique_suffix()}.parquet"
    table = samples.with_columns(pl.col("time").cast(TIME)).to_arrow()
    text = [name for name in _TEXT if name in samples.columns]
    encodings = {
        name: "BYTE_STREAM_SPLIT" if dtype.is_float() else "DELTA_BINARY_PACKED"
        for name, dtype in samples.schema.items()
        if name not in text
    }
    with pq.ParquetWriter(
        root / file,
        table.schema,
        compression="zstd",
        compression_level=1,
        use_dictionary=text,
        column_encoding=encodings,
        write_statistics=["node", "time"],
        write_page_checksum=True,
        store_schema=False,
        max_rows_per_page=2**20,
        write_batch_size=2**14,
    ) as writer:
        for first, last in pairwise(_row_group_cuts(samples)):
            writer.write_table(table.slice(first, last - first), row_group_size=last - first)
        writer.add_key_value_metadata(
            {_CENSUS_KEY: base64.b64encode(to_bytes(pack_census(take_census(samples))))}
        )
    sync(root / file)
    return SliceEntry(file, start, end, samples.height, (root / file).stat().st_size, samples.columns)


def _row_group_cuts(samples: pl.DataFrame) -> list[int]:
    """Cut only between nodes, so that a row group holds whole series."""
    nodes = run_starts(samples["node"].to_physical().to_numpy())
    return [*nodes[run_starts(nodes // _ROW_GROUP_ROWS)].tolist(), samples.height]


@dataclass(frozen=True)
class SliceFile:
    root: Path
    entry: SliceEntry

    @property
    def path(self) -> Path:
        return self.root / self.entry.file

    @property
    def start(self) -> int:
        return self.entry.start

    @property
    def end(self) -> int:
        return self.entry.end

    def check_size(self) -> None:
        try:
            size = self.path.stat().st_size
        except OSError as error:
            raise damaged(self.path, error) from error
        if size != self.entry.bytes:
            raise damaged(self.path, f"it has {size:,} bytes, not {self.entry.bytes:,}")

    def census(self) -> Census:
        with self._open() as file:
            return unpack_census(pl.read_parquet(base64.b64decode(file.metadata.metadata[_CENSUS_KEY])))

    def frames(self, nodes: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        """Every column of the row groups that hold any of the sorted `nodes`, or of all."""
        with self._open() as file:
            for group in _row_groups(file, nodes):
                samples = pl.DataFrame(file.read_row_group(group))
                yield samples.cast({name: SAMPLES[name] for name in samples.columns})

    def chunks(self, nodes: Sequence[str]) -> Iterator[Chunk]:
        counters = [name for name in self.entry.columns if name in METRIC_INPUTS]
        with self._open() as file:
            for group in _row_groups(file, nodes):
                table = file.read_row_group(group, ["time", "node", "gpu", *counters], use_threads=False)
                node, gpu = _only_array(table["node"]), _only_array(table["gpu"]).to_numpy()
                starts = run_starts(node.indices.to_numpy(), gpu)
                names = node.dictionary.to_pylist()
                yield Chunk(
                    starts=starts,
                    nodes=[names[code] for code in node.indices.to_numpy()[starts].tolist()],
                    gpus=gpu[starts],
                    time=_only_array(table["time"]).to_numpy().view(np.int64),
                    counters={name: _readings(_only_array(table[name])) for name in counters},
                )

    @contextmanager
    def _open(self) -> Iterator[Any]:
        self.check_size()
        text = [name for name in _TEXT if name in self.entry.columns]
        try:
            with pq.ParquetFile(
                self.path, read_dictionary=text, page_checksum_verification=True, pre_buffer=False
            ) as file:
                if file.metadata.num_rows != self.entry.rows:
                    raise damaged(
                        self.path, f"it has {file.metadata.num_rows:,} rows, not {self.entry.rows:,}"
                    )
                yield file
        except (pa.ArrowException, pl.exceptions.PolarsError, OSError, KeyError, ValueError) as error:
            raise damaged(self.path, error) from error


def _row_groups(file: Any, nodes: Sequence[str] | None) -> Iterator[int]:
    metadata, column = file.metadata, file.schema_arrow.get_field_index("node")
    for group in range(metadata.num_row_groups):
        bounds = metadata.row_group(group).column(column).statistics
        if nodes is None or bounds is None or not bounds.has_min_max:
            yield group
        elif (at := bisect_left(nodes, bounds.min)) < len(nodes) and nodes[at] <= bounds.max:
            yield group


def _only_array(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _readings(array: Any) -> Readings:
    """Use Arrow's freshly decoded buffer in place, which saves a copy of every column that has a null."""
    if not array.null_count:
        return Readings(array.to_numpy(), NO_ROWS)
    validity, data = array.buffers()
    values = np.frombuffer(data, np.float32 if array.type.bit_width == 32 else np.float64, len(array))
    is_null = np.unpackbits(~np.frombuffer(validity, np.uint8), count=len(array), bitorder="little")
    missing = np.flatnonzero(is_null.view(bool))
    values[missing] = 0
    return Readings(values, missing)
