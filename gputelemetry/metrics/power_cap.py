"""Forecast what a power cap would do to a job, from the power samples of a run without it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import polars as pl

from gputelemetry.core.settings import Settings
from gputelemetry.metrics.definitions import ratio
from gputelemetry.metrics.finding_columns import is_capped
from gputelemetry.metrics.plan import Plan
from gputelemetry.metrics.power import believed_power_w

_AT_THE_LIMIT = 0.95  # of the limit: a card that regulates its power hovers a few percent under it
_PLATEAU_ABOVE = 0.2  # about the share of its time that a GPU must spend near its peak power: more than short spikes
LOWEST_CAP_SHARE = 0.25  # of its limit: about the least that a card can be held to


class Response(NamedTuple):
    """A response describes how a card slows down under a cap.

    A sample of power P above the cap draws the cap, which leaves it x = (cap − P0) / (P − P0) of its switching power.
    Down to the knee, voltage falls with the clock, and the sample lasts only x^−k times as long. Below the knee the
    voltage can fall no more, and its time grows as 1 / x.
    """

    base_share: float  # P0, the power that no lower clock saves, as a share of the card's limit
    exponent: float  # k
    knee: float  # the x at which the voltage reaches its floor


class Responses(NamedTuple):
    """A card's likeliest response, and the mildest and the harshest that programs may show on it."""

    ratio: Response
    low: Response
    high: Response


FORECASTS = tuple(f"{quantity}_{end}" for end in Responses._fields for quantity in ("time", "energy"))


def plan_caps(
    caps_w: Sequence[float],
    given_limit_w: float | None,
    assumed_limit_w: float | None,
    by_limit_w: Mapping[int, Responses],
    otherwise: Responses,
) -> Plan:
    """Plan the `FORECASTS`, each a list with an item for each cap, and the columns that tell how far to trust them.

    A card's limit is the one given, else what its model or its samples say, else the one assumed. It responds as
    `by_limit_w` says for that limit, or `otherwise`.
    """
    plan = Plan(Settings())

    def term(name: str, expression: pl.Expr) -> pl.Expr:
        plan.terms.add(name, expression)
        return pl.col(name)

    power, reported, clock = plan[believed_power_w], plan["power_limit_w"], plan["sm_clock_mhz"]
    of_model = pl.when(plan["model_power_limit_w"] > 0).then(plan["model_power_limit_w"])
    known = term("known_limit", pl.coalesce(pl.lit(given_limit_w, pl.Float64), pl.max_horizontal(of_model, reported)))
    limit = term("card_limit", pl.coalesce(known, pl.lit(assumed_limit_w, pl.Float64)))
    in_force = term("limit_in_force", pl.min_horizontal(limit, reported))
    # A card overshoots its limit for moments, and would overshoot a cap alike. So a cap at the limit changes nothing.
    demand = term("demand", pl.when(power.is_not_null(), limit.is_not_null()).then(pl.min_horizontal(power, in_force)))
    term("drawn", pl.when(demand.is_not_null()).then(power.cast(pl.Float64)))
    term(
        "is_held_back",
        pl.when(demand.is_not_null()).then(plan[is_capped].fill_null(False) | (power >= _AT_THE_LIMIT * in_force)),
    )
    load = term("load", power / limit)
    # The eighth power of the load picks out the samples near a GPU's peak, which is not known until the job ends.
    near_peak = term("near_peak", pl.when(clock > 0).then(load**8))
    term("clock_near_peak", near_peak * clock)

    def parameter(end: str, name: str) -> pl.Expr:
        def of(responses: Responses) -> pl.Expr:
            return pl.lit(getattr(getattr(responses, end), name), pl.Float64)

        return pl.coalesce(*(pl.when(limit == w).then(of(own)) for w, own in by_limit_w.items()), of(otherwise))

    drawn_w = plan.mean("drawn")
    for end in Responses._fields:
        base = term(f"base {end}", parameter(end, "base_share") * limit)
        exponent, knee = parameter(end, "exponent"), parameter(end, "knee")
        waiting_w = pl.min_horizontal(drawn_w, plan.max(f"base {end}"))
        time_ratios, energy_ratios = [], []
        for at, cap_w in enumerate(caps_w):
            cap = (LOWEST_CAP_SHARE * limit).clip(cap_w)
            excess = term(f"excess {end} {at}", ((demand - base) / (cap - base)).clip(1))  # 1 / x
            below_knee = (excess * knee).clip(1)
            slowdown = term(f"stretch {end} {at}", (excess / below_knee) ** exponent * below_knee)
            term(f"capped {end} {at}", slowdown * power * (cap / demand).clip(upper_bound=1))
            # The slowest GPU sets the job's time, and the others wait for it.
            own = plan.mean(f"stretch {end} {at}")
            capped_w = plan.mean(f"capped {end} {at}") + (own.max() - own) * waiting_w
            time_ratios.append(plan.over_gpus(own.max()))
            energy_ratios.append(plan.over_gpus(ratio(capped_w.sum(), drawn_w.sum())))
        plan.formulas.add(f"time_{end}", pl.concat_list(time_ratios))
        plan.formulas.add(f"energy_{end}", pl.concat_list(energy_ratios))

    # Where no counter tells of a cap, it shows as power that stays at its peak while the clock is down.
    is_plateau = (plan.mean("near_peak") > _PLATEAU_ABOVE * plan.max("near_peak")) & (
        plan.max("load") > LOWEST_CAP_SHARE
    )
    plateau_clock = ratio(plan.sum("clock_near_peak"), plan.sum("near_peak"))
    aggregates = {
        "limit_w": plan.max("card_limit").max(),
        "is_limit_assumed": plan.max("known_limit").max().is_null(),
        "in_force_w": plan.fold("min", "limit_in_force").min(),
        "has_power": plan.max(believed_power_w).max() > 0,
        "share_of_limit": plan.mean("load").max(),
        "held_back_share": plan.mean("is_held_back").max(),
        "plateau_clock_share": pl.when(is_plateau).then(plateau_clock / plan.max("sm_clock_mhz")).min(),
    }
    for name, aggregate in aggregates.items():
        plan.formulas.add(name, plan.over_gpus(aggregate))
    return plan
