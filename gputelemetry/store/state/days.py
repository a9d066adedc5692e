"""Tables that have a file for each UTC day, so that an hour's ingest rewrites little and a period reads little."""

from collections.abc import Callable, Iterable
from functools import partial
from io import BytesIO
from pathlib import Path

import polars as pl

from gputelemetry.core.executors import side_by_side
from gputelemetry.core.schema import DAY, as_datetime
from gputelemetry.files.period import Period
from gputelemetry.store.state.manifest import HISTORY, DayEntry
from gputelemetry.store.state.method import version
from gputelemetry.store.state.tables import to_bytes, write_file

START, END = pl.col("start").cast(pl.Int64), pl.col("end").cast(pl.Int64)
DAY_OF_ROW = START // DAY * DAY


def days_in(days: Iterable[DayEntry], period: Period) -> list[DayEntry]:
    return [day for day in days if day.end > period.since and day.start < period.until]


def days_of(days: Iterable[DayEntry], rows: pl.DataFrame) -> list[DayEntry]:
    """Pick the days on which any of some rows start."""
    starts = set(rows.select(DAY_OF_ROW.unique()).to_series())
    return [day for day in days if day.start in starts]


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

    def written(start: int, old: DayEntry | None) -> DayEntry | None:
        rows = pl.concat(
            [added.clear(), *([kept(old)] if old else []), new.get((start,), added.clear())], how="diagonal"
        )
        if rows.is_empty():
            return None
        file = write_file(root, f"{HISTORY}/{name}-{as_datetime(start):%Y%m%d}", _as_parquet(rows))
        return DayEntry(file, start, rows.select(END.max()).item(), version())

    due = {*starts, *(key[0] for key in new)}
    fresh = side_by_side(partial(written, start, entries.pop(start, None)) for start in due)
    return sorted([*entries.values(), *filter(None, fresh)], key=lambda day: day.start)


def with_day_replaced(root: Path, name: str, days: list[DayEntry], day: DayEntry, rows: pl.DataFrame) -> list[DayEntry]:
    return rewritten(root, name, days, [day.start], lambda _: rows.clear(), rows)


def _as_parquet(rows: pl.DataFrame) -> bytes:
    measured = [name for name, dtype in rows.schema.items() if dtype == pl.Float32]
    if not measured:  # polars writes the jobs' many short columns in a third of the time
        rows.write_parquet(content := BytesIO(), statistics=False)
        return content.getvalue()
    return to_bytes(
        rows,
        row_group_size=2**20,
        use_dictionary=[name for name, dtype in rows.schema.items() if not dtype.is_float() and not dtype.is_nested()],
        use_byte_stream_split=measured,
        write_statistics=False,
    )
