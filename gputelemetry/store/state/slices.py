"""Write and read slices: Parquet files of one stretch of time, sorted by node, GPU and time."""

import base64
import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import ceil
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from gputelemetry.core.arrays import run_ends, run_starts
from gputelemetry.core.schema import KEYS, SAMPLES, TIME, as_datetime, to_public
from gputelemetry.engine.chunk import CHUNK_ROWS, Chunk, chunks_of
from gputelemetry.samples.align import aligned, aligned_series
from gputelemetry.samples.census import COLUMNS as CENSUS_COLUMNS
from gputelemetry.samples.census import Census, take_census
from gputelemetry.samples.consolidate import label_runs, series_starts
from gputelemetry.samples.edges import EDGE_COLUMNS, edges_of
from gputelemetry.store.state.manifest import SLICES, TABLES, SliceEntry, sync, unique_suffix
from gputelemetry.store.state.tables import (
    damaged,
    is_whole_census,
    pack_census,
    read_table,
    to_bytes,
    unpack_census,
    write_file,
)

_ROW_GROUP_ROWS = 70_000  # about 50 nodes of an hour, so that one job is quick to fetch
_ROWS_WORTH_EDGES = 100_000  # a smaller slice is as quick to read as a file of its edges
_READ_AHEAD_BYTES = 2**19
_CENSUS_KEY = b"gputelemetry.census"
OnReady: TypeAlias = Callable[["FreshSlice"], None]
_TEXT = [name for name, dtype in SAMPLES.items() if dtype == pl.Categorical()]


def write_slice(root: Path, start: int, end: int, samples: pl.DataFrame, on_ready: OnReady | None = None) -> SliceEntry:
    """Write consolidated samples under a new name. `on_ready` gets them as a slice while that is still going on."""
    moment = f"{as_datetime(start):%Y%m%dT%H%M%S}"
    entry = SliceEntry(f"{SLICES}/{moment}-{unique_suffix()}.parquet", start, end, samples.height, 0, samples.columns)

    def described() -> str | None:
        edges = edges_of(whole)
        if on_ready:
            on_ready(FreshSlice(root, entry, whole, census.result(), edges))
        is_large = samples.height >= _ROWS_WORTH_EDGES
        return write_file(root, f"{TABLES}/edges-{moment}", rows_to_bytes(edges)) if is_large else None

    with ThreadPoolExecutor(1) as aside:
        census = aside.submit(take_census, whole := aligned(samples))
        edges_file = aside.submit(described)
        _write_samples(root / entry.file, samples, census.result)
    return replace(entry, bytes=(root / entry.file).stat().st_size, edges=edges_file.result())


def _write_samples(path: Path, samples: pl.DataFrame, census: Callable[[], Census]) -> None:
    text = [name for name in _TEXT if name in samples.columns]
    numbers = samples.drop(text).with_columns(pl.col("time").cast(TIME)).to_arrow()
    as_text = pa.dictionary(pa.int32(), pa.large_string())
    # A column that cannot be null is quicker to write and to decode.
    schema = pa.schema(
        pa.field(column.name, as_text)
        if column.name in text
        else numbers.field(column.name).with_nullable(column.has_nulls())
        for column in samples
    )
    # Splitting numbers into byte planes leaves long runs, which LZ4 packs nearly as well as zstd, in half the time.
    encodings = {name: "BYTE_STREAM_SPLIT" for name in samples.columns if name not in text}
    with pq.ParquetWriter(
        path,
        schema,
        compression="lz4",
        use_dictionary=text,
        column_encoding=encodings,
        write_statistics=["node", "time"],
        write_page_checksum=True,
        store_schema=False,
        max_rows_per_page=2**20,
        write_batch_size=2**14,
    ) as writer:
        for first, last in pairwise(_row_group_cuts(samples)):
            columns = [
                _dictionary(samples[name][first:last]) if name in text else numbers[name][first:last]
                for name in samples.columns
            ]
            writer.write_table(pa.table(columns, schema=schema), row_group_size=last - first)
        writer.add_key_value_metadata({_CENSUS_KEY: base64.b64encode(to_bytes(pack_census(census())))})
    sync(path)


def rows_to_bytes(rows: pl.DataFrame) -> bytes:
    """Encode a few samples as the content of a file that `read_rows` reads."""
    text = [name for name in _TEXT if name in rows]
    numbers = [name for name in rows.columns if name not in text]
    options = {"use_dictionary": text, "use_byte_stream_split": numbers, "write_statistics": False}
    return to_bytes(rows.cast({pl.Categorical: pl.String}), row_group_size=2**20, compression="lz4", **options)


def read_rows(path: Path) -> pl.DataFrame:
    return _typed(read_table(path))


def _typed(samples: pl.DataFrame) -> pl.DataFrame:
    return samples.cast({name: SAMPLES[name] for name in samples.columns})


def _dictionary(column: pl.Series) -> Any:
    """Encode with only the values of this row group. They come in long runs, so only those are looked at."""
    starts = label_runs(column)
    runs = column.gather(starts).cast(pl.String).to_list()
    names = {name: code for code, name in enumerate(sorted(set(runs) - {None}))}
    codes = np.repeat(
        np.array([names.get(name, -1) for name in runs], np.int32), run_ends(starts, len(column)) - starts
    )
    validity = pa.py_buffer(np.packbits(codes >= 0, bitorder="little")) if column.has_nulls() else None
    indices = pa.Array.from_buffers(pa.int32(), len(codes), [validity, pa.py_buffer(codes)])
    return pa.DictionaryArray.from_arrays(indices, pl.Series(list(names), dtype=pl.String).to_arrow(), safe=False)


def _row_group_cuts(samples: pl.DataFrame) -> list[int]:
    """Cut only between GPUs, so that a row group holds whole series."""
    starts = series_starts(samples)
    return [*starts[run_starts(starts // _ROW_GROUP_ROWS)].tolist(), samples.height]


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

    def check_size(self) -> os.stat_result:
        try:
            status = self.path.stat()
        except OSError as error:
            raise damaged(self.path, error) from error
        if status.st_size != self.entry.bytes:
            raise damaged(self.path, f"it has {status.st_size:,} bytes, not {self.entry.bytes:,}")
        return status

    def stored_census(self) -> Census | None:
        with self._open() as file:
            packed = pl.read_parquet(base64.b64decode(file.metadata.metadata[_CENSUS_KEY]))
            return unpack_census(packed) if is_whole_census(packed.schema) else None

    def census(self) -> Census:
        """Give the census in the slice's footer; or if an older version wrote that, take one from the samples."""
        if census := self.stored_census():
            return census
        return take_census(self.samples(CENSUS_COLUMNS))

    def edges(self, nodes: Sequence[str] | None) -> pl.DataFrame:
        if self.entry.edges:
            return read_rows(self.root / self.entry.edges)
        return edges_of(self.samples(EDGE_COLUMNS, nodes))

    def samples(self, columns: Collection[str], nodes: Sequence[str] | None = None) -> pl.DataFrame:
        """Read the aligned samples, with those `columns` that the slice has: at least of the `nodes`, or of all."""
        names = [name for name in self.entry.columns if name in columns]
        with self._open() as file:
            rows = pl.DataFrame(file.read_row_groups(list(_row_groups(file, nodes)), names, use_threads=False))
        return aligned(_typed(rows).rechunk())

    def frames(self, nodes: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        """Read every column, a row group at a time: of the groups that hold any of the sorted `nodes`, or of all."""
        with self._open() as file:
            for group in _row_groups(file, nodes):
                yield _typed(pl.DataFrame(file.read_row_group(group, use_threads=False)))

    def chunks(self, nodes: Sequence[str] | None, columns: Collection[str]) -> Iterable[Chunk]:
        return map(aligned_chunk, self.chunks_as_stored(nodes, columns))

    def chunks_as_stored(self, nodes: Sequence[str] | None, columns: Collection[str]) -> Iterator[Chunk]:
        """Read chunks as `chunks` does, but without making one sample of rows that were stamped a little apart."""
        names = [name for name in self.entry.columns if name in columns or name in KEYS]
        with self._open() as file:
            groups = list(_row_groups(file, nodes))
            if len(groups) > file.num_row_groups / 2:
                _read_ahead(self.path)
            chunks = ceil(sum(file.metadata.row_group(group).num_rows for group in groups) / CHUNK_ROWS)
            for some in np.array_split(groups, min(chunks, len(groups))) if groups else ():
                yield _chunk(file.read_row_groups(some.tolist(), names, use_threads=False), columns)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        self.check_size()
        text = [name for name in _TEXT if name in self.entry.columns]
        try:
            with pq.ParquetFile(
                self.path, read_dictionary=text, page_checksum_verification=True, pre_buffer=False
            ) as file:
                if file.metadata.num_rows != self.entry.rows:
                    raise damaged(self.path, f"it has {file.metadata.num_rows:,} rows, not {self.entry.rows:,}")
                yield file
        except (pa.ArrowException, pl.exceptions.PolarsError, OSError, KeyError, ValueError) as error:
            raise damaged(self.path, error) from error


@dataclass(frozen=True)
class FreshSlice(SliceFile):
    """A slice that answers from memory. Its file may still be being written."""

    aligned_samples: pl.DataFrame = field(compare=False, repr=False)
    own_census: Census = field(compare=False, repr=False)
    own_edges: pl.DataFrame = field(compare=False, repr=False)

    def census(self) -> Census:
        return self.own_census

    def edges(self, nodes: Sequence[str] | None) -> pl.DataFrame:
        return self.own_edges

    def chunks(self, nodes: Sequence[str] | None, columns: Collection[str]) -> Iterable[Chunk]:
        return chunks_of(self.aligned_samples, columns)


def _read_ahead(path: Path) -> None:
    """Have the disk work while we do. A month's store does not fit in the page cache."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            # Linux cuts one request down to the device's read-ahead size.
            for offset in range(0, path.stat().st_size, _READ_AHEAD_BYTES):
                os.posix_fadvise(file.fileno(), offset, _READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)


def _row_groups(file: Any, nodes: Sequence[str] | None) -> Iterator[int]:
    metadata, column = file.metadata, file.schema_arrow.get_field_index("node")
    for group in range(metadata.num_row_groups):
        bounds = metadata.row_group(group).column(column).statistics
        can_skip = nodes is not None and bounds is not None and bounds.has_min_max
        if not can_skip or bisect_left(nodes or [], bounds.min) < bisect_right(nodes or [], bounds.max):
            yield group


def _chunk(table: Any, columns: Collection[str]) -> Chunk:
    """Make a chunk of an Arrow table. Text is slow to convert, so the series are found by the codes of `node`."""
    names = table["node"].combine_chunks()
    node = np.frombuffer(names.buffers()[1], np.int32, len(names))
    samples = pl.DataFrame(table if "node" in columns else table.drop_columns("node"))
    if pl.Categorical in samples.dtypes:
        samples = to_public(samples)
    gpu = samples["gpu"].to_numpy()
    starts = run_starts(node, gpu)
    return Chunk(samples, starts, names.dictionary.to_pylist(), node[starts], gpu[starts])


def aligned_chunk(chunk: Chunk) -> Chunk:
    samples, starts = aligned_series(chunk.samples, chunk.starts)
    return replace(chunk, samples=samples, starts=starts)
