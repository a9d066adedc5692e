"""Whom to talk to, and what to write to them."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure, percent, printable
from gputelemetry.diagnosis.rule import at_stake
from gputelemetry.fleet import change
from gputelemetry.fleet.accounting import SUMMARIES, each_finding
from gputelemetry.fleet.workload import having, totals

_MOST_CAUSES = 3
_NOTABLE_SHARE = 0.05
Row = dict[str, Any]


def summaries(jobs: pl.DataFrame, who: str, changes: pl.DataFrame | None) -> pl.DataFrame:
    """Each user or account: its totals, its largest `causes` with an example, and its row of `changes`."""
    jobs = having(jobs, who, f"a record that names its {who}")
    jobs = jobs.with_columns(recoverable_gpu_hours=at_stake("job"), hours_held_up=at_stake("hardware"))
    table = jobs.group_by(who).agg(
        *totals(),
        pl.col("recoverable_gpu_hours", "hours_held_up", "hours_busy", "hours_unobserved").sum(),
        cut_jobs=(pl.col("share") < 1).sum(),
    )
    advice = each_finding(jobs).filter(pl.col("about") == "job").with_columns(pl.col("gpu_hours").fill_null(0))
    causes = (
        advice.sort("gpu_hours", "job_id", descending=True)
        .group_by(who, "id")
        .agg(pl.col("gpu_hours").sum(), pl.col("job_id", "name", "evidence", "advice").first(), jobs=pl.len())
        .sort("gpu_hours", "jobs", "id", descending=True)
        .group_by(who)
        .agg(causes=pl.struct(pl.exclude(who)).head(_MOST_CAUSES))
    )
    table = table.join(causes, on=who, how="left")
    if changes is not None:
        own = changes.filter(level=who).select(pl.col("name").alias(who), change=pl.struct(pl.all()))
        table = table.join(own, on=who, how="left")
    return table.sort("recoverable_gpu_hours", who, descending=[True, False])


def ranking(summaries: pl.DataFrame, who: str, when: str) -> pl.DataFrame:
    """Those with recoverable GPU-hours, each with a message that can be pasted into a ticket."""
    table = summaries.filter(pl.col("recoverable_gpu_hours") > 0)
    rows = table.to_dicts()
    return table.select(who, "jobs", "gpu_hours", "recoverable_gpu_hours").with_columns(
        recoverable_share=pl.col("recoverable_gpu_hours") / pl.col("gpu_hours"),
        main_finding=pl.Series([row["causes"][0]["id"] for row in rows], dtype=pl.String),
        evidence=pl.Series([example(row["causes"][0]) for row in rows], dtype=pl.String),
        ticket=pl.Series([ticket(row, who, when) for row in rows], dtype=pl.String),
    )


def ticket(row: Row, who: str, when: str) -> str:
    """`row` is one of the `summaries`, and `when` is as in " in March 2026", or empty."""
    name = printable(row[who])
    whose = "Your GPU jobs" if who == "user" else f"The GPU jobs of {name}"
    paragraphs = [f"Subject: {whose}{when}", f"Hello {name}," if who == "user" else "Hello,"]
    paragraphs.append(" ".join([use(row, when, "your" if who == "user" else "your project's"), *outlook(row)]))
    if "change" in row and row["change"]["verdict"] in (change.IMPROVED, change.WORSE):
        paragraphs.append(progress(row["change"]))
    for cause in row["causes"] or []:
        paragraphs.append(f"* {heading(cause)}\n  {example(cause)}\n  To try: {cause['advice']}")
    if notes := " ".join(caveats(row)):
        paragraphs.append(notes)
    if row["causes"]:
        paragraphs.append("If your work has to run this way, or you would like a hand with it, just reply.")
    return "\n\n".join(paragraphs) + "\n"


def use(row: Row, when: str, whose: str = "your") -> str:
    opening = f"{when.strip()}, {whose}" if when else whose
    held = f"{opening[0].upper()}{opening[1:]} {counted(row['jobs'], 'job')} held {figure(row['gpu_hours'])} GPU-hours."
    if (observed := row["gpu_hours"] - row["hours_unobserved"]) <= _NOTABLE_SHARE * row["gpu_hours"]:
        return held
    time, hours = ("the time that we observed", observed) if _is_partly_seen(row) else ("that time", row["gpu_hours"])
    return f"{held} The GPUs were busy for {percent(row['hours_busy'] / hours)} of {time}."


def outlook(row: Row) -> Iterator[str]:
    if hours := row["recoverable_gpu_hours"]:
        yield f"Up to {figure(hours)} GPU-hours ({percent(hours / row['gpu_hours'])}) could be put to better use."
    elif row["causes"]:
        yield "We have no hours to win back, but this may be worth a look."
    elif row["hours_unobserved"] < 0.5 * row["gpu_hours"]:
        yield "We have nothing to suggest."


def progress(row: Row) -> str:
    """`row` is one of the table of changes."""
    if row["verdict"] == change.TOO_FEW:
        return f"There are too few jobs to tell: it takes {change.FEWEST_JOBS} well-observed ones in each period."
    openings = {change.IMPROVED: "That is better than", change.WORSE: "That is worse than"}
    return (
        f"{openings.get(row['verdict'], 'There is no clear change from')} before: in newly started jobs, the share of"
        " GPU time that did useful work"
        f" went from {percent(row['useful_share_before'])} to {percent(row['useful_share'])}."
    )


def heading(cause: Row) -> str:
    hours = f" ({figure(cause['gpu_hours'])} GPU-hours at stake)" if cause["gpu_hours"] else ""
    jobs = "One job" if cause["jobs"] == 1 else counted(cause["jobs"], "job")
    return f"{jobs} {what_jobs_did(cause['id'], cause['jobs'])}{hours}."


def what_jobs_did(finding: str, count: int) -> str:
    """
    >>> what_jobs_did("imbalanced", 2), what_jobs_did("slow_start", 2)
    ('loaded their GPUs unevenly', 'were slow to start')
    """
    plural = {"its": "their", "it": "they", "was": "were", "has": "have"} if count != 1 else {}
    return " ".join(plural.get(word, word) for word in SUMMARIES.get(finding, finding).split())


def example(cause: Row) -> str:
    name = f" ({cause['name']})" if cause["name"] else ""
    return printable(f"Job {cause['job_id']}{name}: {cause['evidence']}")


def caveats(row: Row) -> Iterator[str]:
    if row["hours_held_up"]:
        yield (
            f"A slow GPU cost these jobs {figure(row['hours_held_up'])} GPU-hours. That is ours to mend, and is not"
            " counted against you."
        )
    if _is_partly_seen(row):
        yield f"We have no usable readings for {figure(row['hours_unobserved'])} GPU-hours, and do not judge them."
    if row["cut_jobs"]:
        yield f"{counted(row['cut_jobs'], 'job')} also ran outside this period; only the time within it is counted."


def _is_partly_seen(row: Row) -> bool:
    return bool(row["hours_unobserved"] > _NOTABLE_SHARE * row["gpu_hours"])
