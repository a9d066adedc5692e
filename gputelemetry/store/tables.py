"""The store's small tables: job records, the census, and the ledger of files read."""

import io
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from gputelemetry.core.errors import TelemetryError
from gputelemetry.core.schema import conform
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


def unpack_census(packed: pl.DataFrame) -> Census:
    """An older store lacks some tables and columns."""
    tables = {name: packed[name][0].struct.unnest() for name in packed.columns}
    tables = {
        name: table if table.schema == SCHEMAS[name] else conform(table, SCHEMAS[name])
        for name, table in tables.items()
    }
    return Census(**{name: tables.get(name, schema.to_frame()) for name, schema in SCHEMAS.items()})
