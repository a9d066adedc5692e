"""JSON: Slurm's, NERSC's, or plain rows. Several documents can follow one another, as in JSON lines."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from gputelemetry.core import limits
from gputelemetry.files.json_text import are_rows, documents, json_head, keys_of, read_json, text_of
from gputelemetry.files.source import Source
from gputelemetry.records.context import Authority, NotJobRecordsError, RecordsContext
from gputelemetry.records.formats import headers, nersc, slurm_json

_TOO_LARGE = "Export shorter periods and give them all, or use sacct -P, which has no limit."


def sniff(source: Source) -> bool:
    return bool(json_head(source))


def read(source: Source, context: RecordsContext) -> Iterator[pl.DataFrame]:
    found = documents(read_json(source, _TOO_LARGE), context.name, slurm_json.without_bulk)
    jobs = [job for document in found for job in _jobs_in(document, context)]
    if any(map(slurm_json.is_job, jobs)):
        yield slurm_json.fields(jobs, context)
    elif jobs and all(map(nersc.is_side_document, jobs)):
        context.authority = Authority.SIDE_FILE
        yield nersc.side_fields(jobs)
    elif jobs:
        yield _table(jobs, context)


def _jobs_in(document: Any, context: RecordsContext) -> list[dict[str, Any]]:
    jobs = document
    if isinstance(document, dict):
        slurm_json.note_errors(document, context)
        jobs = document.get("jobs", document.get("data", [document]))
    if not are_rows(jobs):
        cure = 'Give the output of sacct --json, or an array of rows such as {"job_id": 7, "start": ...}.'
        raise NotJobRecordsError("this JSON is not a list of jobs.", cure, context.name)
    return list(jobs)


def _table(jobs: list[dict[str, Any]], context: RecordsContext) -> pl.DataFrame:
    names = keys_of(jobs)[: limits.COLUMNS]
    known = headers.positions(names).values()
    rows = {number: {at: text_of(job.get(names[at])) for at in known} for number, job in enumerate(jobs, 1)}
    return headers.rows_as_fields(names, rows, context, None)
