"""Plots of a fleet."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, StrMethodFormatter

from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.core.schema import JOULES_PER_KWH
from gputelemetry.core.text import figure, percent
from gputelemetry.fleet import accounting, class_energy, workload
from gputelemetry.plot import style
from gputelemetry.plot.inputs import as_study, is_job, nothing_to_plot, table_of
from gputelemetry.plot.layout import axes, colour_bar, is_narrow, legend_above, note_size, room
from gputelemetry.plot.style import BLUE, GREEN, INK, ORANGE, VERMILION

_LINES = ((BLUE, "-"), (ORANGE, "--"), (GREEN, "-."), (VERMILION, ":"))


def hours(data: Any, *, ax: Axes | None = None) -> Axes:
    """Plot where the GPU-hours of a job or a fleet went.

    >>> gt.plot.hours(gt.classify("data/sample/one_job.csv")).figure.savefig("hours.png")
    """
    check_arguments(hours, locals())
    table = accounting.hours(data.to_frame() if is_job(data) else as_study(data).jobs)
    ax = axes(ax, "GPU-hours", "", height=2.8)
    rows = table.select("gpu_hours", pl.col("share").fill_null(0)).rows()
    labels = [f"{figure(spent)} ({percent(share)})" for spent, share in rows]
    colours = [style.HOUR_COLOURS[part] for part in table["part"]]
    style.labelled_bars(ax, table["part"], table["gpu_hours"], labels, colours)
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: figure(value)))
    ax.locator_params(axis="x", nbins=3 if is_narrow(ax) else 4)
    return ax


def sizes(fleet: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the share of jobs and of GPU-hours, and the mean activity, by size of job.

    >>> jobs = gt.characterize(gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt"))
    >>> gt.plot.sizes(jobs).figure.savefig("sizes.png")
    """
    check_arguments(sizes, locals())
    table = table_of(fleet, "sizes")
    ax, at = axes(ax, "GPUs in the job", "Percent"), np.arange(table.height)
    ax.bar(at - 0.2, 100 * table["job_share"], 0.4, color=BLUE, label="share of jobs")
    ax.bar(at + 0.2, 100 * table["gpu_hour_share"], 0.4, color=ORANGE, label="share of GPU-hours")
    ax.plot(at, 100 * table["activity_mean"], color=INK, marker="o", label="mean activity")
    ax.set_xticks(at, table["gpus"])
    legend_above(ax)
    return ax


def pipes(fleet: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the commonest combinations of arithmetic pipes.

    >>> jobs = gt.characterize(gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt"))
    >>> gt.plot.pipes(jobs).figure.savefig("pipes.png")
    """
    check_arguments(pipes, locals())
    table = table_of(fleet, "pipes").head(10)
    ax = axes(ax, "Share of jobs (%)", "Pipes used")
    style.labelled_bars(ax, table["pipes"], 100 * table["job_share"], list(map(percent, table["job_share"])), BLUE)
    return ax


def _distributions(ax: Axes, groups: dict[str, pl.Series]) -> Axes:
    """Draw cumulative distributions over 0 to 1 or 100, thinned to what a line can show."""
    for number, (name, values) in enumerate(groups.items()):
        colour, dashes = _LINES[number % len(_LINES)]
        grid = np.linspace(*ax.get_xlim(), 401)
        below = 100 * np.searchsorted(np.sort(values.to_numpy()), grid, side="right") / len(values)
        ax.step(grid, below, where="post", color=colour, linestyle=dashes, label=f"{name} (n = {len(values):,})")
    ax.set_ylim(0, 102)
    ax.grid(alpha=0.3)
    legend_above(ax)
    return ax


def imbalance(fleet: Any, kind: str = "spatial", *, ax: Axes | None = None) -> Axes:
    """Plot the distribution of "spatial" or "temporal" imbalance, by band of mean activity.

    >>> jobs = gt.characterize(gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt"))
    >>> gt.plot.imbalance(jobs, "temporal").figure.savefig("imbalance.png")
    """
    check_arguments(imbalance, locals())
    if kind not in ("spatial", "temporal"):
        raise TelemetryError(f"there is no {quoted(kind)} imbalance.", "Choose spatial or temporal.")
    jobs = as_study(fleet).kept.drop_nulls(f"{kind}_imbalance").filter(pl.col("gpus") > int(kind == "spatial"))
    if jobs.is_empty():
        raise nothing_to_plot(f"no job has a {kind} imbalance")
    bands = jobs.select(workload.band(), value=f"{kind}_imbalance").sort("activity").partition_by("activity")
    ax = axes(ax, f"{kind.capitalize()} imbalance (0 is even)", "Jobs at or below (%)")
    ax.set_xlim(0, 1)
    return _distributions(ax, {f"activity {band['activity'][0]}": band["value"] for band in bands})


def memory(fleet: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the distribution of peak HBM use, for the commonest capacities.

    >>> jobs = gt.characterize(gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt"))
    >>> gt.plot.memory(jobs).figure.savefig("memory.png")
    """
    check_arguments(memory, locals())
    studied = as_study(fleet)
    capacities = table_of(studied, "memory").top_k(len(_LINES), by="jobs")["capacity_gib"].sort()
    peaks = studied.kept.select(workload.capacity_gib(), peak=100 * pl.col("hbm_peak_fraction").clip(0, 1)).drop_nulls()
    ax = axes(ax, "Peak HBM use (% of capacity)", "Jobs at or below (%)")
    ax.set_xlim(0, 100)
    return _distributions(ax, {f"{size} GiB": peaks.filter(capacity_gib=size)["peak"] for size in capacities})


def correlations(fleet: Any, *, ax: Axes | None = None) -> Axes:
    """Rank correlations between the jobs' mean counters.

    >>> jobs = gt.characterize(gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt"))
    >>> gt.plot.correlations(jobs).figure.savefig("correlations.png")
    """
    check_arguments(correlations, locals())
    table = table_of(fleet, "correlations")
    names = [name for name in workload.CORRELATED if name in table["first"] or name in table["second"]]
    grid = np.full((len(names) - 1, len(names) - 1), np.nan)
    ax = axes(ax, "", "", height=5)
    has_room_for_figures = room(ax)[0] > 1.8 + 0.35 * len(grid)
    for first, second, rho in table.select("first", "second", "rho").rows():
        row, column = names.index(second) - 1, names.index(first)
        grid[row, column] = rho
        if has_room_for_figures:
            colour = "white" if abs(rho) > 0.6 else INK
            ax.text(column, row, f"{rho:z.2f}", ha="center", va="center", fontsize=7, color=colour)
    colour_bar(ax, ax.imshow(grid, cmap="RdBu", vmin=-1, vmax=1, aspect="auto"), "Spearman's rho")
    size = 6 if is_narrow(ax) else note_size(ax)
    slant: dict[str, Any] = {"rotation": 90} if is_narrow(ax) else {"rotation": 40, "ha": "right"}
    ax.set_xticks(range(len(grid)), names[:-1], fontsize=size, **slant)
    ax.set_yticks(range(len(grid)), names[1:], fontsize=size)
    return ax


def energy(fleet: Any, *, ax: Axes | None = None) -> Axes:
    """Plot each job's energy against its GPU-hours, by class.

    >>> jobs = gt.characterize(gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt"))
    >>> gt.plot.energy(jobs).figure.savefig("energy.png")
    """
    check_arguments(energy, locals())
    studied = as_study(fleet)
    table_of(studied, "energy_by_size")
    jobs = class_energy.comparable(studied.kept).with_columns(kwh=pl.col("energy_j") / JOULES_PER_KWH)
    ax = axes(ax, "GPU-hours", "Energy (kWh)")
    style.scatter_by_class(ax, jobs, "gpu_hours", "kwh", "{bound}-bound (n = {count:,})", rasterized=True)
    return ax


def energy_rates(fleet: Any, *, ax: Axes | None = None) -> Axes:
    """Plot energy per GPU-hour by class, in bins of GPU-hours: the median, the quartiles, and the number of jobs.

    >>> jobs = gt.characterize(gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt"))
    >>> gt.plot.energy_rates(jobs).figure.savefig("energy_rates.png")
    """
    check_arguments(energy_rates, locals())
    table = table_of(fleet, "energy_by_size")
    ax = axes(ax, "GPU-hours", "Energy (Wh per GPU-hour)")
    for is_upper, (name, (colour, marker)) in zip((True, False), style.CLASS_STYLES.items(), strict=True):
        own = table.filter(bound=name)
        centres = (own["gpu_hours_from"] * 10 ** (0.2 if is_upper else 0.3)).to_numpy()
        low, median, high = (own[f"wh_per_gpu_hour_{part}"].to_numpy() for part in ("p25", "median", "p75"))
        spread = [median - low, high - median]
        ax.errorbar(centres, median, spread, color=colour, marker=marker, linewidth=1, capsize=2, label=f"{name}-bound")
        for centre, edge, count in zip(centres, high if is_upper else low, own["jobs"], strict=True):
            offset = (0, 4 if is_upper else -10)
            ax.annotate(
                f"{count:,}", (centre, edge), offset, textcoords="offset points", ha="center", fontsize=7, color=colour
            )
    style.log_axes(ax, "x")
    ax.set_ylim(0, 1.1 * ax.get_ylim()[1])
    legend_above(ax)
    return ax


def daily(fleet: Any, *, ax: Axes | None = None) -> Axes:
    """Plot where each day's GPU-hours went.

    >>> jobs = gt.characterize(gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt"))
    >>> gt.plot.daily(jobs).figure.savefig("daily.png")
    """
    check_arguments(daily, locals())
    table = table_of(studied := as_study(fleet), "daily")
    ax = axes(ax, f"Day ({studied.asked.tz})", "GPU-hours")
    days, below = table["day"].to_numpy(), np.zeros(table.height)
    for part, colour in style.HOUR_COLOURS.items():
        ax.bar(days, table[f"hours_{part}"], 0.85, bottom=below, color=colour, label=part)
        below += table[f"hours_{part}"].to_numpy()
    ax.set_ylim(bottom=0)
    ax.set_xticks(days[:: -(-table.height // (4 if is_narrow(ax) else 6))])
    ax.xaxis.set_major_formatter(dates.DateFormatter("%d %b"))  # type: ignore[no-untyped-call]
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    legend_above(ax)
    return ax
