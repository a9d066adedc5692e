"""What all plots share. The colours are Okabe and Ito's, which readers with any colour vision can tell apart."""

from typing import Any

import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullFormatter

from gputelemetry.core.text import printable

BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PURPLE, GREY, INK = "#56B4E9", "#CC79A7", "#BBBBBB", "#333333"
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
    spacing: dict[str, Any] = {"borderaxespad": 0.2, "columnspacing": 1.2, "handlelength": 1.4, **options}
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, frameon=False, fontsize="small", **spacing)


def scatter_by_class(ax: Axes, points: pl.DataFrame, x: str, y: str, label: str, **style: Any) -> None:
    """Dots on log axes. `label` may hold `{bound}` and `{count}`."""
    size = 14 if points.height < 2000 else 5
    for name, (colour, marker) in CLASS_STYLES.items():
        own = points.filter(bound=name)
        text = label.format(bound=name, count=own.height)
        ax.scatter(own[x], own[y], size, colour, marker=marker, alpha=0.5, linewidths=0, label=text, **style)
    log_axes(ax, "xy")
    legend_above(ax, 2, markerscale=(40 / size) ** 0.5)


def labelled_bars(ax: Axes, names: pl.Series, values: pl.Series, labels: list[str], colour: str | list[str]) -> None:
    """Horizontal bars, the first on top."""
    ax.bar_label(ax.barh(names, values, color=colour), labels, padding=3, fontsize="small")
    ax.invert_yaxis()


def as_label(text: str) -> str:
    """Users' text, kept from being typeset as mathematics or from crowding out the plot."""
    text = printable(text)
    return (text if len(text) <= 26 else "..." + text[-23:]).replace("$", r"\$")
