"""What to write to a user or to an account."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure, percent, printable
from gputelemetry.fleet import change
from gputelemetry.report.meanings import FINDINGS

_NOTABLE_SHARE = 0.05
Row = dict[str, Any]


def with_tickets(ranking: pl.DataFrame, summaries: pl.DataFrame, who: str, when: str) -> pl.DataFrame:
    """Add to a ranking of users or accounts each one's `evidence`, and a text that can be pasted into a `ticket`."""
    rows = summaries.join(ranking, on=who, how="semi", maintain_order="left").to_dicts()
    return ranking.with_columns(
        evidence=pl.Series([example(row["causes"][0]) for row in rows], dtype=pl.String),
        ticket=pl.Series([ticket(row, who, when) for row in rows], dtype=pl.String),
    )


def ticket(row: Row, who: str, when: str) -> str:
    """Write the text for one row of a study's `summaries`. `when` is as in " in March 2026", or empty."""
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
    """Word one row of a study's table of changes."""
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
    return " ".join(plural.get(word, word) for word in FINDINGS.get(finding, finding).split())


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
