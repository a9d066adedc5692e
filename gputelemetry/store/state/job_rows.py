"""The jobs' rows, with the working columns that findings need, and what tells whether a row is still true."""

from functools import cache, partial
from pathlib import Path

import polars as pl

from gputelemetry.allocation.holdings import JOBS, as_one_job
from gputelemetry.core.executors import side_by_side
from gputelemetry.core.schema import JOB_KEY, conform
from gputelemetry.core.settings import Settings
from gputelemetry.engine.chunk import Samples
from gputelemetry.engine.job_pass import JobPass
from gputelemetry.metrics.columns import plan_metrics
from gputelemetry.samples.census import Census
from gputelemetry.store.state import days
from gputelemetry.store.state.manifest import DayEntry
from gputelemetry.store.state.method import version
from gputelemetry.store.state.tables import read_table

# Ids are used again, so the start is part of a run's name.
RUN = pl.concat_str(*(pl.col(name).cast(pl.String).fill_null("") for name in JOB_KEY), days.START, separator="\t")
JOB_ID_OF_RUN = pl.col("run").str.extract(r"(?s)^[^\t]*\t(.*)\t[^\t]*\t[^\t]*$")
DIGESTED_STRETCHES = pl.Schema({"from": pl.Int64, "to": pl.Int64, "digest": pl.Int64})
FOOTPRINT = pl.Schema({"node": pl.String, "gpu": pl.Int16, "first": pl.Int64, "end": pl.Int64, "time": pl.Float64})
# `digest` is of the job as it was allocated, and `held` has digests of what the slices were asked for it.
# Only a displaced row has a `footprint`.
BOOKKEEPING = pl.Schema(
    {
        "run": pl.String(),
        "digest": pl.UInt64(),
        "held": pl.List(pl.Struct(DIGESTED_STRETCHES)),
        "method": pl.String(),
        "footprint": pl.List(pl.Struct(FOOTPRINT)),
    }
)
_MEASURED = pl.Schema({"window_us": pl.Int64, "interval": pl.Int64, "sampled_gpu_us": pl.Float64})
_IN_EVERY_VERSION = pl.Schema({**JOBS, **BOOKKEEPING, **_MEASURED}).to_frame()
_POSITIONS = ("job", "sampled_node", "spacing")  # these mean something only within one allocation


def as_rows(table: pl.DataFrame) -> pl.DataFrame:
    """Put the engine's table, with the `BOOKKEEPING` columns, into the form in which rows are stored."""
    return table.select(sorted(set(table.columns) - set(_POSITIONS)))


@cache
def row_schema() -> pl.Schema:
    table = JobPass(Samples([], 1), as_one_job("", Census.empty()), plan_metrics(Settings(), in_detail=True)).table([])
    return as_rows(table.hstack(BOOKKEEPING.to_frame())).schema


def read_days(root: Path, entries: list[DayEntry]) -> pl.DataFrame:
    return pl.concat(side_by_side(partial(_read_day, root, day) for day in entries) or [row_schema().to_frame()])


def _read_day(root: Path, day: DayEntry) -> pl.DataFrame:
    """Read one day's rows. A column that its version lacked is null, and so is one whose type was of another kind."""
    rows = read_table(root / day.file)
    if day.version == version():
        return rows
    then, now = rows.schema, row_schema()
    shared = then.keys() & now.keys()
    alike = (name for name in shared if then[name] == now[name] or (then[name].is_numeric() and now[name].is_numeric()))
    return conform(rows.select(alike), now)


def read_columns(root: Path, entries: list[DayEntry], *names: str) -> pl.DataFrame:
    """Read columns whose meaning is the same in every version. Those that a day lacks are null."""
    days = (read_table(root / day.file, names) for day in entries)
    return pl.concat([_IN_EVERY_VERSION.select(names), *days], how="diagonal_relaxed")


def replaced(root: Path, name: str, entries: list[DayEntry], gone: pl.DataFrame, added: pl.DataFrame) -> list[DayEntry]:
    """Write anew the days of a table that lose the `gone` rows, given by `run` and `start`, or gain `added` ones."""
    is_gone = pl.col("run").is_in(gone["run"].implode())
    starts = gone.select(days.DAY_OF_ROW.unique()).to_series()
    return days.rewritten(root, name, entries, starts, lambda day: _read_day(root, day).filter(~is_gone), added)
