"""`scaling`: runs of one program on several GPU counts."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

import polars as pl

from gputelemetry.api.analysis import characterize, classify
from gputelemetry.api.profile import JobProfile
from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.errors import JobTableError, TelemetryError, quoted, warn
from gputelemetry.core.schema import conform
from gputelemetry.core.settings import Settings
from gputelemetry.files.frames import is_frame
from gputelemetry.files.numbers import read_numbers
from gputelemetry.files.paths import PathLike
from gputelemetry.files.small_table import read_cells
from gputelemetry.files.spelling import spelling
from gputelemetry.fleet.job_table import load_job_table
from gputelemetry.readers.options import ReadKeywords, ReadOptions, shows_read_options
from gputelemetry.store.state.manifest import is_store
from gputelemetry.whatif.scaling import RUNS, scaling_table


@shows_read_options()
def scaling(
    runs: Any,
    *,
    min_efficiency: float = 0.7,
    job: Iterable[str | int] | None = None,
    method: str | Settings | None = None,
    site: PathLike | None = None,
    **keywords: Unpack[ReadKeywords],
) -> pl.DataFrame:
    """Say how many GPUs to ask for, from runs of one program on different counts. It assumes that they did equal work.

    Args:
        runs: A list of traces or of `JobProfile`s; a folder or a pattern with a trace for each run; or rows of a job
            table, as a frame or a file, which need only `gpus` and `duration_s`.
        min_efficiency: The least efficiency, from 0 to 1, at which a count can be recommended.
        job: Which jobs are the runs, where a store, a table or a folder holds others too.
        method: "default", "paper", or a `Settings`.
        site: A TOML file that overrides settings.
        **keywords: The reading options.

    Returns:
        A row for each run, from the fewest GPUs: `gpus`, `duration_s`, `speedup` over the first row, `efficiency` (the
        speed-up over the growth in GPUs), `energy_j`, `limiter`, and `recommended`, which is true for the largest count
        that has `min_efficiency`. `gt.plot.scaling` draws it.

    >>> runs = pl.DataFrame({"gpus": [1, 2, 4], "duration_s": [600, 400, 300]})
    >>> gt.scaling(runs).select("gpus", "speedup", "efficiency", "recommended").rows()
    [(1, 1.0, 1.0, False), (2, 1.5, 0.75, True), (4, 2.0, 0.5, False)]
    """
    check_arguments(scaling, locals())
    ReadOptions.given_to(scaling, keywords)
    if not 0 <= min_efficiency <= 1:
        raise TelemetryError(f"the least efficiency is {min_efficiency:g}.", "Give a number from 0 to 1, such as 0.7.")
    ids = None if job is None else [str(each).strip() for each in job]
    is_list = isinstance(runs, Iterable) and not (is_frame(runs) or isinstance(runs, str | Mapping))
    sources, options = list(runs) if is_list else [runs], {"method": method, "site": site, **keywords}
    table = pl.concat(
        [RUNS.to_frame(), *(_as_runs(_jobs_in(each, len(sources) == 1, ids, options)) for each in sources)]
    )
    if ids is not None:
        if missing := [each for each in ids if each not in table["job_id"]]:
            raise TelemetryError(f"the runs have no job {quoted(missing[0])}.", "Check the id.")
        table = table.filter(pl.col("job_id").is_in(ids))
    table, notes = scaling_table(table, min_efficiency)
    for note in notes:
        warn(note)
    return table


def _jobs_in(source: Any, is_alone: bool, ids: list[str] | None, options: dict[str, Any]) -> pl.DataFrame:
    """Give the runs in one source. Among several, each source is one run; alone, it holds them all."""
    if isinstance(source, JobProfile):
        return source.to_frame()
    is_lone_file = is_alone and isinstance(source, str | os.PathLike) and Path(source).is_file()
    if isinstance(source, Mapping):
        source = {name: source[name] for name in RUNS if name in source}
    if (is_lone_file or is_frame(source) or isinstance(source, Mapping)) and _lists_runs(source):
        return _listed_runs(source)
    try:
        if ids and (is_lone_file or (is_alone and is_store(source))):
            return pl.concat(classify(source, job=each, **options).to_frame() for each in dict.fromkeys(ids))
        return characterize(source, **options) if is_alone else classify(source, **options).to_frame()
    except JobTableError:
        return load_job_table(source)


def _is_wanted(name: str) -> bool:
    return spelling(name) in RUNS


def _lists_runs(source: Any) -> bool:
    """Tell whether a source has a row for each run. A whole job table in a file has a reader of its own."""
    try:
        cells = read_cells(source, _is_wanted, most_lines=100)
    except TelemetryError:  # the readers of samples know more formats, and more causes
        return False
    names = set(map(spelling, cells.frame.columns))
    return {"gpus", "duration_s"} <= names and not (cells.path and "attribution" in names)


def _listed_runs(source: Any) -> pl.DataFrame:
    cells = read_cells(source, _is_wanted)
    if cells.ragged:
        raise TelemetryError("this line does not fit the header.", "Correct or delete it.", cells.path, cells.ragged[0])
    runs = pl.DataFrame({spelling(column.name): column for column in cells.frame if _is_wanted(column.name)})
    runs = runs.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
    runs = runs.filter(pl.any_horizontal(pl.all().is_not_null()))
    spelled_out = (column for column in runs if column.dtype == pl.String and RUNS[column.name].is_numeric())
    return runs.with_columns(
        read_numbers(column, {}, decimal_comma=cells.decimal_comma)[0].alias(column.name) for column in spelled_out
    )


def _as_runs(jobs: pl.DataFrame) -> pl.DataFrame:
    try:
        return conform(jobs, RUNS)
    except pl.exceptions.PolarsError as error:
        cause = f"these are not rows of a job table: {str(error).splitlines()[0]}."
        raise TelemetryError(cause, "Give gpus and duration_s as numbers.") from error
