"""Fold the terms of steps: within a chunk, and later across the borders between slices."""

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, run_ends
from gputelemetry.engine.segments import Segments
from gputelemetry.metrics.definitions import STEPPED
from gputelemetry.metrics.plan import Plan

_READING = ("time", *STEPPED)
_AS_READING = [pl.col("time").to_physical(), *map(pl.col, STEPPED)]
_HAS_READING = pl.any_horizontal(pl.col(STEPPED).is_not_null())
# Each piece's outermost readings, which let the step across a border be taken later. Floats hold their times exactly
# until the year 2255.
FIRSTS, LASTS = ([f"{edge}_{name}" for name in _READING] for edge in ("first", "last"))
# Runs of steps in which a condition holds, and which are long or may yet become so.
RUNS = pl.Schema({"job": pl.UInt32, "series": pl.Int64, "piece": pl.Int64, "from": pl.Int64, "to": pl.Int64})


def reduce(
    samples: pl.DataFrame, segments: Segments, plan: Plan
) -> tuple[dict[str, Array], dict[str, dict[str, Array]]]:
    """Return each segment's folds and outermost readings, and the runs of each condition."""
    readings, first, end = samples.select_seq(_AS_READING), segments.first, segments.end
    if all(readings.get_column(name).has_nulls() for name in STEPPED):
        has_reading = readings.select_seq(_HAS_READING).to_series()
        blank = has_reading.not_().arg_true().to_numpy()
        readings = pl.DataFrame([column.filter(has_reading) for column in readings])
        first, end = first - blank.searchsorted(first), end - blank.searchsorted(end)
    if readings.is_empty():
        return {}, {}
    # Step i leads from reading i to the next, so a segment has one step fewer than it has readings.
    first_step = np.minimum(first, readings.height - 1)
    steps = Segments(first_step, np.maximum(end - 1, first_step), segments.piece)
    terms = _terms(readings[:-1], readings[1:], steps.fact("longest_step_us", readings.height - 1), plan)

    outermost = readings[np.append(first, end - 1).clip(0, readings.height - 1)].cast(pl.Float64).to_numpy()
    outermost = np.where(np.tile(end > first, 2)[:, None], outermost, np.nan)
    columns = dict(zip(FIRSTS + LASTS, np.hstack(np.split(outermost, 2)).T, strict=True))
    runs = {name: _runs(terms, name, steps, least_us) for name, least_us in plan.runs.items()}
    return columns | steps.folds(plan.step_folds, terms), runs


def _terms(starts: pl.DataFrame, ends: pl.DataFrame, longest: pl.Expr, plan: Plan) -> pl.DataFrame:
    pairs = starts.hstack([column.alias(f"next_{column.name}") for column in ends])
    return plan.step_terms.added_to(pairs.with_columns_seq(longest.cast(pl.Float64)))


def _runs(terms: pl.DataFrame, condition: str, segments: Segments, least_us: float) -> dict[str, Array]:
    steps = terms[condition].arg_true().to_numpy().astype(np.intp)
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
    borders = (
        pieces.select("job", "series", "piece", "longest_step_us", *FIRSTS, *LASTS)
        .drop_nulls("first_time")
        .sort("piece", maintain_order=True)
        .with_columns(pl.col(LASTS).shift(), follows=pl.col("piece") == pl.col("piece").shift())
        .filter("follows")
    )
    starts, ends = (
        borders.select(edge).rename(dict(zip(edge, _READING, strict=True))).cast({"time": pl.Int64})
        for edge in (LASTS, FIRSTS)
    )
    return _terms(starts, ends, pl.lit(borders["longest_step_us"]), plan).hstack(
        borders.select("job", "series", "piece")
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
