"""Speed-up against the number of GPUs."""

from typing import Any

import polars as pl
from matplotlib.axes import Axes

from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.errors import TelemetryError
from gputelemetry.files.frames import is_frame, to_polars
from gputelemetry.plot.layout import axes, legend_above, note_size, room
from gputelemetry.plot.style import BLUE, GREY, INK, VERMILION, log_axes


def scaling(table: Any, *, ax: Axes | None = None) -> Axes:
    """Plot each run's speed-up against the ideal, labelled with its efficiency, from the table of `gt.scaling`.

    Where the runs were judged by their working time, so is the labelled line, and the whole runs get a second.

    >>> runs = pl.DataFrame({"gpus": [1, 2, 4], "duration_s": [600, 400, 300]})
    >>> gt.plot.scaling(gt.scaling(runs)).figure.savefig("scaling.png")
    """
    check_arguments(scaling, locals())
    runs = to_polars(table) if is_frame(table) else pl.DataFrame()
    if runs.is_empty() or not {"gpus", "speedup", "efficiency", "recommended"} <= set(runs.columns):
        raise TelemetryError("this is not a table of speed-ups.", "Give what gt.scaling returns.")
    whole_runs = runs["speedup"]
    by_working_time = "working_speedup" in runs.columns and not runs["working_speedup"].has_nulls()
    if by_working_time:
        runs = runs.with_columns(speedup="working_speedup", efficiency="working_efficiency")
    gpus, speedup, best = runs["gpus"], runs["speedup"], runs.filter("recommended")
    ax = axes(ax, "GPUs", "Speed-up (labels: efficiency)")
    ax.plot(gpus, speedup / runs["efficiency"], "--", color=GREY, label="ideal")
    if by_working_time:
        ax.plot(gpus, whole_runs, "s:", color=GREY, markersize=4, label="whole run")
    ax.plot(gpus, speedup, "o-", color=BLUE, label="working time" if by_working_time else "measured")
    ring: dict[str, Any] = {"markersize": 12, "fillstyle": "none", "markeredgewidth": 2, "color": VERMILION}
    ax.plot(best["gpus"], best["speedup"], "o", label="recommended", **ring)
    log_axes(ax, "xy")
    ax.margins(x=0.08, y=0.2)
    labelled = _spaced_out(runs, 0.5 / room(ax)[0])
    for count, height, efficiency in labelled.select("gpus", "speedup", "efficiency").rows():
        place: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "va": "top"}
        ax.annotate(f"{efficiency:.0%}", (count, height), (0, -9), color=INK, fontsize=note_size(ax), **place)
    ax.set_xticks(labelled["gpus"])
    low, high = ax.get_ylim()
    ax.set_yticks([2.0**power for power in range(-10, 20) if low <= 2.0**power <= high])
    ax.minorticks_off()
    legend_above(ax)
    return ax


def _spaced_out(runs: pl.DataFrame, gap: float) -> pl.DataFrame:
    """Pick the runs to label: the recommended one, and others that are a share of the axis's length apart."""
    logs = runs["gpus"].log().to_list()
    kept: list[int] = []
    for at in runs["recommended"].not_().arg_sort():
        if all(abs(logs[at] - logs[other]) >= gap * (max(logs) - min(logs)) for other in kept):
            kept.append(at)
    return runs[sorted(kept)]
