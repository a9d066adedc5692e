"""NERSC's job records: the export of its Iris portal, and the side file beside each job's Parquet file."""

import re
from pathlib import Path
from typing import Any

import polars as pl

from gputelemetry.core.errors import TelemetryError
from gputelemetry.files.json_text import items, member, text_of
from gputelemetry.files.paths import COMPRESSED
from gputelemetry.files.source import Source
from gputelemetry.records.context import RecordsContext, fields_of

_GPUS_PER_NODE = 4
_CPUS_PER_GPU = 32
_IRIS_COUNTS = ("nnodes", "cpusused")
_SIDE_SUFFIX = re.compile(rf"\.json{COMPRESSED}")
_SIDE_KEYS = (rb'"jobid"\s*:', rb'"entries"\s*:\s*\[')


def is_iris(fields: pl.DataFrame) -> bool:
    has = set(fields.columns)
    return has >= {"cpusused", "nnodes", "qos", "start", "end"} and not has & {"alloctres", "gpucount"}


def with_perlmutter_gpus(fields: pl.DataFrame, context: RecordsContext) -> pl.DataFrame:
    """Add the GPU count that Iris lacks.

    Under a GPU QOS a job has whole nodes, or on a shared one a GPU per 32 CPUs.
    """
    context.zone_cure = "Iris shows Pacific time: give --tz America/Los_Angeles."
    nodes, cpus = (pl.col(name).str.replace(r"[.,]0?$", "").cast(pl.Int32, strict=False) for name in _IRIS_COUNTS)
    qos = pl.col("qos").str.to_lowercase()
    share = (cpus / _CPUS_PER_GPU).ceil().cast(pl.Int64)
    gpus = pl.when(qos.str.contains("shared")).then(share).otherwise(nodes.cast(pl.Int64) * _GPUS_PER_NODE)
    count = pl.when(qos.str.starts_with("gpu")).then(gpus).otherwise(0)
    return fields.with_columns(gpucount=count.cast(pl.String).fill_null("unreadable"))


def is_side_file(path: Path) -> bool:
    """Tell whether a file is a job's side file. Only the start of a file that is named `*.json` is read."""
    if not _SIDE_SUFFIX.search(path.name) or not path.is_file():
        return False
    try:
        with Source(path) as source:
            return source.head.lstrip().startswith(b"{") and all(re.search(key, source.head) for key in _SIDE_KEYS)
    except TelemetryError:
        return False


def side_file_of(path: Path) -> Path | None:
    """Find the side file of a telemetry file, if it has one: `<jobid>_<user>.json` beside `<jobid>_<user>.pq`."""
    stem = re.sub(rf"\.\w+{COMPRESSED}", "", path.name)
    side = path.parent / f"{stem}.json"
    return side if side != path and is_side_file(side) else None


def is_side_document(document: dict[str, Any]) -> bool:
    return "jobid" in document and isinstance(document.get("entries"), list)


def side_fields(documents: list[dict[str, Any]]) -> pl.DataFrame:
    """Give a row of fields for each entry of some side files. A job without entries gets one that never ran."""
    rows = [
        {
            "jobid": text_of(document["jobid"]),
            "user": text_of(document.get("userid")),
            "nodelist": text_of(member(entry, "nodelist")),
            "start": text_of(member(entry, "start_ts")),
            "end": text_of(member(entry, "end_ts")),
        }
        for document in documents
        for entry in items(document["entries"]) or [None]
    ]
    return fields_of(dict(enumerate(rows, 1)))
