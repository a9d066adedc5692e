"""Plots of one job over time."""

import numpy as np
import polars as pl
from matplotlib import colormaps
from matplotlib.axes import Axes

from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.insight.picture import Picture
from gputelemetry.plot.inputs import Job, nothing_to_plot
from gputelemetry.plot.style import BLUE, GREY, INK, VERMILION, as_label, axes, legend_above

_MOST_NAMED = 16
_MOST_ROWS = 256
# Each measure's name in the legend, colour and line style; then the axis label and scale.
_TIMELINES = {
    "activity": (
        {
            "activity": ("activity", INK, "-"),
            "dram_active": ("DRAM", BLUE, "--"),
            "pipe": ("busiest pipe", VERMILION, ":"),
        },
        "Activity (%)",
        100,
    ),
    "power": ({"power_w": ("power", INK, "-")}, "Power per GPU (W)", 1),
    "memory": ({"hbm_used_mib": ("HBM used", INK, "-")}, "HBM per GPU (GiB)", 1 / 1024),
}


def _time_axis(picture: Picture) -> tuple[str, float]:
    """The label, and the width of a bin in its unit."""
    seconds = picture.bins * picture.bin_s
    unit, size = ("h", 3600) if seconds > 3 * 3600 else ("min", 60) if seconds > 180 else ("s", 1)
    return f"Time since the job's start ({unit})", picture.bin_s / size


def heatmap(job: Job, *, ax: Axes | None = None) -> Axes:
    """Each GPU's activity over time, grey where it is unknown. Over 16 GPUs are ranked, the busiest on top."""
    picture = job._picture
    cells = picture.cells.drop_nulls("activity")
    if cells.is_empty():
        raise nothing_to_plot("the job has no activity readings")
    gpus = cells.group_by("node", "gpu").agg(mean=pl.col("activity").mean()).sort("node", "gpu")
    is_named = gpus.height <= _MOST_NAMED
    gpus = (gpus if is_named else gpus.sort("mean", descending=True, maintain_order=True)).with_row_index("rank")
    rows = min(gpus.height, _MOST_ROWS)
    merged = (
        cells.join(gpus, on=["node", "gpu"])
        .group_by("bin", row=pl.col("rank").cast(pl.Int64) * rows // gpus.height)
        .agg(pl.mean("activity"))
    )
    grid = np.full((rows, picture.bins), np.nan)
    grid[merged["row"].to_numpy(), merged["bin"].to_numpy()] = 100 * merged["activity"].to_numpy()

    label, width = _time_axis(picture)
    ax = axes(ax, label, "GPU" if is_named else "GPUs, busiest first", height=heatmap_height(gpus.height))
    extent = (0, picture.bins * width, gpus.height + 0.5, 0.5)
    colours = colormaps["viridis"].with_extremes(bad=GREY)
    image = ax.imshow(grid, aspect="auto", cmap=colours, vmin=0, vmax=100, extent=extent, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="Activity (%)", pad=0.02, aspect=12)
    if is_named:
        one_node = gpus["node"].n_unique() == 1
        names = [str(gpu) if one_node else f"{as_label(node)}:{gpu}" for node, gpu in gpus.select("node", "gpu").rows()]
        ax.set_yticks(range(1, gpus.height + 1), names, fontsize="small")
    else:
        ax.set_yticks(np.unique(np.linspace(0, gpus.height, 5).round().clip(1)))
    return ax


def heatmap_height(gpus: int) -> float:
    return min(1.6 + 0.13 * gpus, 3.7)


def timeline(job: Job, what: str = "activity", *, ax: Axes | None = None) -> Axes:
    """ "activity", "power" or "memory" over time: the mean over GPUs, in a band from the lowest to the highest."""
    if what not in _TIMELINES:
        raise TelemetryError(f"there is no timeline of {quoted(what)}.", f"Choose from {', '.join(_TIMELINES)}.")
    picture, (lines, ylabel, scale) = job._picture, _TIMELINES[what]
    lines = {name: style for name, style in lines.items() if picture.cells[name].count()}
    if not lines:
        raise nothing_to_plot(f"the job has no {what} readings")
    label, width = _time_axis(picture)
    ax = axes(ax, label, ylabel, height=2.4)
    edges = np.arange(picture.bins + 1) * width
    for number, (name, (legend, colour, dashes)) in enumerate(lines.items()):
        values = pl.col(name) * scale
        bins = picture.cells.group_by("bin").agg(mean=values.mean(), low=values.min(), high=values.max())
        grid = np.full((picture.bins, 3), np.nan)
        grid[bins["bin"].to_numpy()] = bins.select("mean", "low", "high").to_numpy()
        ax.stairs(grid[:, 0], edges, baseline=None, color=colour, linestyle=dashes, linewidth=1.3, label=legend)
        if number == 0 and job.to_dict()["gpus"] > 1:
            low, high = np.repeat(grid[:, 1:], 2, axis=0).T
            steps = np.repeat(edges, 2)[1:-1]
            ax.fill_between(steps, low, high, color=GREY, alpha=0.5, zorder=0, linewidth=0, label="range over GPUs")
    if what == "memory" and (capacity := job.to_dict()["hbm_capacity_mib"]):
        ax.axhline(capacity * scale, color=VERMILION, linestyle="--", linewidth=1, label="capacity")
    ax.set(xlim=(0, edges[-1]), ylim=(0, 103 if what == "activity" else 1.08 * ax.get_ylim()[1]))
    legend_above(ax, 4)
    return ax
