"""The energy of spans of time whose ends fall between samples."""

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Ints
from gputelemetry.core.schema import SECOND
from gputelemetry.core.settings import Settings
from gputelemetry.metrics import energy
from gputelemetry.metrics.definitions import ratio, window_us
from gputelemetry.metrics.frames import step_aggregates, steps_of, with_facts
from gputelemetry.metrics.plan import Plan


def energy_steps(samples: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Each reading in consolidated samples, with the `joules` and `measured_s` of the step from it to the next."""
    plan, gpu = Plan(settings), ("node", "gpu")
    is_no_counter, total = energy.is_no_counter(plan), energy.gpu_energy_j(plan)
    is_measured = plan[energy.measured_step_us].is_not_null() & ~pl.col("is_flat_long")
    rows = with_facts(samples).with_columns(stretch=pl.struct(gpu).rle_id())
    steps = steps_of(plan.terms_of(rows.with_columns(window_us=window_us(pl.max("interval"), settings))), plan)
    gpus = plan.gpu_formulas.added_to(steps.group_by(gpu).agg(step_aggregates(plan)))
    gpus = gpus.select(*gpu, is_no_counter=is_no_counter, total=total)
    joules = pl.when("is_no_counter").then("power_first_j").otherwise("step_j")
    # What the GPU's total is capped by is taken from all its steps alike.
    joules *= ratio(pl.col("total"), joules.sum().over(gpu)).fill_null(1)
    return steps.join(gpus, on=gpu, maintain_order="left").select(
        *gpu,
        "time",
        "step_us",
        joules=pl.when(is_measured).then(joules),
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
