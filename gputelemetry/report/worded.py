"""A study in words: its tables with their meanings and tickets, its headlines and its caveats."""

from dataclasses import dataclass

import polars as pl

from gputelemetry.fleet.study import Study
from gputelemetry.report import tickets
from gputelemetry.report.caveats import caveats_of
from gputelemetry.report.gpus import suspects_with_reasons
from gputelemetry.report.headlines import headlines, headlines_for_user
from gputelemetry.report.meanings import with_meanings


@dataclass(frozen=True)
class WordedStudy:
    """A `study` with its words.

    Attributes:
        tables: The study's tables, with the columns that hold text for people.
        answers: The first page's questions, each with its answer.
        caveats: What qualifies those answers.
        user: The summary of the one user whom the study is about, if it is about one.
        when: The period as it follows a verb, such as " in March 2026"; empty for all time.
    """

    study: Study
    tables: dict[str, pl.DataFrame]
    answers: dict[str, str]
    caveats: list[str]
    user: tickets.Row | None
    when: str

    def texts_for_users(self) -> dict[str, str]:
        return {row["user"]: tickets.ticket(row, "user", self.when) for row in self.study.summaries["user"].to_dicts()}


def in_words(study: Study) -> WordedStudy:
    when = "" if study.asked.is_all_time else (study.period or study.asked).when()
    tables = {name: with_meanings(name, table) for name, table in study.tables.items()}
    tables["suspect_gpus"] = suspects_with_reasons(tables["suspect_gpus"])
    for who, summaries in study.summaries.items():
        tables[f"{who}s"] = tickets.with_tickets(tables[f"{who}s"], summaries, who, when)
    user = study.summaries["user"].row(0, named=True) if len(study.selection.get("user", ())) == 1 else None
    if user:
        answers = headlines_for_user(tables, user, study.site, when)
    else:
        answers = headlines(tables, study.jobs, study.site, is_lower_bound=study.doubts.inferred_jobs > 0)
    return WordedStudy(study, tables, answers, list(caveats_of(study)), user, when)
