"""The energy of spans of time whose ends fall between samples."""

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Ints
from gputelemetry.core.schema import SECOND
from gputelemetry.core.settings import Settings
from gputelemetry.metrics import energy
from gputelemetry.metrics.definitions import window_us
from gputelemetry.metrics.frames import described_gpus, steps_of
from gputelemetry.metrics.plan import Plan


def energy_steps(samples: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Each reading in consolidated samples, with the `joules` and `measured_s` of the step from it to the next."""
    plan = Plan(settings)
    plan[energy.energy_j]
    rows = samples.join(described_gpus(samples), on=["node", "gpu"], maintain_order="left").with_columns(
        window_us=window_us(pl.col("node_interval"), settings), stretch=pl.struct("node", "gpu").rle_id()
    )
    is_measured = pl.col("step_j").is_not_null() & ~pl.col("is_flat_long")
    return steps_of(rows, plan).select(
        "node",
        "gpu",
        "time",
        "step_us",
        joules=pl.when(is_measured).then("step_j"),
        measured_s=pl.when(is_measured).then(pl.col("step_us") / SECOND),
    )


def energy_between(steps: pl.DataFrame, starts: Ints, ends: Ints) -> pl.DataFrame:
    """A row for each `span` and GPU, with `joules` and `measured_s`. A step that a span cuts is shared out by time."""
    amounts = ("joules", "measured_s")
    spans = [pl.Schema({"span": pl.Int64, **dict.fromkeys(amounts, pl.Float64)}).to_frame()]
    for gpu in steps.partition_by("node", "gpu"):
        time, so_far = gpu["time"], gpu.select(pl.col(amounts).fill_null(0).cum_sum().shift(fill_value=0))
        within = {total.name: np.interp(ends, time, total) - np.interp(starts, time, total) for total in so_far}
        spans.append(pl.DataFrame({"span": np.arange(len(starts)), **within}))
    return pl.concat(spans)
