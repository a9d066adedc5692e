"""Plots that serve for one job and for a fleet."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import FuncFormatter, NullFormatter

from gputelemetry.api.profile import JobProfile
from gputelemetry.core.text import figure, percent
from gputelemetry.insight import accounting, workload
from gputelemetry.insight.job_table import load_job_table
from gputelemetry.insight.study import FleetStudy
from gputelemetry.plot.style import (
    CLASS_STYLES,
    HOUR_COLOURS,
    INK,
    as_study,
    axes,
    legend_above,
    log_axes,
    nothing_to_plot,
)

_INTENSITIES, _RATES = (1e-3, 1e3), (1e-4, 1.6)
_MOST_DOTS = 2000


def roofline(data: Any, *, ax: Axes | None = None) -> Axes:
    """A job's samples, or a fleet's jobs, under the roofs. Both axes are relative to the GPU's own peaks.

    Points beyond the axes are drawn at their edge. Many jobs are drawn as a density.
    """
    if isinstance(data, JobProfile):
        pipe, dram = pl.col("pipe"), pl.col("dram_active")
        bound = pl.when(pipe > dram).then(pl.lit("compute")).otherwise(pl.lit("memory"))
        points, noun = data._picture.points.select(bound=bound, intensity=pipe / dram, rate=pipe), "samples"
    else:
        points, noun = (
            workload.roofline_points(data.kept if isinstance(data, FleetStudy) else load_job_table(data)),
            "jobs",
        )
    if points.is_empty():
        raise nothing_to_plot(f"no {noun} have both pipe and DRAM activity")
    points = points.with_columns(pl.col("intensity").clip(*_INTENSITIES), pl.col("rate").clip(*_RATES))

    ax = axes(ax, "Arithmetic intensity (multiples of the ridge)", "Arithmetic rate (fraction of peak)")
    if noun == "jobs" and points.height > _MOST_DOTS:
        extent = (*np.log10(_INTENSITIES), *np.log10(_RATES))
        density = ax.hexbin(
            points["intensity"],
            points["rate"],
            xscale="log",
            yscale="log",
            gridsize=60,
            extent=extent,
            mincnt=1,
            norm=LogNorm(),
            linewidths=0,
        )
        bar = ax.figure.colorbar(
            density, ax=ax, label="Jobs", pad=0.02, format=FuncFormatter(lambda value, _: f"{value:,.0f}")
        )
        bar.ax.yaxis.set_minor_formatter(NullFormatter())
    else:
        for name, (colour, marker) in CLASS_STYLES.items():
            own = points.filter(bound=name)
            label = f"{name}-bound {noun}"
            ax.scatter(
                own["intensity"],
                own["rate"],
                s=14,
                color=colour,
                marker=marker,
                alpha=0.55,
                linewidths=0,
                label=label,
                clip_on=False,
            )
        legend_above(ax, 2, markerscale=1.6)
    log_axes(ax, "xy")
    ax.plot([_INTENSITIES[0], 1, _INTENSITIES[1]], [_INTENSITIES[0], 1, 1], color=INK, linewidth=1.3)
    ax.axvline(1, color=INK, linewidth=0.7, linestyle=":")
    ax.text(0.15, 0.2, "bandwidth roof", ha="right", fontsize="small")
    ax.text(_INTENSITIES[1], 0.85, "arithmetic roof", ha="right", va="top", fontsize="small")
    ax.set(xlim=_INTENSITIES, ylim=_RATES)
    return ax


def hours(data: Any, *, ax: Axes | None = None) -> Axes:
    """Where the GPU-hours of a job or a fleet went."""
    table = accounting.hours(data.to_frame() if isinstance(data, JobProfile) else as_study(data).jobs)
    ax = axes(ax, "GPU-hours", "", height=2.8)
    bars = ax.barh(table["part"], table["gpu_hours"], color=[HOUR_COLOURS[part] for part in table["part"]])
    rows = table.select("gpu_hours", pl.col("share").fill_null(0)).rows()
    ax.bar_label(bars, [f"{figure(spent)} ({percent(share)})" for spent, share in rows], padding=3, fontsize="small")
    ax.invert_yaxis()
    ax.margins(x=0.28)
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: figure(value)))
    ax.locator_params(axis="x", nbins=4)
    return ax
