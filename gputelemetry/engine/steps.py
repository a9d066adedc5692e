"""Fold the terms of steps: within a chunk, and later across the borders between slices."""

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, Ints, run_ends
from gputelemetry.engine.column import Column
from gputelemetry.engine.segments import Segments
from gputelemetry.metrics.definitions import STEPPED
from gputelemetry.metrics.plan import Plan, each_fold

_READING = ("time", *STEPPED)
_AS_READING = [pl.col("time").to_physical(), *(pl.col(name).cast(pl.Float64) for name in STEPPED)]
_NEXT = [pl.col(name).slice(1).alias(f"next_{name}") for name in _READING]
_HAS_READING = pl.any_horizontal(pl.col(STEPPED).is_not_null())
# Each piece's outermost readings, which let the step across a border be taken later. Floats hold their times exactly
# until the year 2255.
FIRSTS, LASTS = ([f"{edge}_{name}" for name in _READING] for edge in ("first", "last"))
# Runs of steps in which a condition holds, and which are long or may yet become so.
RUNS = pl.Schema({"job": pl.UInt32, "series": pl.Int64, "piece": pl.Int64, "from": pl.Int64, "to": pl.Int64})


def readings_in(terms: pl.DataFrame) -> pl.DataFrame:
    return terms.select_seq(_AS_READING)


def reduce(
    readings: pl.DataFrame, segments: Segments, plan: Plan
) -> tuple[dict[str, Array], dict[str, dict[str, Array]]]:
    """Return each segment's folds and outermost readings, and the runs of each condition."""
    first, end = segments.first, segments.end
    if all(readings.get_column(name).has_nulls() for name in STEPPED):
        blank = readings.select_seq(pl.arg_where(~_HAS_READING)).to_series().to_numpy()
        readings = readings.filter(_HAS_READING) if len(blank) else readings
        first, end = first - blank.searchsorted(first), end - blank.searchsorted(end)
    if readings.is_empty():
        return {}, {}
    outermost = readings[np.append(first, end - 1).clip(0, readings.height - 1)].to_numpy(writable=True)
    outermost[np.tile(end == first, 2)] = np.nan
    columns = dict(zip(FIRSTS + LASTS, [*outermost[: len(first)].T, *outermost[len(first) :].T], strict=True))

    # Step i leads from reading i to the next, so a segment has one step fewer than it has readings.
    first_step = np.minimum(first, readings.height - 1)
    steps = Segments(first_step, np.maximum(end - 1, first_step), segments.piece)
    terms, steps, lengths = _joined_terms(readings, steps, plan)
    columns |= steps.folds(plan.step_folds, terms)
    for name, how, term in each_fold(plan.step_folds):
        if how == "count" and lengths is not None:
            columns[name] = Column(lengths, Column.of(terms[term]).validity).sums(steps.bounds)
    return columns, {name: _runs(terms, name, steps, least) for name, least in plan.runs.items() if terms[name].any()}


def _pairs(readings: pl.DataFrame, steps: Segments, *more: pl.Series) -> pl.LazyFrame:
    count = readings.height - 1
    starts = (pl.col(name).slice(0, count) for name in _READING)
    return readings.lazy().select_seq(*starts, *_NEXT, steps.fact("longest_step_us", count), *more)


def _joined_terms(readings: pl.DataFrame, steps: Segments, plan: Plan) -> tuple[pl.DataFrame, Segments, Ints | None]:
    """The terms of the few steps that `Joining` leaves, their segments, and how many steps each stands for."""
    joining = plan.joining
    if not joining or any(column.null_count() == len(column) for column in readings):
        return plan.step_terms.evaluated(_pairs(readings, steps)), steps, None
    each = joining.terms.evaluated(_pairs(readings, steps))
    can_join = Column.of(each[joining.condition]).filled(False, bool)
    is_kept = ~(can_join & np.roll(can_join, 1))  # a reading is dropped from between two such steps
    is_kept[steps.bounds] = True
    kept = is_kept.nonzero()[0]
    parts, bounds = Column.of(each[joining.summed]), kept.repeat(2)[1:-1]
    summed = pl.Series(joining.summed, np.where(parts.counts(bounds), parts.sums(bounds), np.nan), nan_to_null=True)
    steps = Segments(kept.searchsorted(steps.first), kept.searchsorted(steps.end), steps.piece)
    return plan.step_terms.evaluated(_pairs(readings[kept], steps, summed), but=[summed.name]), steps, np.diff(kept)


def _runs(terms: pl.DataFrame, condition: str, segments: Segments, least_us: float) -> dict[str, Array]:
    steps = Column.of(terms[condition]).filled(False, bool).nonzero()[0]
    owner = segments.first.searchsorted(steps, side="right") - 1
    inside = (owner >= 0) & (steps < segments.end[owner])
    steps, owner = steps[inside], owner[inside]
    starts = np.flatnonzero(np.diff(steps, prepend=-2) > 1)
    owner, first, last = owner[starts], steps[starts], steps[run_ends(starts, len(steps)) - 1]
    since, until = terms["time"].to_numpy()[first], terms["next_time"].to_numpy()[last]
    keep = (first == segments.first[owner]) | (last == segments.end[owner] - 1) | (until - since >= least_us)
    keys = {name: segments.piece[name][owner[keep]] for name in ("job", "series", "piece")}
    return keys | {"from": since[keep], "to": until[keep]}


def across_borders(pieces: pl.DataFrame, plan: Plan) -> pl.DataFrame:
    """The steps between a piece's rows, which are in time order, with their terms."""
    starts = (pl.col(f"last_{name}").shift().alias(name) for name in _READING)
    ends = {f"next_{name}": f"first_{name}" for name in _READING}
    return plan.step_terms.evaluated(
        pieces.lazy()
        .select("job", "series", "piece", "longest_step_us", *FIRSTS, *LASTS)
        .drop_nulls("first_time")
        .sort("piece", maintain_order=True)
        .with_columns(*starts, **ends)
        .filter(pl.col("piece") == pl.col("piece").shift())
        .cast({"time": pl.Int64, "next_time": pl.Int64})
    )


def joined_runs(runs: pl.DataFrame, borders: pl.DataFrame) -> pl.DataFrame:
    """Join runs that meet, given the steps across borders in which their condition holds."""
    goes_on = (pl.col("piece") == pl.col("piece").shift()) & (pl.col("from") == pl.col("to").shift())
    return (
        pl.concat([runs, borders.rename({"time": "from", "next_time": "to"}).select(RUNS.names())])
        .sort("piece", "from")
        .group_by(run=(~goes_on).fill_null(True).cum_sum())
        .agg(pl.exclude("to").first(), pl.col("to").last())
        .drop("run")
    )


def long_runs(runs: pl.DataFrame, name: str, least_us: float) -> pl.LazyFrame:
    """For each GPU of a job that has any: their total length, and when the first began."""
    length = pl.col("to") - pl.col("from")
    by_gpu = runs.lazy().filter(length >= least_us).group_by("job", "series")
    return by_gpu.agg(length.sum().alias(f"{name}_us"), pl.col("from").min().alias(f"{name}_from"))
