"""One job's hours, from allocated down to at a roof."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.errors import TelemetryError
from gputelemetry.core.text import figure, percent
from gputelemetry.metrics.busy_hours import BUSY_HOURS
from gputelemetry.plot.inputs import Job, NothingToPlotError, is_job
from gputelemetry.plot.layout import axes, is_narrow, note_size
from gputelemetry.plot.style import BLUE, GREY, ORANGE

_BEFORE_BUSY = {
    "hours_unobserved": "unobserved",
    "hours_unused": "on unused GPUs",
    "hours_startup": "start-up",
    "hours_tail": "idle tail",
    "hours_imbalance": "imbalance",
    "hours_stalled": "stalled",
}
_WHILE_BUSY = {"busy_hours_sms_idle": "SMs idle", "busy_hours_below_roof": "below the roofs"}


class _Step(NamedTuple):
    """A loss of `gpu_hours`, or with `is_total`, what is left of them."""

    name: str
    gpu_hours: float
    is_total: bool = False


def _steps(job: Mapping[str, Any]) -> list[_Step]:
    """List a cascade's bars, without losses too small to show.

    Without the counters for the roofs, it ends at `busy`.
    """

    def losses(named: Mapping[str, float | None]) -> list[_Step]:
        return [_Step(name, hours) for name, hours in named.items() if hours and hours >= 0.0005 * job["gpu_hours"]]

    found = [
        _Step("allocated", job["gpu_hours"], is_total=True),
        *losses({name: job[column] for column, name in _BEFORE_BUSY.items()}),
        _Step("busy", job["hours_busy"], is_total=True),
        *losses({name: job[column] for column, name in _WHILE_BUSY.items()}),
    ]
    if (at_roof := job["busy_hours_at_roof"]) is None:
        return found
    untold = job["hours_busy"] - sum(job[column] or 0 for column in BUSY_HOURS)
    return [*found, *losses({"SMs idle or below the roofs": untold}), _Step("at a roof", at_roof, is_total=True)]


def cascade(job: Job, *, ax: Axes | None = None) -> Axes:
    """Plot a job's allocated GPU-hours, each loss in turn, and what is left: the busy hours, and those at a roof.

    >>> gt.plot.cascade(gt.classify("data/sample/one_job.csv")).figure.savefig("cascade.png")
    """
    check_arguments(cascade, {"ax": ax})
    if not is_job(job):
        raise TelemetryError(f"a {type(job).__name__} is not one job.", "Give what classify returns.")
    if not (allocated := job.to_dict()["gpu_hours"]):
        raise NothingToPlotError("the job held no GPU time.", "Check its record.")
    shown, left = _steps(job.to_dict()), 0.0
    ax = axes(ax, "GPU-hours", "", height=cascade_height(job))
    for row, (name, hours, is_total) in enumerate(shown):
        if row:
            ax.plot([left, left], [row - 0.6, row - 0.4], color=GREY, linewidth=1)
        left = hours if is_total else left - hours
        colour = BLUE if is_total else GREY if name == "unobserved" else ORANGE
        bar = ax.barh(row, hours, left=0 if is_total else left, color=colour)
        label = f"{'' if is_total else '−'}{figure(hours)} ({percent(hours / allocated)})"
        ax.bar_label(bar, [label], padding=3, fontsize=note_size(ax))
    ax.set_yticks(range(len(shown)), [step.name for step in shown])
    for tick, step in zip(ax.get_yticklabels(), shown, strict=True):
        tick.set_fontweight("bold" if step.is_total else "normal")
    ax.set(xlim=(0, allocated * (1.9 if is_narrow(ax) else 1.5)), ylim=(len(shown) - 0.4, -0.6))
    ax.set_xticks([0, allocated / 2, allocated])
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: figure(value)))
    return ax


def cascade_height(job: Job) -> float:
    return 0.9 + 0.25 * len(_steps(job.to_dict()))
