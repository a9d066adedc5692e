"""The picture of a job whose samples are gone, from its rows of `gpu_hours`."""

import polars as pl

from gputelemetry.insight.picture import Picture

_BINS = 120  # far more than it has hours, so that their edges fall where the clock's do
_MEANS = ("activity", "power_w", "sm_clock_mhz", "gpu_temp_c")


def coarse_picture(hours: pl.DataFrame, start: int, end: int) -> Picture:
    """Each bin has the means of the hour in which its middle lies."""
    width = max((end - start) / _BINS, 1)
    first, after = (
        ((pl.col(edge).cast(pl.Int64) - start) / width - 0.5).ceil().clip(0, _BINS) for edge in ("start", "end")
    )
    means = {name: pl.col(f"{name}_mean") for name in _MEANS if hours[f"{name}_mean"].count()}
    cells = hours.select("node", "gpu", bin=pl.int_ranges(first.cast(pl.Int64), after.cast(pl.Int64)), **means)
    return Picture(cells.explode("bin").drop_nulls("bin"), pl.DataFrame(), _BINS, width / 1e6, is_hourly=True)
