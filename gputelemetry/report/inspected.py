"""What `inspect` prints."""

import json
import textwrap
from datetime import UTC, datetime, timedelta
from typing import Any

import polars as pl

from gputelemetry.api.inspection import Contents, JobContents
from gputelemetry.core.schema import COUNTERS, SECOND
from gputelemetry.core.tally import counted
from gputelemetry.core.text import printable
from gputelemetry.jobs.records import runs_in
from gputelemetry.readers.context import Clock

_LABEL_WIDTH, _WIDTH = 13, 110


def as_json(found: list[Contents | JobContents]) -> str:
    return json.dumps([_facts(each) if isinstance(each, Contents) else _job_facts(each) for each in found], indent=2)


def as_text(contents: Contents | JobContents) -> str:
    return _samples_as_text(contents) if isinstance(contents, Contents) else _jobs_as_text(contents)


def _jobs_as_text(contents: JobContents) -> str:
    facts = _job_facts(contents)
    span = f"from {facts['start'][:19]} to {facts['end'][:19]} UTC".replace("T", " ", 2) if facts["start"] else None
    sections = {
        "Format": [f"{facts['format']}; give the file with --jobs"],
        "Jobs": [f"{counted(facts['jobs'], 'run')} on GPUs, {facts['running']:,} not yet ended"],
        "Named GPUs": [f"for {counted(facts['jobs_with_gpu_ids'], 'job')}; only a job on part of a node needs them"],
        "Span": [span] if span else [],
        "Set aside": contents.tally.losses() or ["nothing"],
        "Notes": [note.removeprefix(f"{contents.name}: ") for note in facts["notes"]],
    }
    return _laid_out(contents.name, sections)


def _samples_as_text(contents: Contents) -> str:
    facts = _facts(contents)
    notes = [note.removeprefix(f"{facts['file']}: ") for note in facts["notes"]]
    if not contents.rows:
        return printable("\n  ".join([facts["file"], *notes]), keep_lines=True)
    models = f" ({', '.join(facts['gpu_models'])})" if facts["gpu_models"] else ""
    span = str(timedelta(seconds=round(facts["span_s"])))
    if facts["start"]:
        zone = "UTC" if contents.reading.clock is Clock.ABSOLUTE else "in an unknown zone"
        span = f"{span}, from {facts['start'][:19]} to {facts['end'][:19]} {zone}".replace("T", " ", 2)
    shares = {name: count / contents.rows for name, count in facts["counters"].items()}
    sections = {
        "Format": [facts["format"]],
        "GPUs": [f"{facts['gpus']:,} on {counted(facts['nodes'], 'node')}{models}"],
        "Jobs": [f"{counted(len(contents.jobs), 'label')}, such as {min(contents.jobs)}"] if contents.jobs else [],
        "Rows": [f"{contents.rows:,}"],
        "Span": [span],
        "Interval": [f"{facts['interval_s']:g} s" if contents.interval else "unknown: no GPU has two samples"],
        "Counters": [
            ", ".join(name if share > 0.995 else f"{name} (in {share:.0%})" for name, share in shares.items()) or "none"
        ],
        "Set aside": contents.reading.tally.losses() or ["nothing"],
        "Can give": ["; ".join(facts["can_give"]) or "only means of its counters"],
        "Cannot give": [f"{metric}: needs {need}" for metric, need in facts["cannot_give"].items()],
        "Notes": notes,
    }
    return _laid_out(facts["file"], sections)


def _laid_out(name: str, sections: dict[str, list[str]]) -> str:
    lines = [printable(name)]
    for label, entries in sections.items():
        for number, entry in enumerate(entries):
            indent = f"  {'' if number else label:<{_LABEL_WIDTH}}"
            lines += textwrap.wrap(
                printable(entry),
                _WIDTH,
                initial_indent=indent,
                subsequent_indent=" " * (len(indent) + 2),
                break_long_words=False,
                break_on_hyphens=False,
            )
    return "\n".join(lines)


def _facts(contents: Contents) -> dict[str, Any]:
    reading, lacks = contents.reading, contents.lacks()
    has_clock = contents.rows and reading.clock is not Clock.RELATIVE
    zone = None if reading.clock is Clock.ZONELESS else UTC
    start, end = (
        datetime.fromtimestamp(time / SECOND, UTC).replace(tzinfo=zone).isoformat() if has_clock else None
        for time in (contents.first, contents.last)
    )
    return {
        "file": reading.name,
        "format": reading.format if contents.rows else None,
        "nodes": len({node for node, _ in contents.gpus}),
        "gpus": len(contents.gpus),
        "gpu_models": sorted(contents.models),
        "jobs": len(contents.jobs),
        "rows": contents.rows,
        "start": start,
        "end": end,
        "span_s": (contents.last - contents.first) / SECOND if contents.rows else None,
        "interval_s": contents.interval and contents.interval / SECOND,
        "counters": {name: contents.counters[name] for name in COUNTERS if name in contents.counters},
        "rows_set_aside": dict(reading.tally.rows_set_aside),
        "cells_set_aside": dict(reading.tally.cells_set_aside),
        "can_give": [metric for metric, need in lacks.items() if need is None and contents.rows],
        "cannot_give": {metric: need for metric, need in lacks.items() if need},
        "notes": reading.tally.notes,
    }


def _job_facts(contents: JobContents) -> dict[str, Any]:
    records, runs = contents.records, runs_in(contents.records)
    start, end = records.select(pl.col("start").min(), pl.coalesce("end", "start").max()).row(0)
    return {
        "file": contents.name,
        "format": "job records",
        "jobs": runs.height,
        "running": runs["end"].null_count(),
        "jobs_with_gpu_ids": records.drop_nulls("gpu_ids")["job_id"].n_unique(),
        "start": start and start.isoformat(),
        "end": end and end.isoformat(),
        "records_set_aside": dict(contents.tally.records_set_aside),
        "notes": contents.tally.notes,
    }
