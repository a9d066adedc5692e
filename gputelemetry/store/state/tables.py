"""Write and read the store's files other than slices, with checksums."""

import io
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from gputelemetry.core.errors import TelemetryError
from gputelemetry.core.schema import conform
from gputelemetry.samples.census import SCHEMAS, Census
from gputelemetry.store.state.manifest import HISTORY, TABLES, sync, unique_suffix

_CHECKSUM = "-crc"


class DamagedFileError(TelemetryError):
    """A file that the manifest names is missing or unreadable."""


def damaged(path: Path, why: object) -> TelemetryError:
    if isinstance(why, PermissionError):  # the file may be whole, and the only copy of a pruned job's row
        return TelemetryError("this file of the store may not be read.", "Check the store's permissions.", path)
    cure = "Copy it back from a backup that has it. Or run 'gputelemetry verify STORE --drop-damaged', " + (
        "which rebuilds the history where samples remain."
        if path.parent.name == HISTORY
        else "and ingest the files that it came from again."
    )
    reason = "it is missing" if not path.exists() else str(why).strip().partition("\n")[0]
    return DamagedFileError(f"this file of the store is damaged: {reason}.", cure, path)


def write_table(root: Path, name: str, table: pl.DataFrame) -> str:
    return write_file(root, f"{TABLES}/{name}", to_bytes(table))


def write_file(root: Path, stem: str, content: bytes) -> str:
    """Write a file under a new name that holds its checksum. Parquet's own cover only pages, and few check them."""
    file = f"{stem}-{unique_suffix()}{_CHECKSUM}{zlib.crc32(content):08x}.parquet"
    (root / file).write_bytes(content)
    sync(root / file)
    return file


def checked(path: Path) -> bytes:
    """Read a file that `write_file` wrote, against the checksum in its name. Files of format 1 have none."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise damaged(path, error) from error
    if (expected := path.stem.partition(_CHECKSUM)[2]) and f"{zlib.crc32(content):08x}" != expected:
        raise damaged(path, "its checksum is wrong")
    return content


def read_table(path: Path, columns: Sequence[str] | None = None, rows: pl.Series | None = None) -> pl.DataFrame:
    """Read all columns, or those of the given ones that it has; of all rows, or of the row groups that hold some."""
    content = checked(path)
    try:
        if _CHECKSUM in path.stem and rows is None:  # polars takes half the time, but would not check the pages
            wanted = pl.all() if columns is None else pl.selectors.by_name(columns, require_all=False)
            return pl.scan_parquet(content).select(wanted).collect(engine="in-memory")
        with pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True) as file:
            groups: Iterable[int] = range(file.num_row_groups)
            if rows is not None:
                ends = np.cumsum([file.metadata.row_group(group).num_rows for group in groups])
                groups = sorted(set(np.searchsorted(ends, rows.to_numpy(), side="right").tolist()))
            return pl.DataFrame(file.read_row_groups(groups, columns, use_threads=False))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise damaged(path, error) from error


def to_bytes(table: pl.DataFrame, **options: object) -> bytes:
    buffer = io.BytesIO()
    options = {"compression": "zstd", "row_group_size": 4096} | options
    pq.write_table(table.to_arrow(), buffer, write_page_checksum=True, **options)
    return buffer.getvalue()


def pack(tables: Mapping[str, pl.DataFrame]) -> pl.DataFrame:
    """Put tables into one row of lists, so that they share a file and can still be read apart."""
    return pl.DataFrame([table.to_struct(name).implode() for name, table in tables.items()])


def unpack(packed: pl.DataFrame) -> dict[str, pl.DataFrame]:
    return {column.name: column[0].struct.unnest() for column in packed}


def pack_census(census: Census) -> pl.DataFrame:
    return pack(vars(census))


def is_whole_census(packed: pl.Schema, names: Iterable[str] = SCHEMAS) -> bool:
    """Tell whether a packed census has these tables with every column, as one of an older version does not."""
    lists = {name: dtype.inner for name, dtype in packed.items() if isinstance(dtype, pl.List)}
    columns = {name: set(inner.to_schema()) for name, inner in lists.items() if isinstance(inner, pl.Struct)}
    return all(set(SCHEMAS[name]) - {"spacing"} <= columns.get(name, set()) for name in names)


def unpack_census(packed: pl.DataFrame) -> Census:
    """Turn a packed census back into a `Census`. Tables that it lacks are empty, and columns null."""
    tables = {name: conform(table, SCHEMAS[name]) for name, table in unpack(packed).items() if name in SCHEMAS}
    return replace(Census.empty(), **tables)
