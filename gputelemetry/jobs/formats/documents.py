"""JSON: Slurm's, NERSC's, or plain rows. Several documents can follow one another, as in JSON lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

import polars as pl

from gputelemetry.core import limits
from gputelemetry.files.source import Source, decode
from gputelemetry.jobs.context import Authority, NotJobRecordsError, RecordsContext, fields_of
from gputelemetry.jobs.formats import headers, nersc, slurm_json
from gputelemetry.jobs.formats.json_values import text_of

_BLANKS = re.compile(r"[\s,\ufeff\x1a]*")


def sniff(source: Source) -> bool:
    return bool(re.match(rb'\s*(\{\s*["}]|\[\s*[\[\]{])', source.head))


def read(source: Source, context: RecordsContext) -> Iterator[pl.DataFrame]:
    jobs = [job for document in _documents(source, context) for job in _jobs_in(document, context)]
    if any(map(slurm_json.is_job, jobs)):
        yield slurm_json.fields(jobs, context)
    elif jobs and all(map(nersc.is_side_document, jobs)):
        context.authority = Authority.SIDE_FILE
        yield nersc.side_fields(jobs)
    elif jobs:
        yield _table(jobs, context)


def _documents(source: Source, context: RecordsContext) -> Iterator[Any]:
    content = source.read_all(limits.JSON_DOCUMENT_BYTES)
    if content is None:
        cause = f"this JSON is larger than the limit of {limits.JSON_DOCUMENT_BYTES // 2**20} MiB."
        raise context.error(cause, "Export shorter periods and give them all, or use sacct -P, which has no limit.")
    text, at = decode(content), 0
    del content
    decoder = json.JSONDecoder(object_hook=slurm_json.without_bulk, strict=False)
    while (blanks := _BLANKS.match(text, at)) and (at := blanks.end()) < len(text):
        try:
            document, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            is_cut = error.pos >= len(text.rstrip()) - 8 or error.msg.startswith("Unterminated")
            cause = "the JSON is cut short." if is_cut else f"not valid JSON: {error.msg.lower()}."
            raise context.error(cause, "Export or copy the file again.", error.lineno) from error
        except (ValueError, RecursionError) as error:
            cause = "this JSON is nested too deep, or has an endless number."
            raise context.error(cause, "Check that this is the right file.") from error
        yield document


def _jobs_in(document: Any, context: RecordsContext) -> list[dict[str, Any]]:
    jobs = document
    if isinstance(document, dict):
        slurm_json.note_errors(document, context)
        jobs = document.get("jobs", document.get("data", [document]))
    if not isinstance(jobs, list) or not all(isinstance(job, dict) for job in jobs):
        cure = 'Give the output of sacct --json, or an array of rows such as {"job_id": 7, "start": ...}.'
        raise NotJobRecordsError("this JSON is not a list of jobs.", cure, context.name)
    return jobs


def _table(jobs: list[dict[str, Any]], context: RecordsContext) -> pl.DataFrame:
    names = list(dict.fromkeys(name for job in jobs for name in job))[: limits.COLUMNS]
    known = headers.positions(names).values()
    rows = {number: {str(at): text_of(job.get(names[at])) for at in known} for number, job in enumerate(jobs, 1)}
    cells = fields_of(rows)
    return headers.as_fields(names, {at: cells[str(at)] for at in known}, cells["line"], context, None)
