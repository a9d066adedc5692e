"""The store's small tables: job records, the census, and the ledger of files read."""

import io
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from gputelemetry.core.errors import TelemetryError
from gputelemetry.samples.census import SCHEMAS, Census
from gputelemetry.store.manifest import TABLES, sync, unique_suffix


class DamagedFileError(TelemetryError):
    """A file that the manifest names is missing or unreadable."""


def damaged(path: Path, why: object) -> DamagedFileError:
    cure = (
        "Restore it from a backup. Or run 'gputelemetry verify STORE --drop-damaged', and ingest the files"
        " that it came from again."
    )
    reason = "it is missing" if not path.exists() else str(why).strip().partition("\n")[0]
    return DamagedFileError(f"this file of the store is damaged: {reason}.", cure, path)


def write_table(root: Path, name: str, table: pl.DataFrame) -> str:
    file = f"{TABLES}/{name}-{unique_suffix()}.parquet"
    (root / file).write_bytes(to_bytes(table))
    sync(root / file)
    return file


def read_table(path: Path, columns: Collection[str] | None = None, rows: pl.Series | None = None) -> pl.DataFrame:
    """Read some or all columns, of all rows or of just the row groups that hold the given ones."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            groups: Iterable[int] = range(file.num_row_groups)
            if rows is not None:
                ends = np.cumsum([file.metadata.row_group(group).num_rows for group in groups])
                groups = sorted(set(np.searchsorted(ends, rows.to_numpy(), side="right").tolist()))
            return pl.DataFrame(file.read_row_groups(groups, columns and list(columns), use_threads=False))
    except (pa.ArrowException, OSError) as error:
        raise damaged(path, error) from error


def to_bytes(table: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    pq.write_table(table.to_arrow(), buffer, compression="zstd", write_page_checksum=True, row_group_size=4096)
    return buffer.getvalue()


def pack_census(census: Census) -> pl.DataFrame:
    """The tables as one row of lists, so that they share a file and can be read apart."""
    return pl.DataFrame([getattr(census, name).to_struct(name).implode() for name in SCHEMAS])


def is_whole_census(packed: pl.Schema) -> bool:
    """Whether it has every table and column. One that an older version wrote does not."""
    tables = packed.to_frame().select(pl.all().explode())
    return all(name in packed and set(SCHEMAS[name]) <= set(tables[name].struct.fields) for name in SCHEMAS)


def unpack_census(packed: pl.DataFrame) -> Census:
    """The tables that were not read are empty."""
    tables = {name: packed[name][0].struct.unnest().select(list(SCHEMAS[name])) for name in SCHEMAS if name in packed}
    return replace(Census.empty(), **tables)
