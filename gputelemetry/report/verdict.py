"""One job's row in words."""

import html
import textwrap
from typing import Any

from gputelemetry.report.text import printable
from gputelemetry.tally import counted

Row = dict[str, Any]

_CLASSES = {
    "compute": "compute-bound",
    "memory": "memory-bound",
    "idle": "idle",
    "unknown": "of unknown class",
}
_WIDTH = 100


def as_text(job: Row) -> str:
    lines = [printable(_headline(job)), *textwrap.wrap(job["bound_reason"], _WIDTH), ""]
    return "\n".join(lines + [f"  {label:<11} {printable(text)}" for label, text in _facts(job)])


def as_html(job: Row) -> str:
    left = ' style="text-align: left"'
    rows = "".join(f"<tr><th{left}>{label}</th><td{left}>{html.escape(text)}</td></tr>" for label, text in _facts(job))
    headline, reason = html.escape(_headline(job)), html.escape(job["bound_reason"])
    # The classes stop Jupyter from typesetting a job name that has dollar signs in it.
    return f'<div class="tex2jax_ignore mathjax_ignore"><h4>{headline}</h4><p>{reason}</p><table>{rows}</table></div>'


def _headline(job: Row) -> str:
    name = f" ({job['name']})" if job["name"] else ""
    attempt = f", attempt {job['attempt']}," if job["attempt"] > 1 else ""
    return f"Job {job['job_id']}{name}{attempt} is {_CLASSES[job['bound']]}."


def _facts(job: Row) -> list[tuple[str, str]]:
    facts = [("Allocation", _allocation(job))]
    if job["start"]:
        who = "".join(f", {job[name]}" for name in ("user", "account", "state") if job[name])
        facts.append(("Ran", f"{job['start']:%Y-%m-%d %H:%M:%S} UTC, for {_duration(job)}{who}"))
    if job["attribution"] == "ambiguous":
        return facts
    return [
        *facts,
        ("Activity", _activity(job)),
        ("Roofline", _roofline(job)),
        ("Imbalance", _imbalance(job)),
        ("Steadiness", _steadiness(job)),
        ("HBM", _memory(job)),
        ("Energy", _energy(job)),
        ("Coverage", f"{_percent(job['coverage'])} of the allocated GPU time has an activity reading"),
    ]


def _allocation(job: Row) -> str:
    model = f" ({job['gpu_model']})" if job["gpu_model"] else ""
    gpus, nodes = counted(job["gpus"], "GPU"), counted(job["nodes"], "node")
    return f"{gpus}{model} on {nodes}, {_figure(job['gpu_hours'])} GPU-hours"


def _duration(job: Row) -> str:
    minutes, seconds = divmod(round((job["end"] - job["start"]).total_seconds()), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def _activity(job: Row) -> str:
    if job["activity_mean"] is None:
        return "not measured"
    is_direct = any(job[f"{name}_mean"] is not None for name in ("gpu_util", "gr_active", "sm_active"))
    mean = f"{_percent(job['activity_mean'])} on average"
    text = mean if is_direct else f"at least {mean} (from pipes and DRAM; no utilization counter)"
    return text + (f"; {job['unused_gpus']} of {counted(job['gpus'], 'GPU')} unused" if job["unused_gpus"] else "")


def _roofline(job: Row) -> str:
    names = ("fp64", "fp32", "fp16", "tensor", "dram")
    means = [f"{name} {_percent(mean)}" for name in names if (mean := job[f"{name}_active_mean"]) is not None]
    roof = "" if job["roof_fraction"] is None else f"; at {_percent(job['roof_fraction'])} of its roof while busy"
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
    if job["hbm_peak_fraction"] is not None:
        text += f", {_percent(job['hbm_peak_fraction'])} of capacity ({job['hbm_capacity_mib'] / 1024:.0f} GiB)"
    return text


def _energy(job: Row) -> str:
    if job["energy_j"] is None:
        return "not measured"
    watt_hours = job["energy_j"] / 3600
    total = f"{_figure(watt_hours / 1000)} kWh" if watt_hours >= 1000 else f"{_figure(watt_hours)} Wh"
    return f"{total}, or {job['energy_wh_per_gpu_hour']:.0f} Wh per GPU-hour"


def _percent(fraction: float) -> str:
    return f"{fraction:.1%}" if 0.0005 <= fraction < 0.0995 else f"{fraction:.0%}"


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
