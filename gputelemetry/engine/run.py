"""Drive reduce, merge and finish over the slices of a store, or over the one slice that a trace is."""

from collections.abc import Iterator, Sequence
from functools import partial

import polars as pl

from gputelemetry.core.executors import Progress, Workers, no_progress
from gputelemetry.core.limits import GPUS_PER_NODE
from gputelemetry.engine.chunk import Slice
from gputelemetry.engine.partials import finish, merge
from gputelemetry.engine.reduce import Partial, reduce_slice
from gputelemetry.engine.segments import Pieces
from gputelemetry.jobs.allocation import Allocation, series
from gputelemetry.metrics.definitions import SAMPLE_FACTS, longest_step_us, window_us
from gputelemetry.metrics.plan import Plan, with_model_facts
from gputelemetry.samples.hardware import with_models

# Partials are merged, and the jobs that have ended are folded to a row each, once they have this many rows.
_FOLD_AT_ROWS = 100_000
_SLICES_PER_LOOKUP = 48


def compute(
    slices: Sequence[Slice], allocation: Allocation, plan: Plan, workers: Workers, progress: Progress = no_progress
) -> pl.DataFrame:
    """A row for each job, with its facts and the plan's formulas. The slices are in time order.

    The allocation comes from `sampled`.
    """
    jobs, gpus = allocation.jobs, allocation.gpus.drop("node", "node_id")
    models = with_model_facts(allocation.models)
    windows = allocation.holdings.group_by("job").agg(window_us=window_us(pl.max("interval"), plan.settings))
    timing = jobs.select("job", pl.col("start", "end").cast(pl.Int64)).join(windows, on="job")
    tasks = (partial(_reduce, part, pieces, plan) for part, pieces in _work(slices, allocation, timing, models))

    summaries, unmerged, rows = [], [reduce_slice([], Pieces({}, {}), plan)], 0
    for until, reduced in workers.in_order(tasks):
        unmerged.append(reduced)
        rows += reduced["pieces"].height + 100
        if rows >= _FOLD_AT_ROWS:
            merged = merge(unmerged, until, plan)
            has_ended = pl.col("job").is_in(timing.filter(pl.col("end") <= until)["job"].implode())
            ended, running = ({name: merged[name].filter(rows) for name in merged} for rows in (has_ended, ~has_ended))
            summaries.append(finish(ended, gpus, models, timing, plan))
            unmerged, rows = [running], 0
        progress("Characterizing", until - slices[0].start, slices[-1].end - slices[0].start)
    summaries.append(finish(merge(unmerged, 2**62, plan), gpus, models, timing, plan))
    return plan.completed(jobs, pl.concat(summaries))


def _reduce(part: Slice, pieces: Pieces, plan: Plan) -> tuple[int, Partial]:
    return part.end, reduce_slice(part.chunks(list(pieces.node_ids), plan.inputs), pieces, plan)


def _work(
    slices: Sequence[Slice], allocation: Allocation, timing: pl.DataFrame, models: pl.DataFrame
) -> Iterator[tuple[Slice, Pieces]]:
    """Each slice in which some job held a GPU, with the pieces that reach into it."""
    holdings, limits = allocation.holdings, models.select("series", "first", "last", "model_power_limit_w")
    nodes = allocation.gpus.select("node", "node_id").unique().sort("node_id")
    for at in range(0, len(slices), _SLICES_PER_LOOKUP):
        near = slices[at : at + _SLICES_PER_LOOKUP]
        nearby = (
            holdings.filter(pl.col("from") < near[-1].end, pl.col("to") > near[0].start)
            .join(timing, on="job")
            .with_columns(gpu=pl.int_ranges("first_gpu", "end_gpu"))
            .explode("gpu")
            .with_columns(
                series(),
                piece=pl.col("holding").cast(pl.Int64) * GPUS_PER_NODE + pl.col("gpu"),
                longest_step_us=longest_step_us(),
                last_moment=pl.col("to") - 1,
            )
            .lazy()
            .pipe(with_models, limits, at="last_moment", by=["series"])
            .select(
                "job",
                "series",
                "piece",
                "from",
                "to",
                "start",
                "window_us",
                "interval",
                "longest_step_us",
                *SAMPLE_FACTS,
            )
            .with_columns(pl.col("model_power_limit_w").fill_null(0))
            .sort("series", "from")
            .collect(engine="in-memory")
        )
        for part in near:
            pieces = nearby.filter(pl.col("from") < part.end, pl.col("to") > part.start)
            if pieces.height:
                held = nodes[(pieces["series"] // GPUS_PER_NODE).unique().sort()]
                yield part, Pieces({column.name: column.to_numpy() for column in pieces}, dict(held.iter_rows()))
