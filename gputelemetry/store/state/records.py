"""Read a store's job records. They lie in a file for each week of `start`, so that a period reads only its own.

Records without an end, or without any time, share the file of the week `UNDATED`. An index leads from ids to weeks.
"""

import zlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import numpy as np
import polars as pl

from gputelemetry.core.schema import DAY, conform
from gputelemetry.files.period import Period
from gputelemetry.records.fields import STORED_RECORDS
from gputelemetry.records.merge import as_stored, in_stored_order, runs_in
from gputelemetry.store.state.manifest import Manifest, WeekEntry
from gputelemetry.store.state.tables import checked, read_table

WEEK = 7 * DAY
UNDATED = 0
ALL_IN_ONE = "jobs"  # the table in which formats 1 and 2 have every record
INDEX_TABLES = OLDER_IDS, RECENT_IDS = "job_ids", "recent_job_ids"
INDEX = pl.Schema({"key": pl.UInt32(), "week": pl.Int16()})


def has_records(root: Path, manifest: Manifest) -> bool:
    """Tell whether a store goes by job records. The entries of GPU logs are none."""
    if ALL_IN_ONE in manifest.tables:
        return not runs_in(read_all_in_one(root / manifest.tables[ALL_IN_ONE])).is_empty()
    return any(week.rows for week in manifest.records)


def weeks_in(manifest: Manifest, period: Period) -> list[WeekEntry]:
    return [week for week in manifest.records if week.end >= period.since and week.start <= period.until]


def read_weeks(root: Path, weeks: Iterable[WeekEntry]) -> pl.DataFrame:
    """Read the runs and log entries of some weeks, as `runs_in` takes them."""
    return in_stored_order(pl.concat([STORED_RECORDS.to_frame(), *(read_week(root / week.file) for week in weeks)]))


def read_week(path: Path) -> pl.DataFrame:
    return conform(read_table(path), STORED_RECORDS)


def runs_during(root: Path, manifest: Manifest, period: Period) -> pl.DataFrame:
    """Read the runs that touch a period, and all that began by its end and have no end themselves."""
    if ALL_IN_ONE in manifest.tables:
        runs = runs_in(read_all_in_one(root / manifest.tables[ALL_IN_ONE]))
    else:
        runs = runs_in(read_weeks(root, weeks_in(manifest, period)))
    start, end = (pl.col(name).cast(pl.Int64) for name in ("start", "end"))
    return runs.filter(start <= period.until, (end >= period.since).fill_null(True))


@lru_cache(maxsize=1)  # its records are merged anew by today's rules, which is slow
def read_all_in_one(path: Path) -> pl.DataFrame:
    return as_stored(read_table(path)).rechunk()


def weeks_with_ids(root: Path, manifest: Manifest, ids: pl.Series) -> list[WeekEntry]:
    """Find at least the weeks in which a record has one of these ids, or the id of a part of such a job."""
    is_wanted, found = pl.col("key").is_in(keys_of(ids).implode()), {UNDATED}
    for table in (name for name in INDEX_TABLES if name in manifest.tables):
        index = pl.scan_parquet(checked(root / manifest.tables[table]))
        found |= {week * WEEK for week in index.filter(is_wanted).select("week").unique().collect()["week"]}
    return [week for week in manifest.records if week.start in found]


def keys_of(ids: pl.Series) -> pl.Series:
    """Hash ids for the index. polars' own hashes may change with its version."""
    return pl.Series("key", np.fromiter(map(zlib.crc32, ids.cast(pl.Binary).to_list()), np.uint32, len(ids)))
