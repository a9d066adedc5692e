"""`scaling`: runs of one program on several GPU counts."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

import polars as pl

from gputelemetry.api.analysis import characterize, classify
from gputelemetry.api.profile import JobProfile
from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.errors import JobTableError, TelemetryError, TelemetryWarning, quoted, warn
from gputelemetry.core.schema import conform
from gputelemetry.core.settings import Settings
from gputelemetry.core.tally import counted
from gputelemetry.files.frames import is_frame
from gputelemetry.files.numbers import read_numbers
from gputelemetry.files.paths import PathLike
from gputelemetry.files.small_table import read_cells
from gputelemetry.files.spelling import spelling
from gputelemetry.fleet.job_table import load_job_table
from gputelemetry.readers.inputs import find_inputs
from gputelemetry.readers.options import ReadKeywords, ReadOptions, shows_read_options
from gputelemetry.store.state.manifest import is_store
from gputelemetry.whatif.scaling import GAPS_BELOW, RUNS, check_runs, finished_runs, scaling_table
from gputelemetry.whatif.working_time import working_s_of_rows, working_s_of_samples

_Finder = Callable[[dict[str, Any]], JobProfile]  # from a run's row to the job itself
_SUMMARY_LABEL = r"(?i)^\W*((grand |sub-?)?totals?|sum|average|mean)\W*$"
_SUM_SLACK = 0.005  # a spreadsheet adds up the numbers as they are, but writes them rounded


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

    Runs are judged by their working time, without start-up and tail, if that can be told for all of them. Runs that
    failed or still run are left out, with a `TelemetryWarning`.

    Args:
        runs: A list of traces or of `JobProfile`s; a folder or a pattern with a trace for each run; or rows of a job
            table, as a frame or a file, which need only `gpus` and `duration_s`, and may have `working_s` and `state`.
        min_efficiency: The least efficiency, from 0 to 1, at which a count can be recommended.
        job: Which jobs are the runs, where a store, a table or a folder holds others too.
        method: "default", "paper", or a `Settings`.
        site: A TOML file that overrides settings.
        **keywords: The reading options.

    Returns:
        A row for each run, from the fewest GPUs: `gpus`, `duration_s`, `speedup` over the first row, `efficiency` (the
        speed-up over the growth in GPUs), `energy_j`, `limiter`, and `recommended`, which is true for the largest count
        that has `min_efficiency`. `working_s`, `working_speedup` and `working_efficiency` are the same of the working
        time, or null. `gt.plot.scaling` draws it.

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
    found = [_jobs_in(each, len(sources) == 1, ids, options) for each in sources]
    table = pl.concat([RUNS.to_frame(), *(_as_runs(jobs) for jobs, _ in found)])
    table = table.with_columns(finder=pl.Series([at for at, (jobs, _) in enumerate(found) for _ in range(len(jobs))]))
    if ids is not None:
        if missing := [each for each in ids if each not in table["job_id"]]:
            raise TelemetryError(f"the runs have no job {quoted(missing[0])}.", "Check the id.")
        table = table.filter(pl.col("job_id").is_in(ids))
    table, notes = finished_runs(table)
    for note in notes:
        warn(note)
    check_runs(table)
    rows = table.with_columns(working_s=pl.coalesce("working_s", working_s_of_rows())).to_dicts()
    table = table.with_columns(
        working_s=pl.Series([_working_s(found[run["finder"]][1], run) for run in rows], dtype=pl.Float64)
    )
    table, notes = scaling_table(table, min_efficiency)
    for note in notes:
        warn(note)
    return table


def _jobs_in(
    source: Any, is_alone: bool, ids: list[str] | None, options: dict[str, Any]
) -> tuple[pl.DataFrame, _Finder | None]:
    """Give the runs in one source, and the way to their samples if it has any.

    Among several sources, each is one run. A source that is alone holds them all.
    """
    is_lone_file = is_alone and isinstance(source, str | os.PathLike) and Path(source).is_file()
    if isinstance(source, Mapping):
        source = {name: source[name] for name in RUNS if name in source}
    if (is_lone_file or is_frame(source) or isinstance(source, Mapping)) and _lists_runs(source):
        return _listed_runs(source), None

    def find(run: dict[str, Any]) -> JobProfile:
        if not (is_store(source) or is_frame(source)):
            # A file that names no job is a run of its own, named after the file.
            for file in find_inputs(source):
                if file.label == run["job_id"]:
                    return classify(file.path, **options)
        return classify(source, job=run["job_id"], attempt=run["attempt"], **options)

    try:
        if isinstance(source, JobProfile) or not is_alone:
            profile = source if isinstance(source, JobProfile) else classify(source, **options)
            return profile.to_frame(), lambda _: profile
        if ids and (is_lone_file or is_store(source)):
            return pl.concat(classify(source, job=each, **options).to_frame() for each in dict.fromkeys(ids)), find
        return characterize(source, **options), find
    except JobTableError:
        return load_job_table(source), None


def _working_s(find: _Finder | None, run: dict[str, Any]) -> float | None:
    """Give a run's working time from its samples, which tell it more finely than its row; without any, from its row."""
    of_row: float | None = run["working_s"]
    if find is None:
        return of_row
    try:
        with warnings.catch_warnings(action="ignore", category=TelemetryWarning):  # reading its row has given them
            samples = find(run).samples
    except TelemetryError:  # its samples were pruned, or are not known to be its own
        return of_row
    # The first work may lie in samples that are missing.
    return working_s_of_samples(samples) if (run["coverage"] or 1) >= GAPS_BELOW else None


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
    is_filled = runs.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    spelled_out = (column for column in runs if column.dtype == pl.String and RUNS[column.name].is_numeric())
    runs = runs.with_columns(
        read_numbers(column, {}, decimal_comma=cells.decimal_comma)[0].alias(column.name) for column in spelled_out
    )
    runs = _as_runs(runs).filter(is_filled)
    is_summary = _is_summary(cells.frame.filter(is_filled), runs)
    if is_summary.any():
        warn(f"left out as a total or a mean of the others: {counted(int(is_summary.sum()), 'row')}.")
    return runs.filter(~is_summary)


def _is_summary(cells: pl.DataFrame, runs: pl.DataFrame) -> pl.Series:
    """Tell which rows are a spreadsheet's totals or means: those so labelled, and a last one that adds up the rest."""
    labels = (column.str.contains(_SUMMARY_LABEL) for column in cells if column.dtype == pl.String)
    gpus, duration = pl.col("gpus"), pl.col("duration_s")
    adds_up = ((2 * duration / duration.sum() - 1).abs() < _SUM_SLACK) & (gpus.is_null() | (2 * gpus == gpus.sum()))
    is_last_of_several = pl.int_range(1, pl.len() + 1) == pl.len().clip(3)
    return runs.select(pl.any_horizontal(adds_up & is_last_of_several, *labels).fill_null(False)).to_series()


def _as_runs(jobs: pl.DataFrame) -> pl.DataFrame:
    try:
        return conform(jobs, RUNS)
    except pl.exceptions.PolarsError as error:
        cause = f"these are not rows of a job table: {str(error).splitlines()[0]}."
        raise TelemetryError(cause, "Give gpus and duration_s as numbers.") from error
