"""One job's row in words."""

import textwrap
from typing import Any

from gputelemetry.core.schema import DIRECT_ACTIVITY
from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure, percent, printable
from gputelemetry.diagnosis.advice import NEXT_STEPS
from gputelemetry.diagnosis.findings import BY_ID
from gputelemetry.diagnosis.limiter import LIMITED_BY

Row = dict[str, Any]

_WIDTH = 100
_MOST_IN_BRIEF = 2
_ROOFS = {"compute": "compute", "bandwidth": "memory"}  # the class that each goes with
_OPENINGS = {"job": "It", "hardware": "The hardware is at fault: the job", "data": "The data is at fault: the job"}
_SAYS_WHAT_TO_TRY = {
    "host": {"underfed", "bursty"},
    "imbalance": {"imbalanced", "slow_gpu"},
    "transfer": {"transfer_bound"},
    "communication": {"communication_bound", "slow_gpu"},
    "small_kernels": {"small_kernels", "slow_gpu"},
    "latency": {"far_from_roofs"},
}


def as_text(job: Row) -> str:
    from gputelemetry.report.terminal import in_columns  # Rich is slow to import, and a job table does without it

    lines = [_wrapped(line) for line in (headline(job), *explanation(job))]
    return "\n\n".join(["\n".join(lines), *map(_bullet, findings(job)), in_columns(facts(job), indent=2)])


def as_brief(job: Row) -> str:
    """Word a verdict for an epilog or a mail: the costliest findings, and only the names of the rest."""
    described = findings(job)
    shown = [finding for finding in described if finding["about"] != "data"][:_MOST_IN_BRIEF] or described[:1]
    rest = ", ".join(finding["id"] for finding in described[len(shown) :])
    opening = _wrapped(f"{headline(job)} {job['limiter_reason']}")
    return "\n\n".join([opening, *map(_bullet, shown), *([_wrapped(f"Also found: {rest}.")] if rest else [])])


def _bullet(finding: Row) -> str:
    return "\n".join([_wrapped(finding["title"], "* "), *(_wrapped(line, "  ") for line in finding["lines"])])


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        printable(text), _WIDTH, initial_indent=indent, subsequent_indent=" " * len(indent), break_on_hyphens=False
    )


def headline(job: Row) -> str:
    """Word a job's limiter and its costliest finding."""
    name = f" ({job['name']})" if job["name"] else ""
    attempt = f", attempt {job['attempt']}," if job["attempt"] > 1 else ""
    states = {"idle": "is idle", "unknown": "has an unknown limiter"}
    state = states.get(job["limiter"]) or f"is limited by {LIMITED_BY[job['limiter']]}"
    opening = f"Job {job['job_id']}{name}{attempt} {state}."
    if not job["findings"]:
        return opening + " There is nothing to flag." * _seems_well(job)
    first = _in_order(job)[0]
    if _may_be_anothers(first, job) or (first["about"] == "data" and job["limiter"] != "unknown"):
        return opening
    return f"{opening} It {BY_ID[first['id']].summary}."


def _may_be_anothers(finding: Row, job: Row) -> bool:
    """Tell whether a finding may be of GPUs that were not the job's, as in one node's trace without a record."""
    return bool(finding["id"] == "unused_gpus" and job["attribution"] == "label" and job["nodes"] == 1)


def _in_order(job: Row) -> list[Row]:
    """Sort a job's findings: what is sure before what is not, and then the costliest first."""
    return sorted(job["finding_details"], key=lambda each: (each["about"] == "data", _may_be_anothers(each, job)))


def _seems_well(job: Row) -> bool:
    """Tell whether the counters show that a job runs at a roof, and loses less than half of its time."""
    if not _has_direct_counter(job) or not job["gpu_hours"] or job["limiter"] not in _ROOFS:
        return False
    return bool(job["hours_busy"] - (job["busy_hours_sms_idle"] or 0) > job["gpu_hours"] / 2)


def explanation(job: Row) -> list[str]:
    """Say why a job has its limiter; what to try, if no finding says so; and its class."""
    lines = [job["limiter_reason"]]
    if job["limiter"] in NEXT_STEPS and not _SAYS_WHAT_TO_TRY[job["limiter"]] & set(job["findings"]):
        lines.append(f"To go further: {NEXT_STEPS[job['limiter']]}")
    return [*lines, _class(job)]


def _class(job: Row) -> str:
    bound = job["bound"]
    if _ROOFS.get(job["limiter"]) == bound:
        bound += "-bound"
    elif bound in _ROOFS.values():
        bound += (
            f" (its side of the roofline, {'which need not be' if job['limiter'] == 'unknown' else 'not'} its limiter)"
        )
    lacks_counters = job["limiter"] == "unknown" and job["busy_hours_at_roof"] is None  # its reason has named them
    is_said = lacks_counters or job["limiter_reason"].startswith(job["bound_reason"])
    return f"Class: {bound}." + ("" if is_said else f" {job['bound_reason']}")


def findings(job: Row) -> list[Row]:
    """Give the details of each of a job's findings, with a `title` and `lines` of text."""
    described = []
    for finding in _in_order(job):
        about, hours = finding["about"], round(finding["gpu_hours"] or 0, 6)
        opening = "It may have" if _may_be_anothers(finding, job) else _OPENINGS[about]
        title = f"{opening} {BY_ID[finding['id']].summary} ({finding['id']})"
        stake = f": {figure(hours)} GPU-hours at stake" if hours and about != "data" else ""
        lines = [finding["evidence"], _place(finding, job), f"Try: {finding['advice']}"]
        described.append(finding | {"title": title + stake, "lines": list(filter(None, lines))})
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
        *_links(job),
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
    for name, label in (("sm_active_mean", "SMs active"), ("sm_occupancy_mean", "occupancy")):
        text += "" if job[name] is None else f", {label} {percent(job[name])}"
    return text + (f"; {job['unused_gpus']} of {counted(job['gpus'], 'GPU')} unused" if job["unused_gpus"] else "")


def _links(job: Row) -> list[tuple[str, str]]:
    rates = []
    for link in ("NVLink", "PCIe"):
        if known := [rate for way in ("tx", "rx") if (rate := job[f"{link.lower()}_{way}_bytes_s_mean"]) is not None]:
            rates.append(f"{link} {figure(round(max(known) / 1e9, 2))} GB/s")
    return [("Links", f"{', '.join(rates)} for each GPU, in the busier direction")] if rates else []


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
