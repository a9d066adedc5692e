"""Drive reduce, merge and finish over the slices of a store, or over the one slice that a trace is."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol

import polars as pl

from gputelemetry.core.executors import Progress, Workers, no_progress
from gputelemetry.core.limits import GPUS_PER_NODE
from gputelemetry.engine.chunk import Chunk
from gputelemetry.engine.partials import Partial, finish, merge, reduce_slice
from gputelemetry.engine.segments import Pieces
from gputelemetry.jobs.allocation import Allocation, series
from gputelemetry.metrics.definitions import window_us
from gputelemetry.metrics.plan import Plan, with_model_facts

# Partials are merged, and the jobs that have ended are folded to a row each, once they have this many rows.
_FOLD_AT_ROWS = 100_000
_SLICES_PER_LOOKUP = 48


class Slice(Protocol):
    """The samples with `start` <= time < `end`."""

    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...

    def chunks(self, nodes: Sequence[str], columns: Collection[str]) -> Iterable[Chunk]:
        """At least the series of the given nodes, whose names are sorted."""


def compute(
    slices: Sequence[Slice], allocation: Allocation, plan: Plan, workers: Workers, progress: Progress = no_progress
) -> pl.DataFrame:
    """A row for each job, with its facts and the plan's formulas. The slices are in time order."""
    jobs, gpus = allocation.jobs, allocation.gpus.drop("node", "node_id")
    models = with_model_facts(allocation.models)
    window = window_us(pl.col("interval"), plan.settings)
    timing = jobs.select("job", pl.col("start", "end").cast(pl.Int64), window_us=window)
    tasks = (partial(_reduce, part, pieces, plan) for part, pieces in _work(slices, allocation, timing))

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


def _work(slices: Sequence[Slice], allocation: Allocation, timing: pl.DataFrame) -> Iterator[tuple[Slice, Pieces]]:
    """Each slice in which some job held a GPU, with the pieces that reach into it."""
    holdings = allocation.holdings.with_columns(holding=pl.int_range(pl.len()))
    nodes = allocation.gpus.select("node", "node_id").unique().sort("node_id")
    for at in range(0, len(slices), _SLICES_PER_LOOKUP):
        near = slices[at : at + _SLICES_PER_LOOKUP]
        nearby = (
            holdings.filter(pl.col("from") < near[-1].end, pl.col("to") > near[0].start)
            .join(timing, on="job")
            .with_columns(gpu=pl.int_ranges("first_gpu", "end_gpu"))
            .explode("gpu")
            .with_columns(series(), piece=pl.col("holding") * GPUS_PER_NODE + pl.col("gpu"))
            .select("job", "series", "piece", "from", "to", "start", "window_us")
            .sort("series", "from")
        )
        for part in near:
            pieces = nearby.filter(pl.col("from") < part.end, pl.col("to") > part.start)
            if pieces.height:
                held = nodes[(pieces["series"] // GPUS_PER_NODE).unique().sort()]
                yield part, Pieces({column.name: column.to_numpy() for column in pieces}, dict(held.iter_rows()))
