"""The table of a job's parts, for a terminal."""

from collections.abc import Callable
from typing import Any

import polars as pl

from gputelemetry.core.text import figure, percent
from gputelemetry.report.terminal import print_table

_SHOWN: dict[str, tuple[str, Callable[[Any], str]]] = {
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


def print_parts(parts: pl.DataFrame) -> None:
    """The keys, which come before `duration_s`, and the main metrics."""
    keys = parts[:, : parts.get_column_index("duration_s")]
    cells = [
        pl.Series(heading, [None if value is None else spell(value) for value in parts[name]], pl.String)
        for name, (heading, spell) in _SHOWN.items()
    ]
    print_table(keys.hstack(cells))
