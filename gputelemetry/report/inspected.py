"""What `inspect` prints."""

import json
from datetime import timedelta
from typing import Any, NamedTuple

from gputelemetry.core.tally import counted
from gputelemetry.core.text import printable
from gputelemetry.report.terminal import in_columns

JOB_RECORDS = "job records"
_WIDTH = 110


class Inspected(NamedTuple):
    """What `inspect` found in one file. `facts` is what --json prints; only the text shows the rest."""

    facts: dict[str, Any]
    losses: list[str]
    example_job: str | None = None


def as_json(found: list[Inspected]) -> str:
    return json.dumps([file.facts for file in found], indent=2)


def as_text(file: Inspected) -> str:
    name = file.facts["file"]
    notes = [note.removeprefix(f"{name}: ") for note in file.facts["notes"]]
    if file.facts["format"] is None:
        return printable("\n  ".join([name, *notes]), keep_lines=True)
    sections = _of_records(file) if file.facts["format"] == JOB_RECORDS else _of_samples(file)
    rows = [
        ("" if number else label, "- " * (len(entries) > 1) + entry)
        for label, entries in (sections | {"Notes": notes}).items()
        for number, entry in enumerate(entries)
    ]
    return f"{printable(name)}\n{in_columns(rows, indent=2, width=_WIDTH)}"


def _of_records(file: Inspected) -> dict[str, list[str]]:
    facts = file.facts
    return {
        "Format": [f"{JOB_RECORDS}; give the file with --jobs"],
        "Jobs": [f"{counted(facts['jobs'], 'run')} on GPUs, {facts['running']:,} not yet ended"],
        "Named GPUs": [f"for {counted(facts['jobs_with_gpu_ids'], 'job')}; only a job on part of a node needs them"],
        "Span": _period(facts),
        "Set aside": file.losses or ["nothing"],
    }


def _of_samples(file: Inspected) -> dict[str, list[str]]:
    facts = file.facts
    models = f" ({', '.join(facts['gpu_models'])})" if facts["gpu_models"] else ""
    shares = {name: count / facts["rows"] for name, count in facts["counters"].items()}
    counters = (name if share > 0.995 else f"{name} (in {share:.0%})" for name, share in shares.items())
    return {
        "Format": [facts["format"]],
        "GPUs": [f"{facts['gpus']:,} on {counted(facts['nodes'], 'node')}{models}"],
        "Jobs": [f"{counted(facts['jobs'], 'label')}, such as {file.example_job}"] if facts["jobs"] else [],
        "Rows": [f"{facts['rows']:,}"],
        "Span": [", ".join([str(timedelta(seconds=round(facts["span_s"]))), *_period(facts)])],
        "Interval": [f"{facts['interval_s']:g} s" if facts["interval_s"] else "unknown: no GPU has two samples"],
        "Counters": [", ".join(counters) or "none"],
        "Set aside": file.losses or ["nothing"],
        "Can give": ["; ".join(facts["can_give"]) or "only means of its counters"],
        "Cannot give": [f"{metric}: needs {need}" for metric, need in facts["cannot_give"].items()],
    }


def _period(facts: dict[str, Any]) -> list[str]:
    if not facts["start"]:
        return []
    start, end = (facts[name][:19].replace("T", " ") for name in ("start", "end"))
    return [f"from {start} to {end} {'UTC' if facts['start'].endswith('+00:00') else 'in an unknown zone'}"]
