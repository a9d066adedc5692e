"""Whose jobs a report is about, and which application each job is of."""

from collections.abc import Mapping, Sequence

import polars as pl

from gputelemetry.core.errors import TelemetryError, quoted, warn

Selection = Mapping[str, Sequence[str]]  # the wanted values of user, account, partition or qos

_RUN_WORDS = "run|job|task|seed|trial|rep|step|part|try|r|v"
_RUN_NUMBER = rf"(?i)(?:^|[-_.: #]+(?:(?:{_RUN_WORDS})[-_.= ]?)?)\d+(?:T\d+)?"
LAST_DIGITS = r"\d+(\.\pL+)?$"
UNNAMED = "unnamed"
_FEWEST_RUNS = 3
_MOST_LISTED = 12


def is_selected(selection: Selection) -> pl.Expr:
    return pl.all_horizontal(True, *(pl.col(column).is_in(list(names)) for column, names in selection.items()))


def check_selection(jobs: pl.DataFrame, selection: Selection, when: str) -> None:
    """Refuse a selection of no job. `when` ends a sentence."""
    for column, names in selection.items():
        known = jobs[column].drop_nulls().unique().sort()
        if not (unknown := [name for name in names if name not in known]):
            continue
        cause = f"no job of the {column} {' or '.join(map(quoted, unknown))} ran{when}."
        if len(unknown) < len(names):
            warn(cause)
        elif known.is_empty():
            raise TelemetryError(f"no job's record names its {column}.", "Ingest job records that have that field.")
        elif column == "user" or len(known) > _MOST_LISTED:
            raise TelemetryError(cause, "Spell the name as the job records do, or choose another period.")
        else:
            raise TelemetryError(cause, f"There are {', '.join(map(quoted, known))}.")
    if jobs.filter(is_selected(selection)).is_empty():
        raise TelemetryError(f"no job with that {' and that '.join(selection)} ran{when}.", "Leave one of them out.")


def applications(names: pl.Series) -> pl.Series:
    """Strip job names of their run numbers. Digits at the end of a word are one only if at least three differ.

    >>> applications(pl.Series(["md_run_17", "md-2026-03-01.sh", "gpt2", "sim1", "sim2", "sim3", "42"])).to_list()
    ['md', 'md.sh', 'gpt2', 'sim', 'sim', 'sim', 'unnamed']
    """
    stem = pl.col("name").str.replace(LAST_DIGITS, "$1")
    application = pl.when(pl.col("name").n_unique().over(stem) >= _FEWEST_RUNS).then(stem).otherwise("name")
    application = pl.when(application.str.contains(r"\pL").not_()).then(pl.lit(UNNAMED)).otherwise(application)
    distinct = names.unique()
    return names.replace(distinct, without_run_numbers(distinct).to_frame("name").select(application).to_series())


def without_run_numbers(names: pl.Series) -> pl.Series:
    """Take out of job names the numbers that stand apart from their words."""
    for _ in range(3):  # numbers that follow each other share a separator, so one pass takes only every other
        names = names.str.replace_all(f"{_RUN_NUMBER}([-_.: ]|$)", "$1")
    return names.str.strip_chars("-_.: ")
