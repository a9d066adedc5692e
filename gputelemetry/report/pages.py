"""HTML pages. Each is one file with its pictures inside, and needs neither a network nor scripts."""

import base64
import io
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import jinja2
import polars as pl
from matplotlib.figure import Figure

from gputelemetry import plot
from gputelemetry.core.text import figure, percent, printable
from gputelemetry.core.version import __version__
from gputelemetry.insight.headlines import describe_ratio
from gputelemetry.insight.study import Study
from gputelemetry.plot.cascade import cascade_height
from gputelemetry.plot.inputs import Job, NothingToPlotError
from gputelemetry.plot.job import heatmap_height
from gputelemetry.report import verdict

_FRACTIONS = ("share", "activity_", "peak_median", "at_most_half", "over_90_percent")
_WORDS = {"gpu": "GPU", "gpus": "GPUs", "kwh": "kWh", "gib": "(GiB)", "wh": "Wh", "bound": "class", "id": "finding"}


def fleet_page(study: Study, method: str | None, *, whole: bool = True) -> str:
    jobs = study.jobs
    first, last = jobs.select(pl.col("start").min(), pl.col("end").max()).row(0)
    clusters = jobs["cluster"].drop_nulls().unique().sort()
    return _render(
        "fleet.html",
        whole,
        jobs,
        title="GPU report" + (f": {', '.join(clusters.head(3))}" if len(clusters) else ""),
        period=f"{first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC" if first and last else None,
        study=study,
        method=method,
        inferred_jobs=study._inferred_jobs,
        ratio=None if study.energy_ratio.is_empty() else describe_ratio(study.energy_ratio),
    )


def job_page(job: Job, method: str, *, whole: bool = True) -> str:
    row = job.to_dict()
    words: dict[str, Any] = {
        "title": verdict.headline(row),
        "facts": verdict.facts(row),
        "findings": verdict.findings(row),
    }
    words |= {"explanation": verdict.explanation(row), "cascade_height": cascade_height(job)}
    return _render(
        "job.html", whole, job.to_frame(), job=job, method=method, heatmap_height=heatmap_height(row["gpus"]), **words
    )


def comparison_page(summary: str, rows: list[tuple[str, ...]], a: Job, b: Job, method: str, *, whole: bool) -> str:
    jobs = pl.concat([a.to_frame(), b.to_frame()], how="diagonal_relaxed")
    return _render("comparison.html", whole, jobs, title=summary, rows=rows, method=method, runs={"A": a, "B": b})


def _render(template: str, whole: bool, jobs: pl.DataFrame, **values: Any) -> str:
    """Without `whole`, give only the part that a notebook puts in a cell."""
    is_simulated = "simulated" in jobs["cluster"]
    return _templates().get_template(template).render(whole=whole, is_simulated=is_simulated, **values)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gputelemetry.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value, keep_lines=True) if type(value) is str else value,
    )
    templates.globals.update(plot=plot, draw=_draw, version=__version__)
    templates.filters.update(heading=_heading, cell=_cell, figure=figure, percent=percent)
    return templates


def _draw(function: Callable[..., Any], *arguments: Any, size: tuple[float, float]) -> dict[str, str]:
    """A plot as the `source` of an image, or the `reason` why there is none."""
    canvas, image = Figure(size, layout="constrained"), io.BytesIO()
    try:
        function(*arguments, ax=canvas.subplots())
    except NothingToPlotError as error:
        return {"reason": error.cause}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a node's name in a script that the font lacks
        canvas.savefig(image, format="png", dpi=160)
    return {"source": "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()}


def _heading(column: str) -> str:
    words = " ".join(_WORDS.get(word, word) for word in column.split("_")).replace("GPU hour", "GPU-hour")
    return words if words.startswith("kWh") else words[0].upper() + words[1:]


def _cell(value: Any, column: str) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        if column.startswith(("spatial", "temporal")):
            return f"{value:.2f}"
        return percent(value) if any(word in column for word in _FRACTIONS) else figure(value)
    return f"{value:,}" if isinstance(value, int) else str(value)
