"""One job's hours, from allocated down to at a roof."""

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.errors import TelemetryError
from gputelemetry.core.text import figure, percent
from gputelemetry.insight.cascade import steps
from gputelemetry.plot.inputs import Job, NothingToPlotError, is_job
from gputelemetry.plot.layout import axes, is_narrow, note_size
from gputelemetry.plot.style import BLUE, GREY, ORANGE


def cascade(job: Job, *, ax: Axes | None = None) -> Axes:
    """The job's allocated GPU-hours, each loss in turn, and what is left: the busy hours, and those at a roof.

    >>> gt.plot.cascade(gt.classify("data/sample/one_job.csv")).figure.savefig("cascade.png")
    """
    check_arguments(cascade, {"ax": ax})
    if not is_job(job):
        raise TelemetryError(f"a {type(job).__name__} is not one job.", "Give what classify returns.")
    if not (allocated := job.to_dict()["gpu_hours"]):
        raise NothingToPlotError("the job held no GPU time.", "Check its record.")
    shown, left = steps(job.to_dict()), 0.0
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
    return 0.9 + 0.25 * len(steps(job.to_dict()))
