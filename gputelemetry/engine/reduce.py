"""Reduce a slice to small partial results."""

from collections.abc import Iterable
from functools import partial
from typing import TypeAlias

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array
from gputelemetry.core.heap import keep_freed_memory
from gputelemetry.engine import steps, windows
from gputelemetry.engine.chunk import Chunk
from gputelemetry.engine.column import Column
from gputelemetry.engine.segments import Pieces, Segments
from gputelemetry.metrics.definitions import SAMPLE_FACTS
from gputelemetry.metrics.plan import Plan, each_fold

# All that a plan needs from some samples: "pieces", and "cells <term>", "windows <term>" and "runs <condition>".
# Every table has a column `job`.
Partial: TypeAlias = dict[str, pl.DataFrame]

_KEYS = {
    "job": pl.UInt32,
    **dict.fromkeys(("piece", "series", "longest_step_us", "first_sample", "last_sample"), pl.Int64),
}


def reduce_slice(chunks: Iterable[Chunk], pieces: Pieces, plan: Plan) -> Partial:
    keep_freed_memory()
    # `map` lets go of each chunk before the next is decoded, which then reuses memory that is still in the cache.
    reduced = list(map(partial(_reduce_chunk, pieces=pieces, plan=plan), chunks))
    folds = [name for name, _, _ in each_fold(plan.sample_folds | plan.step_folds)]
    schemas = {
        "pieces": pl.Schema(_KEYS | dict.fromkeys((*folds, *steps.FIRSTS, *steps.LASTS), pl.Float64)),
        **{f"cells {term}": windows.CELLS for term in plan.window_aggregates},
        **{f"windows {term}": windows.WINDOWS for term in plan.window_aggregates},
        **{f"runs {condition}": steps.RUNS for condition in plan.runs},
    }
    return {name: _stack([part[name] for part in reduced if name in part], schemas[name]) for name in schemas}


def _reduce_chunk(chunk: Chunk, pieces: Pieces, plan: Plan) -> dict[str, dict[str, Array]]:
    time = chunk.time
    if not (segments := Segments.of(chunk, pieces)):
        return {}
    terms = plan.terms_of(chunk.samples, *(segments.fact(name, len(time)) for name in SAMPLE_FACTS))
    ends = {"first_sample": time[segments.first], "last_sample": time[segments.end - 1]}
    tables = {"pieces": segments.piece | ends | segments.folds(plan.sample_folds, terms, segments.piece["interval"])}
    for term in plan.window_aggregates:
        tables[f"cells {term}"], tables[f"windows {term}"] = windows.reduce(time, segments, Column.of(terms[term]))
    terms = steps.readings_in(terms)  # the steps then reuse the other terms' memory, which is in the cache
    step_folds, runs = steps.reduce(terms, segments, plan)
    tables["pieces"] |= step_folds
    return tables | {f"runs {condition}": table for condition, table in runs.items()}


def _stack(tables: list[dict[str, Array]], schema: pl.Schema) -> pl.DataFrame:
    """Make one frame of chunks' columns. A column that a chunk lacks is null there, and so is a NaN."""
    if not tables:
        return schema.to_frame()

    def column(name: str) -> Array:
        parts = [table[name] if name in table else np.full(len(table["job"]), np.nan) for table in tables]
        return np.concatenate(parts, dtype=np.float64 if schema[name] == pl.Float64 else None)

    return pl.DataFrame([pl.Series(name, column(name), dtype, nan_to_null=True) for name, dtype in schema.items()])
