"""The jobs of `sacct --json`, `squeue --json` and `scontrol --json`, from Slurm 21.08 on."""

from typing import Any

import polars as pl

from gputelemetry.core.errors import quoted
from gputelemetry.files.json_text import items, member, text_of
from gputelemetry.records import hostlist
from gputelemetry.records.context import STEP, Authority, RecordsContext
from gputelemetry.records.formats.controller import add_gres, as_accounted, job_id

_SHARED = {"jobidraw": "job_id", "jobname": "name", "nodelist": "nodes"} | {
    name: name for name in ("cluster", "account", "partition", "qos")
}
_ACCOUNTING = _SHARED | {
    "user": "user",
    "constraints": "constraints",
    "start": "time.start",
    "end": "time.end",
    "elapsedraw": "time.elapsed",
}
_CONTROLLER = _SHARED | {
    "user": "user_name",
    "constraints": "features",
    "start": "start_time",
    "end": "end_time",
    "alloctres": "tres_alloc_str",
    "restarts": "restart_cnt",
    "submitted": "submit_time",
    "resized": "resize_time",
}
_ID_PARTS = ("job_id", "array.job_id", "array.task_id", "het.job_id", "het.job_offset")
_UNSET = str(2**32 - 2)  # Slurm's NO_VAL, which some releases print


def without_bulk(members: dict[str, Any]) -> dict[str, Any]:
    """Replace a job's steps by their number as the JSON is parsed, since they are most of an export."""
    if isinstance(steps := members.get("steps"), list):
        members["steps"] = len(steps)
    return members


def is_job(job: dict[str, Any]) -> bool:
    return _is_from_sacct(job) or ("job_state" in job and bool(job.keys() & {"gres_detail", "tres_alloc_str"}))


def note_errors(document: dict[str, Any], context: RecordsContext) -> None:
    for error in items(document.get("errors"))[:1]:
        words = text_of(member(error, "description") or member(error, "error") or error)
        context.note(f"Slurm reported an error, so jobs may be missing: {quoted(words, 200)}.")


def fields(jobs: list[dict[str, Any]], context: RecordsContext) -> pl.DataFrame:
    if not any(map(_is_from_sacct, jobs)):
        context.authority = Authority.CONTROLLER
    context.skip_lines(STEP, sum(steps for job in jobs if type(steps := job.get("steps")) is int and steps > 0), 1)
    return context.converted(
        enumerate(jobs, 1), lambda job: (_from_sacct if _is_from_sacct(job) else _from_controller)(job)
    )


def _is_from_sacct(job: dict[str, Any]) -> bool:
    return isinstance(job.get("time"), dict)


def _text(job: dict[str, Any], path: str) -> str | None:
    text = text_of(member(job, *path.split(".")))
    return None if text == _UNSET else text


def _from_sacct(job: dict[str, Any]) -> dict[str, str | None]:
    gres = [entry for entry in items(member(job, "tres", "allocated")) if member(entry, "type") == "gres"]
    return {
        "jobid": job_id(*(_text(job, path) for path in _ID_PARTS)),
        "state": _state(member(job, "state", "current")),
        "alloctres": ",".join(f"gres/{_text(entry, 'name')}={_text(entry, 'count')}" for entry in gres),
        **{field: _text(job, path) for field, path in _ACCOUNTING.items()},
    }


def _from_controller(job: dict[str, Any]) -> dict[str, str | None]:
    row = {
        "jobid": job_id(*(_text(job, path.replace(".", "_")) for path in _ID_PARTS)),
        "state": _state(job.get("job_state")),
        **{field: _text(job, path) for field, path in _CONTROLLER.items()},
    }
    details = [text_of(detail) or "" for detail in items(job.get("gres_detail"))]
    nodes = row["nodelist"]
    hosts = hostlist.expand(nodes) if details and nodes and hostlist.count(nodes) == len(details) else []
    # The details name no node, so they say nothing unless there is one for each.
    return as_accounted(add_gres(row, zip(hosts, details, strict=True) if len(hosts) == len(details) else []))


def _state(state: Any) -> str | None:
    """Give a job's state. From Slurm 23.11 on it comes as a list: the state, and then its flags."""
    return next(map(text_of, items(state)), None)
