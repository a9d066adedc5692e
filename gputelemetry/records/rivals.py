"""Rival records: those of one run that one file gives to different users.

sacct escapes nothing, so what follows a line break in a job's name can pass for a record. It can stand before or
after the true one, and nothing tells which is which, so both are kept.
"""

from collections.abc import Sequence

import polars as pl

from gputelemetry.core.errors import place, quoted
from gputelemetry.records.batches import Packed
from gputelemetry.records.context import Authority, RecordsContext

_MOST_NAMED = 10
_CURE = (
    "A line break in a job's name can forge a record, so all were kept, each as an attempt. To settle it, export"
    " that job without JobName (sacct -j), and give that file alone."
)


def with_rivals_apart(rows: pl.DataFrame) -> pl.DataFrame:
    """Give each user's records of a contested `run` a run of their own, and that user as `rival`; null elsewhere.

    A later file of the accounting that has no job names settles the contest, since nothing in it can be forged.
    """
    user = pl.col("user")
    is_contested = (user.min() != user.max()).over("run", "file")
    rows = rows.with_columns(contested_in=pl.when(is_contested).then("file"))
    if not rows["contested_in"].count():
        return rows.drop("contested_in").with_columns(rival=pl.lit(None, pl.String))
    last_contest = pl.col("contested_in")
    is_proof = (pl.col("file") > last_contest) & pl.col("name").is_null() & user.is_not_null()
    is_proof &= pl.col("authority") == int(Authority.ACCOUNTING)
    return (
        rows.with_columns(last_contest.max().over("run"))
        .sort("run", "export", "row")
        .with_columns(owner=pl.when(is_proof).then(user).drop_nulls().last().over("run"))
        .remove(user != pl.col("owner"))
        .with_columns(
            rival=pl.when(last_contest.is_not_null(), pl.col("owner").is_null()).then(
                user.fill_null(user.drop_nulls().first().over("run"))
            )
        )
        .with_columns(run=pl.struct("run", "rival").rank("dense"))
        .drop("contested_in", "owner")
    )


def are_rivals(runs: pl.DataFrame) -> pl.Series:
    """Tell which runs, in order of start, overlap an attempt of the same job that has another user."""
    user, start = pl.col("user"), pl.col("start")
    overlaps = (start < pl.col("end").shift()).fill_null(True) | (start == start.shift())
    contests = ((pl.col("attempt") > 1) & overlaps & (user != user.shift())).fill_null(False)
    # Few jobs have several attempts, and a window over all the others is slow.
    repeated = pl.col("job_id").is_in(runs.filter(pl.col("attempt") > 1)["job_id"].implode())
    rows = runs.select("cluster", "job_id", "attempt", "user", "start", "end").with_row_index().filter(repeated)
    rivals = rows.filter((contests | contests.shift(-1, fill_value=False)).over("cluster", "job_id"))
    return pl.repeat(False, runs.height, eager=True).scatter(rivals["index"], True)


def note_rivals(runs: pl.DataFrame, tables: Sequence[tuple[Packed, RecordsContext]]) -> None:
    """Name the jobs that have rival records, with their users and the lines of the `tables` that tell of them."""
    contested = runs.filter(are_rivals(runs)).group_by("job_id", maintain_order=True)
    disputes = contested.agg(pl.col("user").unique().sort())
    if disputes.is_empty():
        return
    ids, named = pl.col("^jobid(raw)?$"), disputes.head(_MOST_NAMED)
    lines = [
        (fields.table().filter(pl.any_horizontal(ids.is_in(named["job_id"].implode()))), own) for fields, own in tables
    ]
    for job_id, users in named.rows():
        places = [
            place(*context.where(line))
            for fields, context in lines
            for line in fields.filter(pl.any_horizontal(ids == job_id))["line"].head(_MOST_NAMED)
        ]
        users_named = " and to ".join(map(quoted, users[:_MOST_NAMED]))
        tables[0][1].tally.note(
            f"{', '.join(places[:_MOST_NAMED])}: job {quoted(job_id)} is given to {users_named}. {_CURE}"
        )
    if others := disputes["job_id"][_MOST_NAMED:].to_list():
        tables[0][1].tally.note(f"{len(others):,} more jobs have rival records: {quoted(', '.join(others), 500)}.")
