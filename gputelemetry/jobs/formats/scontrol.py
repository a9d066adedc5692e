"""`scontrol -d show job`, also with `-o`, and any number of such dumps one after another."""

import re
from collections.abc import Iterator

import polars as pl

from gputelemetry.files.source import Source
from gputelemetry.jobs.context import Authority, RecordsContext
from gputelemetry.jobs.formats.controller import add_gres, job_id, without_forecast

_START = re.compile(r"\s*JobId=\d+ (?:\w+=\S+ )*?(?:Job)?Name=")
_AFTER_NAME = re.compile(r"\s(?=UserId=\S*\(\d+\))")
_BETWEEN_PAIRS = re.compile(r"\s(?=[A-Z][\w:/]*+=)")
_NODE_DETAIL = re.compile(r"\sNodes=(\S+) CPU_IDs=\S* Mem=\S* GRES(?:_IDX)?=(\S*)")
_FIELDS = {
    "account": "Account",
    "qos": "QOS",
    "partition": "Partition",
    "state": "JobState",
    "start": "StartTime",
    "end": "EndTime",
    "elapsed": "RunTime",
    "nodelist": "NodeList",
    "constraints": "Features",
}


def sniff(source: Source) -> bool:
    return any(_START.match(line) for line in source.head_lines(2000))


def read(source: Source, context: RecordsContext) -> Iterator[pl.DataFrame]:
    context.authority = Authority.CONTROLLER
    yield context.converted(_records(source), _row)


def _records(source: Source) -> Iterator[tuple[int, str]]:
    first, record = 0, list[str]()
    for number, text in source.lines():
        if _START.match(text):
            if record:
                yield first, "\n".join(record)
            first, record = number, []
        if first:
            record.append(text)
    if record:
        yield first, "\n".join(record)


def _row(text: str) -> dict[str, str | None]:
    # The name is the user's own text, and may look like anything that follows it.
    ids, _, rest = text.partition("Name=")
    name, *after = _AFTER_NAME.split(rest, maxsplit=1)
    body = after[0] if after else ""
    pairs: dict[str, str] = {}
    for pair in _BETWEEN_PAIRS.split(f"{ids.removesuffix('Job').strip()} {body}"):
        key, _, value = pair.partition("=")
        pairs.setdefault(key, "" if value.startswith("(null)") else value.partition("\n")[0].strip())
    tres = pairs.get("AllocTRES", pairs.get("TRES"))
    if tres is None or "NodeList" not in pairs or not re.search(r"TRES=\S*\s+\S", body):
        raise ValueError("the record is cut short")
    row = {
        "jobid": job_id(*map(pairs.get, ("JobId", "ArrayJobId", "ArrayTaskId", "HetJobId", "HetJobOffset"))),
        "jobidraw": pairs["JobId"],
        "jobname": name.strip(),
        "user": pairs["UserId"].partition("(")[0],
        "alloctres": tres,
        **{field: pairs.get(key) for field, key in _FIELDS.items()},
    }
    return without_forecast(add_gres(row, _NODE_DETAIL.findall(body)))
