"""Energy, step by step: from the counter where it can be believed, and otherwise from power."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, Floats, Ints, run_ends
from gputelemetry.core.schema import SECOND
from gputelemetry.core.settings import Settings
from gputelemetry.engine.chunk import Chunk
from gputelemetry.engine.segments import Segments
from gputelemetry.metrics.activity import ratio

SUMS = ("joules", "measured_time")
# Each piece's outermost readings, which let the step across the border of two slices be taken later.
FIRSTS = ("first_time", "first_energy", "first_power")
LASTS = ("last_time", "last_energy", "last_power")
# Stretches in which the counter stood still, and which are long or may yet become so.
FLATS = pl.Schema({"job": pl.UInt32, "piece": pl.Int64, "from": pl.Int64, "to": pl.Int64})


@dataclass(frozen=True)
class _Walk:
    """Readings (NaN if unknown), and the stretches `first` to `last` of them that are to be walked."""

    time: Ints
    energy: Floats
    power: Floats
    first: Ints
    last: Ints
    window: Ints


def reduce(chunk: Chunk, segments: Segments, settings: Settings) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return each segment's sums and outermost readings, and the flat stretches."""
    present = [chunk.counters[name] for name in ("energy_j", "power_w") if name in chunk.counters]
    if not present:
        return {}, {}
    time = chunk.time
    energy, power = (
        chunk.counters[name].with_nan() if name in chunk.counters else np.full(len(time), np.nan)
        for name in ("energy_j", "power_w")
    )
    first, end = segments.first, segments.end
    if len(neither := present[0].missing[present[-1].is_missing(present[0].missing)]):
        first, end = first - np.searchsorted(neither, first), end - np.searchsorted(neither, end)
        time, energy, power = (np.delete(values, neither) for values in (time, energy, power))
    if not len(walked := np.flatnonzero(end > first)):
        return {}, {}

    walk = _Walk(time, energy, power, first[walked], end[walked] - 1, segments.piece["window"][walked])
    joules, measured, (owner, since, until) = _steps(walk, settings)
    results = [
        joules,
        measured,
        *(values[row] for row in (walk.first, walk.last) for values in (time, energy, power)),
    ]
    # Times pass through floats here, which hold microseconds exactly until the year 2255.
    table = np.full((len(results), len(segments)), np.nan)
    table[:, walked] = results
    job, piece = (segments.piece[name][walked[owner]] for name in ("job", "piece"))
    columns = dict(zip((*SUMS, *FIRSTS, *LASTS), table, strict=True))
    return columns, {"job": job, "piece": piece, "from": since, "to": until}


def _steps(walk: _Walk, settings: Settings) -> tuple[Floats, Ints, tuple[Ints, Ints, Ints]]:
    """Each stretch's joules and measured time; and the stretch, start and end of the flat runs to keep."""
    time, power, stretches = walk.time, walk.power, len(walk.first)
    # Step i leads from reading i to the next. The last entry only pads.
    joules = np.empty(len(time))
    np.subtract(walk.energy[1:], walk.energy[:-1], out=joules[:-1])
    joules[walk.last] = joules[-1] = 0

    # A rise that even the shortest step allows is believable. Only the other steps need a closer look.
    steps = np.flatnonzero(~((joules > 0) & (joules <= settings.max_power_w * (1 + _shortest_step_s(walk)))))
    owner = np.searchsorted(walk.first, steps, side="right") - 1
    inside = (owner >= 0) & (steps < walk.last[owner])
    steps, owner = steps[inside], owner[inside]
    rise, duration = joules[steps], time[steps + 1] - time[steps]
    by_counter = (rise >= 0) & (rise <= settings.max_power_w * (duration / SECOND + 1))
    trapezoid = (power[steps].astype(np.float64) + power[steps + 1]) / 2 * duration / SECOND
    by_power = ~np.isnan(trapezoid) & (duration <= walk.window[owner])
    joules[steps] = np.where(by_counter, rise, np.where(by_power, trapezoid, 0))

    unmeasured = np.bincount(owner, duration * ~(by_counter | by_power), stretches).astype(np.int64)
    totals = np.add.reduceat(joules, np.column_stack([walk.first, walk.last]).ravel())[::2]
    is_flat = (rise == 0) & (trapezoid != 0)
    flats = _flat_runs(walk, steps[is_flat], owner[is_flat], settings)
    return totals, time[walk.last] - time[walk.first] - unmeasured, flats


def _shortest_step_s(walk: _Walk) -> float:
    """No step inside a stretch is shorter than this. Time falls back only where another GPU starts."""
    durations = (walk.time[1:] - walk.time[:-1]).view(np.uint64)
    shortest = int(durations.min(initial=2**63))
    return shortest / SECOND if shortest < 2**63 else 0.0


def _flat_runs(walk: _Walk, steps: Ints, owner: Ints, settings: Settings) -> tuple[Ints, Ints, Ints]:
    starts = np.flatnonzero(np.diff(steps, prepend=-2) > 1)
    owner, first, last = owner[starts], steps[starts], steps[run_ends(starts, len(steps)) - 1] + 1
    since, until = walk.time[first], walk.time[last]
    may_go_on = (first == walk.first[owner]) | (last == walk.last[owner])
    keep = may_go_on | (until - since >= settings.stale_after_s * SECOND)
    return owner[keep], since[keep], until[keep]


def across_borders(pieces: pl.DataFrame, settings: Settings) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Take the steps between a piece's rows, which are in time order. Returns their sums and flat runs."""
    borders = (
        pieces.select("job", "piece", "window", *FIRSTS, *LASTS)
        .drop_nulls("first_time")
        .sort("piece", maintain_order=True)
        .with_columns(pl.col(LASTS).shift(), follows=pl.col("piece") == pl.col("piece").shift())
        .filter("follows")
    )
    if borders.is_empty():
        return pl.Schema({"piece": pl.Int64} | dict.fromkeys(SUMS, pl.Float64)).to_frame(), FLATS.to_frame()
    time, energy, power = (borders.select(pair).to_numpy().ravel() for pair in zip(LASTS, FIRSTS, strict=True))
    first = np.arange(0, len(time), 2)
    walk = _Walk(time.astype(np.int64), energy, power, first, first + 1, borders["window"].to_numpy())
    joules, measured, (owner, since, until) = _steps(walk, settings)
    return (
        borders.select("piece", joules=joules, measured_time=measured.astype(np.float64)),
        borders[owner, ["job", "piece"]].with_columns(pl.Series("from", since), pl.Series("to", until)),
    )


def join_flats(flats: pl.DataFrame) -> pl.DataFrame:
    """Join flat stretches that meet."""
    goes_on = (pl.col("piece") == pl.col("piece").shift()) & (pl.col("from") == pl.col("to").shift())
    return (
        flats.sort("piece", "from")
        .group_by(run=(~goes_on).fill_null(True).cum_sum())
        .agg(pl.col("job", "piece", "from").first(), pl.col("to").last())
        .drop("run")
    )


def stale_time(flats: pl.LazyFrame, pieces: pl.LazyFrame, settings: Settings) -> pl.LazyFrame:
    """For each GPU of a job that has any: how long it was stale, and from when."""
    length = pl.col("to") - pl.col("from")
    stale = flats.filter(length >= settings.stale_after_s * SECOND).join(pieces.select("piece", "series"), on="piece")
    return stale.group_by("job", "series").agg(stale_time=length.sum(), stale_from=pl.col("from").min())


def per_job() -> list[pl.Expr]:
    return [pl.col(*SUMS, "stale_time").sum()]


def mostly_stale() -> pl.Expr:
    return (pl.col("stale_time").fill_null(0) > pl.col("observed_time") / 2).alias("mostly_stale")


def columns() -> list[pl.Expr]:
    measured_s = (pl.col("measured_time") - pl.col("stale_time").fill_null(0)) / SECOND
    return [
        pl.when(measured_s > 0).then("joules").alias("energy_j"),
        # Watt-hours per GPU-hour are joules per GPU-second.
        ratio(pl.col("joules"), measured_s).alias("energy_wh_per_gpu_hour"),
    ]
