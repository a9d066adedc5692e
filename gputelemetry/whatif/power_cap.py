"""Complete the forecasts under a power cap: find the cards' limits, add up many jobs, and say how far to trust it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import polars as pl

from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.core.hardware import MODELS, model_name, possible_models
from gputelemetry.core.schema import JOULES_PER_KWH
from gputelemetry.core.tally import counted
from gputelemetry.metrics.definitions import ratio
from gputelemetry.metrics.power_cap import LOWEST_CAP_SHARE

_WRONG_LIMIT_ABOVE = 1.1  # mean power over the limit: a card overshoots for moments, but not by a tenth on average
_LOWERED_BELOW = 0.97  # of the usual limit or clock: a few percent less is rounding, or a step of the clock
_OFTEN_AT_LIMIT = 0.25  # of the time: an uncapped GPU touches its limit only in short peaks
_LIMIT_CURE = "Give --limit W, the Default Power Limit that `nvidia-smi -q -d POWER` shows."


class Errors(NamedTuple):
    """The relative errors of a forecast's time ratio and energy ratio."""

    time: float
    energy: float


class TestedCard(NamedTuple):
    """A card on which the forecast was tested, with the errors that benchmarks/power_cap.py measured.

    Each program was left out of the fit that was judged on it.
    """

    limit_w: int
    deepest_cap_w: int
    mean: Errors
    mean_at_10_s: Errors
    worst: Errors


TESTED = {
    "A100": TestedCard(250, 150, Errors(0.026, 0.033), Errors(0.029, 0.042), Errors(0.130, 0.116)),
    "H100": TestedCard(700, 200, Errors(0.057, 0.057), Errors(0.065, 0.073), Errors(0.214, 0.280)),
}


def _family(gpu_model: str | None, capacity_mib: float | None) -> list[str]:
    """List the models that a GPU could be, if they are all of one family such as A100; otherwise none."""
    models, words = possible_models(gpu_model, capacity_mib), model_name(gpu_model).split()
    families = {model.split()[0] for model in models}
    return models if len(families) == 1 and (not words or families <= set(words)) else []


def with_cards(jobs: pl.DataFrame) -> pl.DataFrame:
    """Add each job's `family` of GPU, and the limit to assume where its samples tell none.

    The assumed limit is the family's highest, so that no cap is wrongly said to change nothing.
    """
    kinds = jobs.select("gpu_model", "hbm_capacity_mib").unique()
    families = [_family(*kind) for kind in kinds.rows()]
    limits = [max((MODELS[model].power_limit_w for model in models), default=None) for models in families]
    cards = kinds.with_columns(
        family=pl.Series([models[0].split()[0] if models else None for models in families], dtype=pl.String),
        assumed_limit_w=pl.Series(limits, dtype=pl.Float64),
    )
    return jobs.join(cards, on=kinds.columns, nulls_equal=True, maintain_order="left")


def usable(jobs: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    """Give the jobs that have a forecast, and notes on the jobs that were left out."""
    powered = jobs.filter("has_power")
    if powered.is_empty():
        if (jobs["attribution"] == "ambiguous").all():
            cause = "the records do not say which GPUs of the shared nodes were whose."
            raise TelemetryError(cause, "Give records that name the GPUs, or the job's own trace.")
        cure = "Collect power_w: nvidia-smi's power.draw, or DCGM's field 155. An energy counter alone does not do."
        raise TelemetryError("there are no power samples to forecast from.", cure)
    known = powered.drop_nulls("limit_w")
    if known.is_empty():
        raise TelemetryError("the samples tell neither the GPUs' model nor their power limit.", _LIMIT_CURE)
    left_out = {
        "no power samples of their own": jobs.filter(~pl.col("has_power").fill_null(False)),
        "GPUs of unknown power limit (--limit)": powered.filter(pl.col("limit_w").is_null()),
    }
    return known, [
        f"left out for having {why}: {counted(some.height, 'job')}, with {some['gpu_hours'].sum():,.1f} GPU-hours."
        for why, some in left_out.items()
        if some.height
    ]


def doubts(jobs: pl.DataFrame, caps_w: Sequence[float]) -> list[str]:
    """List notes on where the forecast rests on an assumption, or goes beyond what was tested."""
    notes = []

    def those(some: pl.DataFrame) -> str:
        return "the run" if jobs.height == 1 else f"{some.height:,} of {jobs.height:,} jobs"

    for (family, limit_w), some in _groups(jobs.filter("is_limit_assumed"), "family", "limit_w"):
        notes.append(f"the GPUs of {those(some)} are taken for {family}s with a limit of {limit_w:g} W (--limit).")
    for (name,), some in _groups(jobs.filter(~pl.col("family").is_in(list(TESTED)).fill_null(False)), "gpu_model"):
        notes.append(
            f"the GPU model of {those(some)} is {'not known' if name is None else quoted(name)}. The forecast is"
            f" untested on any but the {' and the '.join(TESTED)}, so its error may be larger."
        )
    for (limit_w,), some in _groups(jobs, "limit_w"):
        nearest = min(TESTED.values(), key=lambda card: abs(card.limit_w - limit_w))
        deepest_w = limit_w * nearest.deepest_cap_w / nearest.limit_w
        if deep := [f"{cap:g}" for cap in caps_w if cap < deepest_w]:
            notes.append(
                f"a cap of {' or '.join(deep)} W is deeper than was tested, which is down to {deepest_w / limit_w:.0%}"
                f" of the limit: {deepest_w:.0f} of {limit_w:g} W. The slow-down may be much larger."
            )
        if min(caps_w) < (lowest_w := LOWEST_CAP_SHARE * limit_w):
            notes.append(f"a card of {limit_w:g} W can hardly be held under {lowest_w:g} W. Lower caps count as that.")
        if (over := some.filter(pl.col("share_of_limit") > _WRONG_LIMIT_ABOVE)).height:
            notes.append(f"{those(over)} drew more than the limit of {limit_w:g} W, which must be wrong (--limit).")

    cap_evidence = {
        "the power limit had been lowered": pl.col("in_force_w") < _LOWERED_BELOW * pl.col("limit_w"),
        "a GPU was at its power limit for over a quarter of the time": pl.col("held_back_share") > _OFTEN_AT_LIMIT,
        "a GPU's power stayed at its peak while its clock was down": pl.col("plateau_clock_share") < _LOWERED_BELOW,
    }
    first_evidence = pl.coalesce(pl.when(holds).then(pl.lit(sign)) for sign, holds in cap_evidence.items())
    if (capped := jobs.with_columns(sign=first_evidence).drop_nulls("sign")).height:
        seen = ", or ".join(sign for sign in cap_evidence if sign in capped["sign"])
        notes.append(
            f"{those(capped)} had been capped already, it seems: {seen}. The ratios are against the power as it was"
            " recorded, and cannot tell what a higher limit would gain."
        )
    return notes


def _groups(jobs: pl.DataFrame, *keys: str) -> list[tuple[tuple[Any, ...], pl.DataFrame]]:
    return list(jobs.sort(keys).partition_by(keys, as_dict=True).items())


def by_cap(jobs: pl.DataFrame, caps_w: Sequence[float]) -> pl.DataFrame:
    """Unfold the jobs' lists of ratios into a row for each job and cap."""
    ratios = jobs.rename({"time_ratios": "time_ratio", "energy_ratios": "energy_ratio"})
    ratios = ratios.with_columns(cap_w=pl.lit(list(caps_w), pl.List(pl.Float64)))
    # Without rounding, the ratio of a job that a cap does not change would differ from 1 in its last bits.
    return ratios.explode("cap_w", "time_ratio", "energy_ratio").with_columns(pl.col("^.*_ratio$").round(9))


def totals(forecasts: pl.DataFrame) -> pl.DataFrame:
    """Add up the rows of `by_cap`: a row for each cap, with the same figures for each class in `by_class`."""
    kwh, hours = pl.col("energy_j") / JOULES_PER_KWH, pl.col("gpu_hours")
    capped_kwh, capped_hours = (kwh * pl.col("energy_ratio")).sum(), (hours * pl.col("time_ratio")).sum()
    figures = {
        "time_ratio": ratio(capped_hours, hours.sum()),
        "energy_ratio": ratio(capped_kwh, kwh.sum()),
        "jobs": pl.len(),
        "energy_kwh": capped_kwh,
        "saved_kwh": (kwh * (1 - pl.col("energy_ratio"))).sum(),
        "gpu_hours": capped_hours,
        "added_gpu_hours": (hours * (pl.col("time_ratio") - 1)).sum(),
    }
    classes = forecasts.group_by("cap_w", "bound").agg(**figures).sort("bound")
    by_class = classes.group_by("cap_w").agg(by_class=pl.struct("bound", *figures))
    return (
        forecasts.group_by("cap_w", maintain_order=True).agg(**figures).join(by_class, "cap_w", maintain_order="left")
    )
