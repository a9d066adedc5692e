"""What all plots share. The colours are Okabe and Ito's, which readers with any colour vision can tell apart."""

from typing import Any

import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullFormatter

from gputelemetry.core.errors import TelemetryError
from gputelemetry.core.text import printable
from gputelemetry.insight.study import FleetStudy, study

BLUE, ORANGE, GREEN, VERMILION, SKY, PURPLE, YELLOW = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#56B4E9",
    "#CC79A7",
    "#F0E442",
)
GREY, INK = "#BBBBBB", "#333333"
CLASS_STYLES = {"memory": (BLUE, "o"), "compute": (VERMILION, "^")}
HOUR_COLOURS = {
    "busy": BLUE,
    "imbalance": ORANGE,
    "stalled": SKY,
    "startup": GREEN,
    "tail": PURPLE,
    "unused": VERMILION,
    "unobserved": GREY,
}


def axes(ax: Axes | None, xlabel: str, ylabel: str, height: float = 3.6) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=(6.4, height), layout="constrained")
    ax.set(xlabel=xlabel, ylabel=ylabel, axisbelow=True)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def log_axes(ax: Axes, which: str) -> None:
    """Log scales labelled in plain numbers."""
    for name in which:
        ax.set(**{f"{name}scale": "log"})
        axis = ax.xaxis if name == "x" else ax.yaxis
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1000 else f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())


def legend_above(ax: Axes, columns: int, **options: Any) -> None:
    ax.legend(
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=columns,
        frameon=False,
        fontsize="small",
        borderaxespad=0.2,
        columnspacing=1.2,
        handlelength=1.4,
        **options,
    )


def as_label(text: str) -> str:
    """Users' text, kept from being typeset as mathematics or from crowding out the plot."""
    text = printable(text)
    return (text if len(text) <= 26 else "..." + text[-23:]).replace("$", r"\$")


def as_study(fleet: Any) -> FleetStudy:
    return fleet if isinstance(fleet, FleetStudy) else study(fleet)


def table_of(fleet: FleetStudy, name: str) -> pl.DataFrame:
    if name in fleet.omitted:
        raise nothing_to_plot(fleet.omitted[name])
    return fleet.tables[name]


class NothingToPlotError(TelemetryError):
    """The data lacks what a plot needs. A page then says so in its place."""


def nothing_to_plot(reason: str) -> NothingToPlotError:
    cure = "Collect those counters; for short jobs, plot gt.study(table, min_duration=0)."
    return NothingToPlotError(f"{reason}.", cure)
