"""Tables for a terminal."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import polars as pl
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure, percent, printable

_LARGEST_JOBS = 15
_NO_FOLDING = 10_000
Shown = Mapping[str, tuple[str, Callable[[Any], str]]]  # for each column to show, its heading and how to spell a value
_OF_PARTS: Shown = {
    "duration_s": ("seconds", figure),
    "bound": ("class", str),
    "activity_mean": ("activity", percent),
    "roof_fraction": ("of roof", percent),
    "spatial_imbalance": ("imbalance", "{:.2f}".format),
    "steadiness": ("steady", "{:.2f}".format),
    "hbm_peak_mib": ("HBM GiB", lambda mib: f"{mib / 1024:.1f}"),
    "energy_wh_per_gpu_hour": ("W per GPU", figure),
    "energy_j": ("Wh", lambda joules: figure(joules / 3600)),
}


def spelled(table: pl.DataFrame, shown: Shown) -> list[list[str]]:
    """Spell a table as text: a row of headings, and then the cells of each row."""
    rows = [
        ["-" if row[name] is None else spell(row[name]) for name, (_, spell) in shown.items()]
        for row in table.iter_rows(named=True)
    ]
    return [[heading for heading, _ in shown.values()], *rows]


def in_columns(rows: Iterable[Sequence[str]], *, indent: int = 0, width: int = _NO_FOLDING) -> str:
    """Lay rows out as plain text in aligned columns, which wrap at `width`."""
    grid, text = Table.grid(padding=(0, 2)), io.StringIO()
    for row in rows:
        grid.add_row(*(Text(printable(cell), overflow="fold") for cell in row))
    Console(file=text, width=width - indent, force_terminal=False, force_jupyter=False).print(grid)
    return "\n".join((" " * indent + line).rstrip() for line in text.getvalue().splitlines())


def print_table(table: pl.DataFrame) -> None:
    shown = Table(box=None, pad_edge=False, header_style="bold")
    for name, dtype in table.schema.items():
        shown.add_column(Text(printable(name)), justify="right" if dtype.is_numeric() else "left", overflow="fold")
    for row in table.iter_rows():
        shown.add_row(*(Text(_cell(value)) for value in row))
    console = Console()
    # A file or a pipe has no width to fold at.
    (console if console.is_terminal else Console(width=_NO_FOLDING)).print(shown)


def print_parts(parts: pl.DataFrame) -> None:
    """Print a job's parts: their keys, which come before `duration_s`, and their main metrics."""
    keys = parts[:, : parts.get_column_index("duration_s")]
    headings, *rows = spelled(parts, _OF_PARTS)
    print_table(keys.hstack(pl.DataFrame(rows, headings, orient="row")))


def print_overview(jobs: pl.DataFrame) -> None:
    """Print a job table in brief: its classes, and its largest jobs."""
    if jobs.is_empty():
        return
    print(f"{counted(jobs.height, 'job')}, {jobs['gpu_hours'].sum():,.1f} GPU-hours\n")
    classes = jobs.group_by(pl.col("bound").alias("class")).agg(
        pl.len().alias("jobs"),
        pl.col("gpu_hours").sum().alias("GPU-hours"),
        pl.col("activity_mean").median().alias("median activity"),
        pl.col("energy_wh_per_gpu_hour").median().alias("median Wh/GPU-hour"),
    )
    print_table(classes.sort("GPU-hours", "class", descending=True).with_columns(pl.col(pl.Float64).round(2)))
    print("\nThe largest jobs\n" if jobs.height > _LARGEST_JOBS else "")
    largest = jobs.sort("gpu_hours", descending=True, maintain_order=True).head(_LARGEST_JOBS)
    largest = largest.with_columns(pl.col("findings").list.join(", "))
    names = {
        "job_id": "job",
        "gpus": "GPUs",
        "gpu_hours": "GPU-h",
        "bound": "class",
        "activity_mean": "activity",
        "spatial_imbalance": "imbalance",
        "steadiness": "steady",
        "hbm_peak_fraction": "HBM",
        "findings": "findings",
    }
    print_table(largest.select(*names).rename(names).with_columns(pl.col(pl.Float64).round(2)))


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if isinstance(value, float) and value == round(value, 2) else printable(value)
