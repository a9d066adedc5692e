"""Take a job table back in, from a frame or from a file that `characterize` wrote."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from gputelemetry.core.errors import TelemetryError
from gputelemetry.core.schema import FINDING, HOURS, SECOND, TIME, conform
from gputelemetry.diagnosis.rule import at_stake, recoverable
from gputelemetry.files.delimited import unguarded
from gputelemetry.metrics.columns import JOB_TABLE
from gputelemetry.metrics.definitions import ratio

_NEEDED = ("job_id", "gpus", "gpu_hours", "bound")
_TABLE = "number of the table"
_CURE = "Give what characterize returns, or a file that it wrote."
_AS_JSON = {"finding_details": pl.List(pl.Struct({**FINDING.to_schema(), "since": pl.String()}))}


def load_job_tables(tables: Sequence[Any]) -> pl.DataFrame:
    """A job that several tables have counts once, as it is in the one that saw most of it."""
    if not tables:
        raise TelemetryError("the list of job tables is empty.", _CURE)
    if len(tables) == 1:
        return load_job_table(tables[0])
    numbered = [load_job_table(table).with_columns(pl.lit(at).alias(_TABLE)) for at, table in enumerate(tables)]
    try:
        jobs = pl.concat(numbered, how="diagonal_relaxed")
    except pl.exceptions.PolarsError as error:
        cause = f"the job tables' own columns do not fit together: {str(error).partition(chr(10))[0]}"
        raise TelemetryError(cause, "Give a column the same type in each.") from error
    # Slurm uses its ids again, and a table that begins later counts a job's attempts anew.
    run = ("cluster", "job_id", "start", pl.when(pl.col("start").is_null()).then("attempt"))
    best = pl.col(_TABLE).sort_by("end", "coverage", _TABLE).last().over(*run)
    return jobs.filter(pl.col(_TABLE) == best).drop(_TABLE)


def read_job_table(table: Any) -> pl.DataFrame:
    """Read a job table as it is. Columns that are missing are null, and the user's own come last."""
    path = Path(table) if isinstance(table, str | os.PathLike) else None
    try:
        jobs = _read(path) if path else table.collect() if isinstance(table, pl.LazyFrame) else pl.DataFrame(table)
        if missing := [name for name in _NEEDED if name not in jobs.columns]:
            raise TelemetryError(f"this is not a job table: it has no {', '.join(missing)}.", _CURE, path)
        own = [column for column in jobs if column.name not in JOB_TABLE]
        return conform(_from_text(jobs), JOB_TABLE).hstack(own)
    except (OSError, pl.exceptions.PolarsError, ValueError, TypeError) as error:
        cause = f"this cannot be read as a job table: {str(error).partition(chr(10))[0]}"
        raise TelemetryError(cause, _CURE, path) from error


def load_job_table(table: Any) -> pl.DataFrame:
    """Read a job table, and fill in what a study needs.

    Without the `hours_*` columns, all hours count as unobserved. A table of version 0.1 has no `duration_s` or
    `recoverable_gpu_hours`, which are then worked out.
    """
    jobs = read_job_table(table)
    if jobs.is_empty():
        raise TelemetryError("the job table is empty.", "Check the store, and --since and --until.")
    elapsed_s = (pl.col("end") - pl.col("start")).dt.total_microseconds() / SECOND
    jobs = jobs.with_columns(
        pl.coalesce("duration_s", elapsed_s, ratio(3600 * pl.col("gpu_hours"), pl.col("gpus"))),
        pl.col(HOURS).exclude("hours_unobserved").fill_null(0),
        pl.col("hours_unobserved").fill_null(pl.col("gpu_hours")),
        pl.col("finding_details").fill_null(pl.lit([], pl.List(FINDING))),
    )
    hours = pl.col("recoverable_gpu_hours").fill_null(at_stake("job", "hardware"))
    return jobs.with_columns(recoverable(hours))


def _read(path: Path) -> pl.DataFrame:
    if path.suffix.lower() == ".parquet":
        return pl.read_parquet(path, glob=False)
    table = pl.read_json(path, infer_schema_length=None) if path.suffix.lower() == ".json" else _read_csv(path)
    # Text cannot tell the type of an empty column. Of the user's own, that is most often a mean that no job has.
    empty = [column for column in table if column.name not in JOB_TABLE and not column.count()]
    return table.with_columns(column.cast(pl.Float64) for column in empty)


def _read_csv(path: Path) -> pl.DataFrame:
    """Our columns are read as text, so that a job id such as 007 stays one. The types of the others are inferred."""
    ours = [name for name in pl.read_csv(path, n_rows=0, infer_schema=False, glob=False).columns if name in JOB_TABLE]
    cells = pl.read_csv(path, schema_overrides=dict.fromkeys(ours, pl.String), infer_schema_length=None, glob=False)
    cells = cells.with_columns(unguarded(pl.col(pl.String)))
    cells.columns = unguarded(pl.Series(cells.columns)).to_list()
    lists = (name for name in ours if JOB_TABLE[name] == pl.List)
    return cells.with_columns(pl.col(name).str.json_decode(_AS_JSON.get(name, JOB_TABLE[name])) for name in lists)


def _from_text(jobs: pl.DataFrame) -> pl.DataFrame:
    def parsed(text: pl.Expr) -> pl.Expr:
        return text.str.replace(" ", "T").str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%#z", time_unit="us").cast(TIME)

    jobs = jobs.with_columns(parsed(pl.col(name)) for name in ("start", "end") if jobs.schema.get(name) == pl.String)
    details = jobs.schema.get("finding_details")
    if (
        isinstance(details, pl.List)
        and isinstance(details.inner, pl.Struct)
        and details.inner.to_schema()["since"] == pl.String
    ):
        with_time = pl.element().struct.with_fields(parsed(pl.field("since")))
        return jobs.with_columns(pl.col("finding_details").list.eval(with_time))
    return jobs
