"""`anonymize`: a job table that is fit to hand to outsiders."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import polars as pl

from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.errors import TelemetryWarning, warn
from gputelemetry.core.tally import counted
from gputelemetry.files.paths import PathLike
from gputelemetry.fleet.blur import blurred_jobs, without_own_ids
from gputelemetry.fleet.job_table import read_job_table
from gputelemetry.fleet.pseudonyms import Pseudonyms


def anonymize(table: Any, *, key_file: PathLike | None = None) -> pl.DataFrame:
    """Make a job table fit to hand to outsiders. It has the same columns, and `study` still takes it.

    Ids, clusters, users, accounts, job names, partitions, QOS and nodes become pseudonyms. Times are widened to whole
    days in UTC. Each job's length is rounded to two digits, and its hours and energy with it; measurements are rounded
    to three. Of your own columns, only truth values and those that `extra` made stay.

    Args:
        table: A job table, as a frame or a file.
        key_file: A file with a secret of at least 32 characters, which gives the same pseudonyms every time. Without
            it they are new each time.

    >>> jobs = gt.characterize(gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt"))  # simulated
    >>> shared = gt.anonymize(jobs)
    >>> shared["user"][0][:5], str(shared["start"][0]), shared["user"].n_unique() == jobs["user"].n_unique()
    ('user-', '2026-03-01 00:00:00+00:00', True)
    """
    check_arguments(anonymize, locals())
    return _anonymized(table, Pseudonyms(key_file))


def anonymizing(
    make_table: Callable[..., pl.DataFrame], *, anonymize: bool, key_file: PathLike | None
) -> Callable[..., pl.DataFrame]:
    """Make a function anonymize its job table, if either option asks for that. A bad key is refused before the work."""
    if not anonymize and key_file is None:
        return make_table
    pseudonyms, quietly = Pseudonyms(key_file), notes_withheld()(make_table)
    return lambda *arguments, **keywords: _anonymized(quietly(*arguments, **keywords), pseudonyms)


def _anonymized(table: Any, pseudonyms: Pseudonyms) -> pl.DataFrame:
    jobs = without_own_ids(read_job_table(table))
    return blurred_jobs(pseudonyms.with_ids_replaced(pseudonyms.with_names_replaced(jobs)))


@contextmanager
def notes_withheld() -> Iterator[None]:
    """Count the notes on the input instead of giving them: they name jobs, nodes and files, and notebooks keep them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TelemetryWarning)
        yield
    if count := sum(issubclass(each.category, TelemetryWarning) for each in caught):
        warn(f"{counted(count, 'note')} withheld, since they can name jobs. To read them, run without anonymizing.")
    for other in (each for each in caught if not issubclass(each.category, TelemetryWarning)):
        warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
