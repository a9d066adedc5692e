"""The tables of `scaling` and `power_cap` for a terminal, and what must be said with them."""

import textwrap

import polars as pl

from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure, percent
from gputelemetry.report.terminal import Shown, in_columns, spelled
from gputelemetry.whatif.power_cap import TESTED, Errors

EQUAL_WORK = "This assumes that every run did equal work. Durations include start-up."
_WIDTH, _SHORT_RUN_S = 100, 120
_OF_RUNS: Shown = {
    "gpus": ("GPUs", "{:,}".format),
    "duration_s": ("seconds", figure),
    "speedup": ("speed-up", "{:.2f}".format),
    "efficiency": ("efficiency", percent),
    "energy_j": ("Wh", lambda joules: figure(joules / 3600)),
    "limiter": ("limiter", str),
    "recommended": ("", lambda is_best: "recommended" if is_best else ""),
}


def scaling_as_text(table: pl.DataFrame, min_efficiency: float) -> str:
    best, first = table.row(by_predicate=pl.col("recommended"), named=True), table.row(0, named=True)
    if best == first:
        why = f"no larger count reaches an efficiency of {percent(min_efficiency)}"
    else:
        why = (
            f"the largest count with an efficiency of {percent(min_efficiency)} or more. It is {best['speedup']:.2f}"
            f" times as fast as {first['gpus']:,}, for {1 / best['efficiency']:.2f} times the GPU-hours"
        )
    advice = f"Ask for {counted(best['gpus'], 'GPU')}: {why}."
    if table["recommended"][-1]:
        advice += " More were not tried."
    elif table["duration_s"][-1] < _SHORT_RUN_S:
        advice += " These runs are so short that start-up may hide how well longer ones would scale."
    return "\n\n".join([textwrap.fill(advice, _WIDTH), in_columns(spelled(table, _OF_RUNS)), EQUAL_WORK])


def power_cap_as_text(table: pl.DataFrame) -> str:
    heading: tuple[str, ...] = ("cap (W)", "time", "energy")
    rows: list[tuple[str, ...]] = []
    if "by_class" not in table.columns:
        rows = [(f"{cap:g}", _change(time), _change(energy)) for cap, time, energy in table.rows()]
    else:
        heading = ("cap (W)", "class", "jobs", "time", "energy", "kWh", "kWh saved", "GPU-hours", "GPU-hours added")
        for total in table.iter_rows(named=True):
            for part in [{**total, "bound": "all"}, *total["by_class"]]:
                ratios = (_change(part[name]) for name in ("time_ratio", "energy_ratio"))
                sums = (f"{part[name]:,.1f}" for name in ("energy_kwh", "saved_kwh", "gpu_hours", "added_gpu_hours"))
                cap = f"{total['cap_w']:g}" * (part["bound"] == "all")
                rows.append((cap, part["bound"], f"{part['jobs']:,}", *ratios, *sums))
    return f"{in_columns([heading, *rows])}\n\n{measured_error()}"


def measured_error() -> str:
    def both(errors: Errors) -> str:
        return f"{errors.time:.1%}, {errors.energy:.1%}"

    rows = [
        (
            f"{name} of {card.limit_w} W",
            f"{card.deepest_cap_w} W",
            *map(both, (card.mean, card.mean_at_10_s, card.worst)),
        )
        for name, card in TESTED.items()
    ]
    heading = ("tested on", "down to", "mean", "samples 10 s apart", "worst")
    return (
        "This is a forecast, of the GPUs' energy alone: a longer job keeps the rest of its node on for longer.\n"
        "Its measured error in time and in energy, on real runs where the cap binds:\n"
        + in_columns([heading, *rows], indent=2)
    )


def _change(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio - 1:+.1%}"
