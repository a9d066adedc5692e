"""Tables that have a file for each UTC day, so that an hour's ingest rewrites little and a period reads little."""

import zlib
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from gputelemetry.core.schema import HOUR, SECOND
from gputelemetry.store.history.method import version
from gputelemetry.store.manifest import HISTORY, DayEntry
from gputelemetry.store.tables import damaged, to_bytes, write_file

DAY = 24 * HOUR
START, END = pl.col("start").cast(pl.Int64), pl.col("end").cast(pl.Int64)
DAY_OF_ROW = START // DAY * DAY


def between(days: Iterable[DayEntry], since: int | None, until: int | None) -> list[DayEntry]:
    return [day for day in days if (since is None or day.end > since) and (until is None or day.start < until)]


def checked(root: Path, day: DayEntry) -> Path:
    """The file, for polars or DuckDB, which ignore the checksums of pages."""
    path = root / day.file
    try:
        crc32 = zlib.crc32(path.read_bytes())
    except OSError as error:
        raise damaged(path, error) from error
    if crc32 != day.crc32:
        raise damaged(path, "its checksum is wrong")
    return path


def rewritten(
    root: Path,
    name: str,
    days: list[DayEntry],
    starts: Iterable[int],
    kept: Callable[[DayEntry], pl.DataFrame],
    added: pl.DataFrame,
) -> list[DayEntry]:
    """Write anew the days with these `starts` and those of the `added` rows, with what is `kept` of their old rows."""
    entries = {day.start: day for day in days}
    new = added.with_columns(day=DAY_OF_ROW).partition_by("day", as_dict=True, include_key=False)
    for start in sorted({*starts, *(key[0] for key in new)}):
        parts = [kept(entries.pop(start))] if start in entries else []
        rows = pl.concat([added.clear(), *parts, new.get((start,), added.clear())], how="diagonal")
        if rows.height:
            content = _as_parquet(rows)
            file = write_file(root, f"{HISTORY}/{name}-{datetime.fromtimestamp(start // SECOND, UTC):%Y%m%d}", content)
            entries[start] = DayEntry(file, start, rows.select(END.max()).item(), zlib.crc32(content), version())
    return sorted(entries.values(), key=lambda day: day.start)


def _as_parquet(rows: pl.DataFrame) -> bytes:
    measured = [name for name, dtype in rows.schema.items() if dtype == pl.Float32]
    return to_bytes(
        rows,
        row_group_size=2**20,
        use_dictionary=[name for name, dtype in rows.schema.items() if not dtype.is_float() and not dtype.is_nested()],
        use_byte_stream_split=measured,
        write_statistics=False,
    )
