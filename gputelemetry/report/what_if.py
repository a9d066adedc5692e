"""The tables of `scaling` and `power_cap` for a terminal, and what must be said with them."""

import textwrap
from collections.abc import Mapping
from typing import Any

import polars as pl

from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure, percent
from gputelemetry.report.terminal import Shown, in_columns, spelled
from gputelemetry.whatif.power_cap import NO_CHANGE_WITHIN
from gputelemetry.whatif.scaling import largest_efficient
from gputelemetry.whatif.tested_cards import TESTED, Errors

EQUAL_WORK = "This assumes that every run did equal work."
_WIDTH, _SHORT_RUN_S = 100, 120
_NARROW_RANGE = 0.02  # in whole percents, both of its ends could read alike
_OF_RUNS: Shown = {
    "gpus": ("GPUs", "{:,}".format),
    "duration_s": ("seconds", figure),
    "speedup": ("speed-up", "{:.2f}".format),
    "efficiency": ("efficiency", percent),
    "working_s": ("working s", figure),
    "working_speedup": ("speed-up", "{:.2f}".format),
    "working_efficiency": ("efficiency", percent),
    "energy_j": ("Wh", lambda joules: figure(joules / 3600)),
    "limiter": ("limiter", str),
    "recommended": ("", lambda is_best: "recommended" if is_best else ""),
}
_QUANTITIES = {"time": "time (range)", "energy": "GPU energy (range)", "node_energy": "node energy (range)"}
_SUMS = {
    "saved_kwh": "kWh saved",
    "node_saved_kwh": "by nodes",
    "saved_cost": "cost saved",
    "added_gpu_hours": "GPU-hours added",
}


def scaling_as_text(table: pl.DataFrame, min_efficiency: float) -> str:
    """Spell the advice, the table of `gt.scaling`, and what they assume."""
    by_working_time = not table["working_efficiency"].has_nulls()
    shown = {name: how for name, how in _OF_RUNS.items() if not table[name].is_null().all()}
    times = "Working time leaves out start-up and tail." if by_working_time else "Durations include start-up."
    advice = _scaling_advice(table, min_efficiency, by_working_time)
    return "\n\n".join([textwrap.fill(advice, _WIDTH), in_columns(spelled(table, shown)), f"{EQUAL_WORK} {times}"])


def _scaling_advice(table: pl.DataFrame, min_efficiency: float, by_working_time: bool) -> str:
    best, first = table.row(by_predicate=pl.col("recommended"), named=True), table.row(0, named=True)
    prefix, when = ("working_", " while it works") if by_working_time else ("", "")
    if best == first:
        why = f"no larger count reaches an efficiency of {percent(min_efficiency)}{when}"
    else:
        why = (
            f"the largest count with an efficiency of {percent(min_efficiency)} or more{when}."
            f" It is {'then ' * by_working_time}{best[f'{prefix}speedup']:.2f} times as fast as {first['gpus']:,},"
            f" for {1 / best[f'{prefix}efficiency']:.2f} times the GPU-hours"
        )
    advice = f"Ask for {counted(best['gpus'], 'GPU')}: {why}."
    if table["recommended"][-1]:
        advice += " More were not tried."
    elif not by_working_time and table["duration_s"][-1] < _SHORT_RUN_S:
        advice += " These runs are so short that start-up may hide how well longer ones would scale."
    if (by_duration := table.select(largest_efficient(pl.col("efficiency"), min_efficiency)).item()) != best["gpus"]:
        advice += f" If your real runs are as short as these, start-up counts too: then ask for {by_duration:,}."
    return advice


def power_cap_as_text(table: pl.DataFrame, currency: str | None) -> str:
    """Spell the table of `gt.power_cap`, why any of it is missing, and how far to trust the rest."""
    quantities = {name: heading for name, heading in _QUANTITIES.items() if f"{name}_ratio" in table.columns}
    sums = {name: heading for name, heading in _SUMS.items() if name in table.columns}
    if currency and "saved_cost" in sums:
        sums["saved_cost"] = f"{currency} saved"

    def cells(row: Mapping[str, Any]) -> list[str]:
        totals = ("-" if row[name] is None else f"{round(row[name], 1) or 0:,.1f}" for name in sums)
        return [*(_change_with_range(row, name) for name in quantities), *totals]

    is_store = "by_class" in table.columns
    rows = [["cap (W)", *["class", "jobs"] * is_store, *quantities.values(), *sums.values()]]
    for row in table.iter_rows(named=True):
        rows.append([f"{row['cap_w']:g}", *(["all", f"{row['jobs']:,}"] if is_store else []), *cells(row)])
        rows += (["", part["bound"], f"{part['jobs']:,}", *cells(part)] for part in row.get("by_class", ()))
    notes = "\n".join(textwrap.fill(note, _WIDTH) for note in [*_cap_warnings(table), *power_cap_caveats(table)])
    return "\n\n".join([in_columns(rows), notes, measured_error()])


def _cap_warnings(table: pl.DataFrame) -> list[str]:
    """List the caps that have no forecast, and those that would or might use more energy than they save."""
    whose = "node_energy" if "node_energy_ratio" in table.columns else "energy"
    is_loss = pl.col(f"{whose}_ratio") > 1 + NO_CHANGE_WITHIN
    subject = "nodes" if whose == "node_energy" else "GPUs"
    finding = pl.coalesce(
        pl.format("there is no single figure: {}", "reason"),
        pl.when(is_loss).then(pl.lit(f"the {subject} would likely use more energy, not less")),
        pl.when(pl.col(f"{whose}_high") > 1 + NO_CHANGE_WITHIN).then(
            pl.lit(f"the {subject} may save energy, but may also use more")
        ),
    )
    found = table.select("cap_w", finding=finding).drop_nulls().group_by("finding", maintain_order=True).agg("cap_w")
    return [f"At {' or '.join(f'{cap:g}' for cap in caps)} W, {finding}." for finding, caps in found.rows()]


def power_cap_caveats(table: pl.DataFrame) -> list[str]:
    """List what a table of `gt.power_cap` leaves out, or may be taken to show and does not."""
    caveats = []
    if "by_class" in table.columns:
        caveats.append(
            "The forecast goes by power alone. Classes differ here only in the power that their jobs drew, so these"
            " rows do not show that one class bears a cap better than another."
        )
    if "node_energy_ratio" not in table.columns:
        caveats.append(
            "The energy is the GPUs' alone. A longer job keeps the rest of its node on for longer, which can undo the"
            " saving: to count that, give rest_of_node_w in a site file (--site)."
        )
    return caveats


def measured_error() -> str:
    """Spell the forecast's errors on the cards on which it was tested."""

    def both(errors: Errors) -> str:
        return ", ".join("-" if error is None else f"{error:.1%}" for error in errors)

    rows = [(card.name, f"{card.deepest_cap_w} W", both(card.mean), both(card.worst)) for card in TESTED]
    return "This is a forecast. Its measured error in time and in energy, on real runs where the cap binds:\n" + (
        in_columns([("tested on", "down to", "mean", "worst"), *rows], indent=2)
    )


def _change_with_range(row: Mapping[str, Any], quantity: str) -> str:
    likeliest, low, high = (row[f"{quantity}_{end}"] for end in ("ratio", "low", "high"))
    if low is None:
        return "-"
    if low == high == 1:
        return "no change"
    decimals = 1 if high - low < _NARROW_RANGE else 0
    span = f"{_change(low, decimals)} to {_change(high, decimals)}"
    return f"{'?' if likeliest is None else _change(likeliest, 1)} ({span})"


def _change(ratio: float, decimals: int) -> str:
    change = round(100 * (ratio - 1), decimals)
    return f"{change:+.{decimals}f}%" if change else "0%"
