"""Plots that serve for one job and for a fleet."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullFormatter

from gputelemetry.core.text import figure, percent
from gputelemetry.insight import accounting, workload
from gputelemetry.insight.job_table import load_job_table
from gputelemetry.insight.study import Study
from gputelemetry.plot.inputs import as_study, is_job, nothing_to_plot
from gputelemetry.plot.style import HOUR_COLOURS, INK, axes, labelled_bars, log_axes, scatter_by_class

_INTENSITIES, _RATES = (1e-3, 1e3), (1e-4, 1.6)
_MOST_DOTS = 2000


def roofline(data: Any, *, ax: Axes | None = None) -> Axes:
    """A job's samples, or a fleet's jobs, under the roofs. Both axes are relative to the GPU's own peaks.

    Points beyond the axes are drawn at their edge. Many jobs are drawn as a density.
    """
    if is_job(data):
        pipe, dram = pl.col("pipe"), pl.col("dram_active")
        bound = pl.when(pipe > dram).then(pl.lit("compute")).otherwise(pl.lit("memory"))
        points, noun = data._picture.points.select(bound=bound, intensity=pipe / dram, rate=pipe), "samples"
    else:
        jobs = data.kept if isinstance(data, Study) else load_job_table(data)
        points, noun = workload.roofline_points(jobs), "jobs"
    if points.is_empty():
        raise nothing_to_plot(f"no {noun} have both pipe and DRAM activity")
    points = points.with_columns(pl.col("intensity").clip(*_INTENSITIES), pl.col("rate").clip(*_RATES))

    ax = axes(ax, "Arithmetic intensity (multiples of the ridge)", "Arithmetic rate (fraction of peak)")
    if noun == "jobs" and points.height > _MOST_DOTS:
        _density(ax, points)
    else:
        scatter_by_class(ax, points, "intensity", "rate", f"{{bound}}-bound {noun}", clip_on=False)
    ax.plot([_INTENSITIES[0], 1, _INTENSITIES[1]], [_INTENSITIES[0], 1, 1], color=INK, linewidth=1.3)
    ax.axvline(1, color=INK, linewidth=0.7, linestyle=":")
    ax.text(0.15, 0.2, "bandwidth roof", ha="right", fontsize="small")
    ax.text(_INTENSITIES[1], 0.85, "arithmetic roof", ha="right", va="top", fontsize="small")
    ax.set(xlim=_INTENSITIES, ylim=_RATES)
    return ax


def _density(ax: Axes, points: pl.DataFrame) -> None:
    scales: dict[str, Any] = {"xscale": "log", "yscale": "log", "extent": np.log10([*_INTENSITIES, *_RATES])}
    cells = ax.hexbin(points["intensity"], points["rate"], gridsize=60, mincnt=1, norm="log", linewidths=0, **scales)
    bar = ax.figure.colorbar(cells, ax=ax, label="Jobs", pad=0.02, format="{x:,.0f}")
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    log_axes(ax, "xy")


def hours(data: Any, *, ax: Axes | None = None) -> Axes:
    """Where the GPU-hours of a job or a fleet went."""
    table = accounting.hours(data.to_frame() if is_job(data) else as_study(data).jobs)
    ax = axes(ax, "GPU-hours", "", height=2.8)
    rows = table.select("gpu_hours", pl.col("share").fill_null(0)).rows()
    labels = [f"{figure(spent)} ({percent(share)})" for spent, share in rows]
    labelled_bars(ax, table["part"], table["gpu_hours"], labels, [HOUR_COLOURS[part] for part in table["part"]])
    ax.margins(x=0.28)
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: figure(value)))
    ax.locator_params(axis="x", nbins=4)
    return ax
