"""Plot the training tools' results. Each function takes `ax=`, or makes a figure, and returns the axes."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.errors import TelemetryError
from gputelemetry.core.text import figure
from gputelemetry.plot.layout import axes, is_narrow, legend_above, note_size, room, wrapped
from gputelemetry.plot.style import BLUE, GREEN, GREY, INK, ORANGE, VERMILION, as_label
from gputelemetry.training.collocation import Collocation
from gputelemetry.training.memory_fit import MemoryModel, capacity_of
from gputelemetry.training.power import PowerModel
from gputelemetry.training.sweep import WorkerSweep
from gputelemetry.training.tables import UserTable

__all__ = ["collocation", "epochs", "memory", "power", "workers"]

_MOST_PAIRS = 20


def epochs(table: Any, *, ax: Axes | None = None) -> Axes:
    """Plot each epoch's time computing and waiting, from `training.epochs`. If there is room, bars show their energy.

    >>> table = gt.training.epochs({"epoch": [0, 1], "wait_s": [9, 2], "compute_s": [20, 20]})
    >>> gt.training.plot.epochs(table).figure.savefig("epochs.png")
    """
    check_arguments(epochs, locals())
    rows = UserTable(table, "the table of epochs", ("epoch", "compute_s", "wait_s"))
    epoch, compute_s, wait_s = (rows.numbers(name) for name in ("epoch", "compute_s", "wait_s"))
    ax = axes(ax, "Epoch", "Time (s)", height=3)
    ax.bar(epoch, compute_s, color=BLUE, label="computing")
    bars = ax.bar(epoch, wait_s, bottom=compute_s, color=ORANGE, label="waiting for data")
    if rows.height <= 2 * (room(ax)[0] - 0.5):
        energies = rows.numbers("energy_j", optional=True)
        labels = ["" if j is None else f"{figure(j / 1000)} kJ" if j >= 1000 else f"{figure(j)} J" for j in energies]
        ax.bar_label(bars, labels, padding=2, fontsize=note_size(ax))
    ax.set_ylim(0, 1.12 * (compute_s + wait_s).to_numpy().max() or 1)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    legend_above(ax)
    return ax


def power(model: PowerModel, *, ax: Axes | None = None) -> Axes:
    """Plot energy against time over the profiled range, and mark the best setting for each.

    >>> profile = {"limit_w": [100, 150, 300], "time_s": [40, 20, 16], "power_w": [100, 145, 250]}
    >>> gt.training.plot.power(gt.training.fit_power(profile)).figure.savefig("power.png")
    """
    check_arguments(power, locals())
    ax = axes(ax, "Time (s)", "Energy (J)")
    grid = model._evaluate(model._grid()).drop_nulls().sort(model._varied)
    if len(model._varied) == 1:
        ax.plot(grid["time_s"], grid["energy_j"], color=BLUE, label="predicted")
    else:
        ax.scatter(grid["time_s"], grid["energy_j"], s=3, color=GREY, linewidths=0, rasterized=True, label="predicted")
    ax.plot(model.profile["time_s"], model.profile["energy_j"], "o", color=INK, markersize=5, label="profiled")
    for goal, colour, marker in (("energy", GREEN, "D"), ("time", VERMILION, "s")):
        best = model.best(goal)
        setting = ", ".join(f"{as_label(name)} {best[name]:.4g}" for name in model._varied)
        label = wrapped(f"least {goal}: {setting}", room(ax)[0] - 1.4, note_size(ax))
        style: dict[str, Any] = {"markerfacecolor": "none", "markersize": note_size(ax), "markeredgewidth": 1.5}
        ax.plot(best["time_s"], best["energy_j"], marker, color=colour, label=label, **style)
    ax.margins(0.08)
    ax.yaxis.set_major_formatter("{x:,.10g}")  # a factor such as 1e6 would be put where the legend is
    legend_above(ax)
    return ax


def workers(sweep: WorkerSweep, *, ax: Axes | None = None) -> Axes:
    """Plot the throughput at each count of workers, the band that counts as good enough, and the choice.

    >>> sweep = gt.training.choose_workers({"workers": [0, 2, 4, 8], "throughput": [100, 180, 290, 300]})
    >>> gt.training.plot.workers(sweep).figure.savefig("workers.png")
    """
    check_arguments(workers, locals())
    counts, rates = sweep.trials["workers"].to_list(), sweep.trials["throughput"].to_numpy()
    ax = axes(ax, "Workers", "Throughput (% of the best)", height=3)
    band = f"within {sweep.tolerance * 100:g}% of the best"
    ax.axhspan(100 * (1 - sweep.tolerance), 100, color=GREY, alpha=0.5, linewidth=0, label=band)
    shares, chosen = 100 * rates / rates.max(), counts.index(sweep.workers)
    ax.plot(shares, "o-", color=BLUE, label="measured")
    ax.plot(chosen, shares[chosen], "D", color=GREEN, markersize=9, label="choice")
    every = -(-len(counts) // int(4 * room(ax)[0]))
    ax.set_xticks(range(0, len(counts), every), map(str, counts[::every]))
    ax.set_ylim(0, 108)
    legend_above(ax)
    return ax


def memory(model: MemoryModel, *, gpu: float | str | None = None, ax: Axes | None = None) -> Axes:
    """Plot one model's peak against batch size, to twice the largest run; for several models, measured against fitted.

    >>> model = gt.training.fit_memory({"batch_size": [8, 32, 64], "peak_mib": [2000, 5000, 9000]})
    >>> gt.training.plot.memory(model, gpu="T4").figure.savefig("memory.png")
    """
    check_arguments(memory, locals())
    runs = model.runs.select(model._features)
    if not model._varied:
        ax = axes(ax, "Batch size", "Peak memory (GiB)")
        sizes = np.unique(np.linspace(1, 2 * runs["batch_size"].to_numpy().max(), 200).round())
        fitted = model._evaluate(runs[[0] * len(sizes)].with_columns(batch_size=sizes))
        x, measured_x = fitted["batch_size"], runs["batch_size"]
        ax.set_ylim(0, 1.08 * max(fitted["request_mib"].to_numpy().max(), capacity_of(gpu) if gpu else 0) / 1024)
    else:
        ax = axes(ax, "Fitted peak (GiB)", "Peak memory (GiB)")
        fitted = model._evaluate(runs)
        measured_x, fitted = fitted["peak_mib"] / 1024, fitted.sort("peak_mib")
        x = fitted["peak_mib"] / 1024
    ax.fill_between(x, fitted["peak_mib"] / 1024, fitted["request_mib"] / 1024, color=GREY, alpha=0.5, label="margin")
    ax.plot(x, fitted["peak_mib"] / 1024, color=BLUE, label="fit")
    size = 5 if runs.height < 100 else 2
    ax.plot(measured_x, model.runs["peak_mib"] / 1024, "o", color=INK, markersize=size, label="runs")
    if gpu is not None:
        ax.axhline(capacity_of(gpu) / 1024, color=VERMILION, linestyle="--", linewidth=1, label="capacity")
    legend_above(ax)
    return ax


def collocation(screen: Collocation, *, ax: Axes | None = None) -> Axes:
    """Plot the summed activity of the plan's first pairs, which are its longest.

    >>> solo = {"job_id": ["a", "b"], "activity_mean": [0.3, 0.4], "hbm_peak_mib": 5000, "gpu_hours": 8}
    >>> gt.training.plot.collocation(gt.training.collocate(solo, gpu="T4")).figure.savefig("pairs.png")
    """
    check_arguments(collocation, locals())
    if screen.plan.is_empty():
        cure = "See the reasons in its pairs (--all-pairs)."
        raise TelemetryError("no pair passed the screen, so there is nothing to plot.", cure)
    label, pairs = "Activity alone (%): a screen, not a forecast", min(screen.plan.height, _MOST_PAIRS)
    ax = axes(ax, label, "", height=1.5 + 0.25 * pairs)
    plan = screen.plan.head(min(pairs, max(int(7 * (room(ax)[1] - 0.9)), 1)))
    activities = dict(screen.jobs.select("job", 100 * pl.col("activity")).rows())
    first, second = ([activities[job] for job in plan[side]] for side in ("job_a", "job_b"))
    rows = range(plan.height)
    ax.barh(rows, first, color=BLUE, label="first job")
    ax.barh(rows, second, left=first, color=ORANGE, label="second job")
    ax.axvline(100 * screen._max_activity, color=INK, linestyle="--", linewidth=1, label="limit")
    longest = min(int(3 * room(ax)[0]), 26)
    names = [f"{as_label(a, longest)} + {as_label(b, longest)}" for a, b in plan.select("job_a", "job_b").rows()]
    ax.set_yticks(rows, names, fontsize=note_size(ax))
    ax.invert_yaxis()
    if is_narrow(ax):  # centred under the bars, it would run past the edge
        ax.xaxis.label.set(x=1, horizontalalignment="right")
    title = f"The first {plan.height} of {screen.plan.height:,} pairs" * (plan.height < screen.plan.height)
    legend_above(ax, title=title, from_right=True)
    return ax
