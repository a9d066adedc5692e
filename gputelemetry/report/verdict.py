"""One job's row in words."""

import textwrap
from typing import Any

from gputelemetry.core.schema import DIRECT_ACTIVITY
from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure, percent, printable
from gputelemetry.insight.rules import BY_ID
from gputelemetry.report.terminal import in_columns

Row = dict[str, Any]

_CLASSES = {"compute": "compute-bound", "memory": "memory-bound", "idle": "idle", "unknown": "of unknown class"}
_WIDTH = 100


def as_text(job: Row) -> str:
    lines = [_wrapped(headline(job)), _wrapped(job["bound_reason"]), ""]
    for finding in findings(job):
        lines += [_wrapped(finding["title"], "* "), *(_wrapped(line, "  ") for line in finding["lines"]), ""]
    return "\n".join([*lines, in_columns(facts(job), indent=2)])


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        printable(text), _WIDTH, initial_indent=indent, subsequent_indent=" " * len(indent), break_on_hyphens=False
    )


def headline(job: Row) -> str:
    name = f" ({job['name']})" if job["name"] else ""
    attempt = f", attempt {job['attempt']}," if job["attempt"] > 1 else ""
    subject = f"Job {job['job_id']}{name}{attempt}"
    advice = [BY_ID[finding["id"]].summary for finding in job["finding_details"] if finding["about"] == "job"]
    if job["bound"] == "idle" and advice:
        return f"{subject} {advice[0]}."
    if flagged := advice[:2] or [BY_ID[name].summary for name in job["findings"][:1]]:
        return f"{subject} is {_CLASSES[job['bound']]}. It {' and '.join(flagged)}."
    return f"{subject} is {_CLASSES[job['bound']]}." + " There is nothing to flag." * _has_direct_counter(job)


def findings(job: Row) -> list[Row]:
    """Each finding's `title`, what it is `about`, and its `lines`."""
    described = []
    for finding in job["finding_details"]:
        is_advice, hours = finding["about"] == "job", finding["gpu_hours"]
        title = (
            f"{'It' if is_advice else 'The data is at fault: the job'} {BY_ID[finding['id']].summary} ({finding['id']})"
        )
        stake = f": {figure(hours)} GPU-hours at stake" if hours and is_advice else ""
        lines = [finding["evidence"], _place(finding, job), f"Try: {finding['advice']}"]
        described.append({"title": title + stake, "about": finding["about"], "lines": list(filter(None, lines))})
    return described


def _place(finding: Row, job: Row) -> str:
    parts = []
    if where := finding["where"]:
        names = [name.rpartition(":")[2] for name in where] if job["nodes"] == 1 else where
        parts.append(f"On GPU{'s' * (len(where) > 1)} {', '.join(names[:8])}{' and others' * (len(where) > 8)}.")
    if since := finding["since"]:
        # Without clock times, `since` counts from 1970.
        seconds = (since - job["start"]).total_seconds() if job["start"] else since.timestamp()
        clock = f" ({since:%Y-%m-%d %H:%M} UTC)" if job["start"] else ""
        parts.append(f"From {_duration(seconds)} into the job{clock}." if seconds >= 1 else "From the start.")
    return " ".join(parts)


def facts(job: Row) -> list[tuple[str, str]]:
    known = [("Allocation", _allocation(job))]
    if job["start"]:
        who = "".join(f", {job[name]}" for name in ("user", "account", "state") if job[name])
        known.append(("Ran", f"{job['start']:%Y-%m-%d %H:%M:%S} UTC, for {_duration(job['duration_s'])}{who}"))
    if job["attribution"] == "ambiguous":
        return known
    return [
        *known,
        ("Activity", _activity(job)),
        ("Roofline", _roofline(job)),
        ("Imbalance", _imbalance(job)),
        ("Steadiness", _steadiness(job)),
        ("HBM", _memory(job)),
        ("Energy", _energy(job)),
        ("Coverage", f"{percent(job['coverage'])} of the allocated GPU time has an activity reading"),
    ]


def _allocation(job: Row) -> str:
    model = f" ({job['gpu_model']})" if job["gpu_model"] else ""
    gpus, nodes = counted(job["gpus"], "GPU"), counted(job["nodes"], "node")
    hours = "" if job["gpu_hours"] is None else f", {figure(job['gpu_hours'])} GPU-hours"
    return f"{gpus}{model} on {nodes}{hours}"


def _duration(total_s: float) -> str:
    minutes, seconds = divmod(round(total_s), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return " ".join(f"{count} {unit}" for count, unit in ((minutes, "min"), (seconds, "s")) if count) or "0 s"


def _has_direct_counter(job: Row) -> bool:
    return any(job[f"{name}_mean"] is not None for name in DIRECT_ACTIVITY)


def _activity(job: Row) -> str:
    if job["activity_mean"] is None:
        return "not measured"
    mean = f"{percent(job['activity_mean'])} on average"
    text = mean if _has_direct_counter(job) else f"at least {mean} (from pipes and DRAM; no utilization counter)"
    return text + (f"; {job['unused_gpus']} of {counted(job['gpus'], 'GPU')} unused" if job["unused_gpus"] else "")


def _roofline(job: Row) -> str:
    names = ("fp64", "fp32", "fp16", "tensor", "int", "dram")
    means = [f"{name} {percent(mean)}" for name in names if (mean := job[f"{name}_active_mean"]) is not None]
    roof = "" if job["roof_fraction"] is None else f"; at {percent(job['roof_fraction'])} of its roof while busy"
    return ", ".join(means) + roof if means else "not measured"


def _imbalance(job: Row) -> str:
    if job["spatial_imbalance"] is None:
        return _not_known(job)
    return f"{job['spatial_imbalance']:.2f} between GPUs (0 is even; one of four working is 0.75)"


def _steadiness(job: Row) -> str:
    if job["steadiness"] is not None:
        return f"{job['steadiness']:.2f} on the least steady GPU (1 is constant activity)"
    return _not_known(job) if job["spatial_imbalance"] is None else "not known: the counters were mostly frozen"


def _not_known(job: Row) -> str:
    return "not measured" if job["activity_mean"] is None else "not defined: no GPU was seen working"


def _memory(job: Row) -> str:
    if job["hbm_peak_mib"] is None:
        return "not measured"
    text = f"peak {job['hbm_peak_mib'] / 1024:.1f} GiB"
    if capacity_mib := job["hbm_capacity_mib"]:
        share = job["hbm_peak_mib"] / capacity_mib
        text += f", {percent(share)} of capacity ({capacity_mib / 1024:.0f} GiB)"
        if job["hbm_peak_fraction"] > share + 0.01:
            text += f"; a smaller GPU reached {percent(job['hbm_peak_fraction'])}"
    return text


def _energy(job: Row) -> str:
    if job["energy_j"] is None:
        return "not measured"
    watt_hours = job["energy_j"] / 3600
    total = f"{figure(watt_hours / 1000)} kWh" if watt_hours >= 1000 else f"{figure(watt_hours)} Wh"
    return f"{total}, or {job['energy_wh_per_gpu_hour']:.0f} Wh per GPU-hour"
