"""Take a job table back in, from a frame or from a file that `characterize` wrote."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.core.schema import FINDING, HOURS, SECOND, TIME, conform
from gputelemetry.diagnosis.rule import at_stake, recoverable
from gputelemetry.files.delimited import unguarded
from gputelemetry.files.numbers import read_numbers
from gputelemetry.files.small_table import Cells, read_cells
from gputelemetry.metrics.columns import JOB_TABLE
from gputelemetry.metrics.definitions import ratio

_NEEDED = ("job_id", "gpus", "gpu_hours", "bound")
_TABLE = "number of the table"
_CURE = "Give what characterize returns, or a file that it wrote."
_AS_JSON = {"finding_details": pl.List(pl.Struct({**FINDING.to_schema(), "since": pl.String()}))}


def load_job_tables(tables: Sequence[Any]) -> pl.DataFrame:
    """Read several job tables as one. A job that is in several counts once, as the one that saw most of it has it."""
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
    cells = read_cells(table, lambda name: name.lower() in JOB_TABLE)
    if cells.ragged:
        cause = "this line does not have the header's columns."
        raise TelemetryError(cause, "Correct or delete it, or write the table again.", cells.path, cells.ragged[0])
    try:
        jobs = _with_lists(cells.frame if cells.lines is None else _from_delimited(cells))
        if missing := [name for name in _NEEDED if name not in jobs.columns]:
            raise TelemetryError(f"this is not a job table: it has no {', '.join(missing)}.", _CURE, cells.path)
        if (
            cells.lines is not None
            and (totals := (jobs["job_id"].is_null() | jobs["bound"].is_null()).arg_true()).len()
        ):
            cause = "this row has no job_id or no bound, so it is not a job's."
            raise TelemetryError(cause, "If it is a total, delete it.", cells.path, cells.lines[totals[0]])
        own = [_as_flags(column) for column in jobs if column.name not in JOB_TABLE]
        return conform(_from_text(jobs), JOB_TABLE).hstack(own)
    except (pl.exceptions.PolarsError, ValueError, TypeError) as error:
        cause = f"this cannot be read as a job table: {str(error).partition(chr(10))[0]}"
        raise TelemetryError(cause, _CURE, cells.path) from error


def load_job_table(table: Any) -> pl.DataFrame:
    return ready_for_study(read_job_table(table))


def ready_for_study(jobs: pl.DataFrame) -> pl.DataFrame:
    """Fill in what a study needs of a job table.

    Without the `hours_*` columns, all hours count as unobserved. A table of version 0.1 has no `duration_s` or
    `recoverable_gpu_hours`, which are then worked out.
    """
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


def _from_delimited(cells: Cells) -> pl.DataFrame:
    """Give a text file's cells their types. Only the user's own columns are guessed, so job id 007 stays text."""

    def typed(column: pl.Series) -> pl.Series:
        name, text = unguarded(pl.Series([column.name])).item(), unguarded(column).replace("", None)
        name = name.lower() if name.lower() in JOB_TABLE else name
        if name in JOB_TABLE and not JOB_TABLE[name].is_numeric():
            return text.alias(name)
        numbers = read_numbers(text, {}, decimal_comma=cells.decimal_comma)[0].alias(name)
        if name in JOB_TABLE and (unread := (numbers.is_null() & text.is_not_null()).arg_true()).len():
            cause, line = (
                f"{name} is {quoted(text[unread[0]])}, not a number.",
                cells.lines is not None and cells.lines[unread[0]],
            )
            raise TelemetryError(cause, "Correct that cell, or write the table again.", cells.path, line)
        if name not in JOB_TABLE and 0 < text.count() == (whole := text.cast(pl.Int64, strict=False)).count():
            return whole.alias(name)
        return numbers if numbers.count() == text.count() else text.alias(name)

    return pl.DataFrame([typed(column) for column in cells.frame])


def _as_flags(column: pl.Series) -> pl.Series:
    """Turn a column of the user's own that has only the words true and false into booleans."""
    if column.dtype != pl.String or not column.count():
        return column
    words = column.str.to_lowercase()
    return words == "true" if words.drop_nulls().is_in(["true", "false"]).all() else column


def _with_lists(jobs: pl.DataFrame) -> pl.DataFrame:
    """Read the lists that a text file has as JSON."""
    as_text = (name for name, dtype in JOB_TABLE.items() if dtype == pl.List and jobs.schema.get(name) == pl.String)
    return jobs.with_columns(pl.col(name).str.json_decode(_AS_JSON.get(name, JOB_TABLE[name])) for name in as_text)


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
