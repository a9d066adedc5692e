"""Plots of one job over time."""

from typing import NamedTuple

import numpy as np
import polars as pl
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.counters import COUNTERS
from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.core.schema import SAMPLES
from gputelemetry.diagnosis.picture import Picture
from gputelemetry.diagnosis.step_time import Steps
from gputelemetry.plot.inputs import Job, NothingToPlotError, is_job
from gputelemetry.plot.layout import axes, colour_bar, is_narrow, legend_above, note_size
from gputelemetry.plot.style import BLUE, GREY, INK, ORANGE, VERMILION, as_label

_MOST_NAMED = 16
_MOST_ROWS = 256
_STRIP_FROM = 0.955  # of the height
_SHORT_NAMES = {"power": "power_w", "memory": "hbm_used_mib"}
# The lines of the timelines that have several: each one's column of the picture, and its name in the legend.
_LINES = {
    "activity": {"activity": "activity", "dram_active": "DRAM", "pipe": "busiest pipe"},
    "throttle_reasons": {"throttle_reasons": "throttled", "is_capped": "power cap", "is_slowed": "slowdown"},
}
_LINE_STYLES = ((INK, "-"), (BLUE, "--"), (VERMILION, ":"))
# The label and unit of what is not the mean of a counter.
_DERIVED = {"activity": ("Activity", ""), "energy_j": ("Energy used", "J"), "throttle_reasons": ("Throttled", "")}
# For a unit of ours, those in which to show it and their sizes, the largest first.
_SHOWN_UNITS: dict[str, dict[str, float]] = {
    "": {"%": 0.01},
    "MiB": {"GiB": 1024},
    "J": {"kWh": 3.6e6, "kJ": 1e3, "J": 1},
    "B/s": {"GB/s": 1e9, "MB/s": 1e6, "kB/s": 1e3, "B/s": 1},
}


class _Measure(NamedTuple):
    """A column of a picture's cells, which is shown in `unit` when multiplied by `scale`."""

    column: str
    label: str
    unit: str
    scale: float


def heatmap(job: Job, what: str = "activity", *, ax: Axes | None = None) -> Axes:
    """Plot each GPU's activity, or any counter that `timeline` takes, over time. Grey is unknown.

    Over 16 GPUs are ranked by their mean, the highest on top.

    >>> job = gt.classify("data/sample/one_job.csv")
    >>> gt.plot.heatmap(job, "gpu_temp_c").figure.savefig("temperature.png")
    """
    check_arguments(heatmap, {"ax": ax})
    picture, measure = _measured(job, what)
    cells = picture.cells.select("node", "gpu", "bin", value=pl.col(measure.column) * measure.scale).drop_nulls("value")
    gpus = cells.group_by("node", "gpu").agg(mean=pl.col("value").mean()).sort("node", "gpu")
    is_named = gpus.height <= _MOST_NAMED
    gpus = (gpus if is_named else gpus.sort("mean", descending=True, maintain_order=True)).with_row_index("rank")
    rows = min(gpus.height, _MOST_ROWS)
    merged = (
        cells.join(gpus, on=["node", "gpu"])
        .group_by("bin", row=pl.col("rank").cast(pl.Int64) * rows // gpus.height)
        .agg(pl.mean("value"))
    )
    grid = np.full((rows, picture.bins), np.nan)
    grid[merged["row"].to_numpy(), merged["bin"].to_numpy()] = merged["value"].to_numpy()

    label, width = _time_axis(picture)
    ranked = f"GPUs, {'busiest' if what == 'activity' else 'highest'} first"
    ax = axes(ax, label, "GPU" if is_named else ranked, height=heatmap_height(gpus.height))
    extent = (0, picture.bins * width, gpus.height + 0.5, 0.5)
    colours = colormaps["viridis"].with_extremes(bad=GREY)
    image = ax.imshow(grid, aspect="auto", cmap=colours, extent=extent, interpolation="nearest")
    if measure.unit == "%":
        image.set_clim(0, 100)
    elif np.nanmin(grid) == np.nanmax(grid):  # matplotlib would make up a range around the one value
        image.set_clim(0, max(np.nanmax(grid), 1))
    colour_bar(ax, image, f"{measure.label} ({measure.unit})", aspect=12)
    if is_named:
        one_node, longest = gpus["node"].n_unique() == 1, 12 if is_narrow(ax) else 26
        names = [
            str(gpu) if one_node else f"{as_label(node, longest)}:{gpu}" for node, gpu in gpus["node", "gpu"].rows()
        ]
        ax.set_yticks(range(1, gpus.height + 1), names, fontsize=note_size(ax))
    else:
        ax.set_yticks(np.unique(np.linspace(0, gpus.height, 5).round().clip(1)))
    return ax


def heatmap_height(gpus: int) -> float:
    return min(1.8 + 0.13 * gpus, 3.7)


def timeline(job: Job, what: str = "activity", *, ax: Axes | None = None) -> Axes:
    """Plot a counter over time: the mean over the job's GPUs, in a band from the lowest to the highest.

    A strip along the top marks the job's pauses.

    Args:
        job: What `classify` returned.
        what: "activity", "power", "memory", or any counter of the job's samples, such as "gpu_temp_c". "energy_j" is
            the energy used since the job's start; "throttle_reasons" is the share of samples that were throttled.
        ax: Where to draw.

    >>> job = gt.classify("data/sample/one_job.csv")
    >>> gt.plot.timeline(job, "power").get_ylabel()
    'Power per GPU (W)'
    """
    check_arguments(timeline, {"ax": ax})
    picture, measure = _measured(job, what)
    row, (label, width) = job.to_dict(), _time_axis(picture)
    per_gpu = "" if measure.unit in ("%", "°C", "MHz") else " per GPU"  # nobody takes these for sums
    ax = axes(ax, label, f"{measure.label}{per_gpu} ({measure.unit})", height=2.6)
    edges = np.arange(picture.bins + 1) * width
    lines = _LINES.get(measure.column, {measure.column: "mean"})
    for (column, name), (colour, dashes) in zip(lines.items(), _LINE_STYLES, strict=False):
        if column not in picture.cells:
            continue
        values = pl.col(column) * measure.scale
        bins = picture.cells.group_by("bin").agg(mean=values.mean(), low=values.min(), high=values.max())
        grid = np.full((picture.bins, 3), np.nan)
        grid[bins["bin"].to_numpy()] = bins.select("mean", "low", "high").to_numpy()
        ax.stairs(grid[:, 0], edges, baseline=None, color=colour, linestyle=dashes, linewidth=1.3, label=name)
        if column == measure.column and row["gpus"] > 1:
            steps, (low, high) = np.repeat(edges, 2)[1:-1], np.repeat(grid[:, 1:], 2, axis=0).T
            ax.fill_between(steps, low, high, color=GREY, alpha=0.5, zorder=0, linewidth=0, label="range over GPUs")
    if measure.column == "hbm_used_mib" and (capacity := row["hbm_capacity_mib"]):
        ax.axhline(capacity * measure.scale, color=VERMILION, linestyle="--", linewidth=1, label="capacity")
    if rhythm := job._for_verdict["rhythm"]:
        _mark_pauses(ax, rhythm.pauses, picture, width)
    least, most = ax.dataLim.intervaly
    top = 107 if measure.unit == "%" else 1.08 * most if most > 0 else 1
    ax.set(xlim=(0, edges[-1]), ylim=(min(least, 0) - 0.02 * top, top))  # the axis would hide a line at 0
    legend_above(ax)
    return ax


def _mark_pauses(ax: Axes, pauses: pl.DataFrame, picture: Picture, bin_width: float) -> None:
    """Draw the pauses as a strip along the top, which does not hide the lines however many they are."""
    if pauses.height:
        spans = (pauses.select("from_s", "duration_s") * (bin_width / picture.bin_s)).rows()
        strip = PolyCollection(
            [[(at, _STRIP_FROM), (at + length, _STRIP_FROM), (at + length, 1), (at, 1)] for at, length in spans],
            color=ORANGE,
            linewidth=0.3,
            label="pause",
            transform=ax.get_xaxis_transform(),
        )
        ax.add_collection(strip, autolim=False)


def few_steps(steps: Steps, *, ax: Axes | None = None) -> Axes:
    """Plot every reading of a few of a job's steps, with a line for each GPU that shows them."""
    label, unit, scale = _in_units(steps.counter, steps.example["value"])
    ax = axes(ax, "Time since the job's start (s)", f"{label} ({unit})", height=2.4)
    for gpu in steps.example.partition_by("node", "gpu"):
        ax.plot(gpu["from_s"], gpu["value"] * scale, color=BLUE, alpha=0.6, linewidth=1)
    ax.margins(x=0)
    ax.ticklabel_format(useOffset=False)
    return ax


def _measured(job: Job, what: str) -> tuple[Picture, _Measure]:
    if not is_job(job):
        raise TelemetryError(f"a {type(job).__name__} cannot be plotted over time.", "Give what classify returns.")
    picture, column = job._picture, _SHORT_NAMES.get(str(what), what)
    known = ["activity", *(name for name in COUNTERS if name in SAMPLES)]
    present = [name for name in known if name in picture.cells]
    cure = f"This job has {', '.join(present)}." if present else "This job has no samples of any counter."
    if not isinstance(column, str) or column not in known:
        raise TelemetryError(f"there is no counter {quoted(what)}.", cure)
    if column not in present:
        raise NothingToPlotError(f"the job has no {what} readings.", cure)

    return picture, _Measure(column, *_in_units(column, picture.cells[column]))


def _in_units(column: str, values: pl.Series) -> tuple[str, str, float]:
    """Give a column's label, the unit that suits its values, and the factor that converts them."""
    label, own_unit = _DERIVED.get(column) or (COUNTERS[column].label, COUNTERS[column].unit)
    units, largest = _SHOWN_UNITS.get(own_unit, {own_unit: 1}), values.to_frame().max().item()
    unit = next((name for name, size in units.items() if largest >= size), list(units)[-1])
    return label, unit, 1 / units[unit]


def _time_axis(picture: Picture) -> tuple[str, float]:
    """Give the label of a picture's time axis, and the width of a bin in that axis's unit."""
    seconds = picture.bins * picture.bin_s
    unit, size = ("h", 3600) if seconds > 3 * 3600 else ("min", 60) if seconds > 180 else ("s", 1)
    return f"Time since the job's start ({unit})", picture.bin_s / size
