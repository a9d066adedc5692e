"""Drive reduce, merge and finish over the slices of a store, or over the one slice that a trace is."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import TypeVar

import polars as pl

from gputelemetry.core.executors import Progress, Workers, no_progress
from gputelemetry.core.limits import GPUS_PER_NODE
from gputelemetry.core.schema import FOREVER
from gputelemetry.engine.chunk import Slice
from gputelemetry.engine.partials import finish, merge
from gputelemetry.engine.reduce import Partial, reduce_slice
from gputelemetry.engine.segments import Pieces
from gputelemetry.jobs.allocation import Allocation, each_gpu
from gputelemetry.metrics.definitions import SAMPLE_FACTS, longest_step_us, window_us
from gputelemetry.metrics.plan import Plan, with_model_facts
from gputelemetry.samples.hardware import with_models

S = TypeVar("S", bound=Slice)

# Partials are merged, and the jobs that have ended are folded to a row each, once they have this many rows.
_FOLD_AT_ROWS = 100_000
_SLICES_PER_LOOKUP = 48
_PIECES = ("job", "series", "piece", "from", "to", "start", "window_us", "interval", "longest_step_us", *SAMPLE_FACTS)


def compute(
    slices: Sequence[Slice], allocation: Allocation, plan: Plan, workers: Workers, progress: Progress = no_progress
) -> pl.DataFrame:
    """A row for each job, with its facts and the plan's formulas. The slices are in time order.

    The allocation comes from `sampled`.
    """
    run = Run(allocation, plan)
    tasks = (
        partial(_reduce, part, as_pieces(held, run.nodes), plan) for part, held in run.held_in(slices) if held.height
    )

    def reduced() -> Iterator[tuple[int, Partial]]:
        for until, result in workers.in_order(tasks):
            yield until, result
            progress("Characterizing", until - slices[0].start, slices[-1].end - slices[0].start)

    return run.table(reduced())


def _reduce(part: Slice, pieces: Pieces, plan: Plan) -> tuple[int, Partial]:
    return part.end, reduce_pieces(part, pieces, plan)


def reduce_pieces(part: Slice, pieces: Pieces, plan: Plan) -> Partial:
    return reduce_slice(part.chunks(list(pieces.node_ids), plan.inputs), pieces, plan)


@lru_cache(maxsize=8)
def empty_partial(plan: Plan) -> Partial:
    return reduce_slice([], Pieces({}, {}), plan)


class Run:
    """What an allocation asks of each slice, and the way from the slices' partials to its jobs' rows.

    `windows` has the `window_us` of each `job` for which that is already settled.
    """

    def __init__(self, allocation: Allocation, plan: Plan, windows: pl.DataFrame | None = None) -> None:
        self.allocation, self.plan = allocation, plan
        self.nodes = allocation.gpus.select("node", "node_id").unique().sort("node_id")
        self.models = with_model_facts(allocation.models)
        own = windows_of(allocation.holdings, plan)
        windows = own if windows is None else pl.concat([windows, own]).unique("job", keep="first")
        self.timing = allocation.jobs.select("job", pl.col("start", "end").cast(pl.Int64)).join(windows, on="job")

    def held_in(self, slices: Sequence[S]) -> Iterator[tuple[S, pl.DataFrame]]:
        """Each slice, with the rows of `piece_table` that reach into it."""
        for at in range(0, len(slices), _SLICES_PER_LOOKUP):
            near = slices[at : at + _SLICES_PER_LOOKUP]
            holdings = self.allocation.holdings.filter(pl.col("from") < near[-1].end, pl.col("to") > near[0].start)
            nearby = piece_table(holdings.join(self.timing, on="job"), self.models)
            for part in near:
                yield part, nearby.filter(pl.col("from") < part.end, pl.col("to") > part.start)

    def table(self, partials: Iterable[tuple[int, Partial]]) -> pl.DataFrame:
        """Partials come in order, each with the time until which all samples have then been seen."""
        plan, gpus = self.plan, self.allocation.gpus.drop("node", "node_id")
        summaries, unmerged, rows = [], [empty_partial(plan)], 0
        for until, reduced in partials:
            unmerged.append(reduced)
            rows += reduced["pieces"].height + 100
            if rows >= _FOLD_AT_ROWS:
                merged = merge(unmerged, until, plan)
                has_ended = pl.col("job").is_in(self.timing.filter(pl.col("end") <= until)["job"].implode())
                summaries.append(finish(filtered(merged, has_ended), gpus, self.models, self.timing, plan))
                unmerged, rows = [filtered(merged, ~has_ended)], 0
        summaries.append(finish(merge(unmerged, FOREVER, plan), gpus, self.models, self.timing, plan))
        return plan.completed(self.allocation.jobs, pl.concat(summaries))


def filtered(tables: Partial, wanted: pl.Expr) -> Partial:
    return {name: table.filter(wanted) for name, table in tables.items()}


def windows_of(holdings: pl.DataFrame, plan: Plan) -> pl.DataFrame:
    return holdings.group_by("job").agg(window_us=window_us(pl.max("interval"), plan.settings))


def piece_table(holdings: pl.DataFrame, models: pl.DataFrame) -> pl.DataFrame:
    """The columns of `Pieces`, from holdings that have their rates and their job's `start` and `window_us`."""
    limits = models.select("series", "first", "last", "model_power_limit_w")
    return (
        each_gpu(holdings)
        .with_columns(
            piece=pl.col("holding").cast(pl.Int64) * GPUS_PER_NODE + pl.col("gpu"),
            longest_step_us=longest_step_us(),
            last_moment=pl.col("to") - 1,
        )
        .lazy()
        .pipe(with_models, limits, at="last_moment", by=["series"])
        .select(*_PIECES, "held_from")
        .with_columns(pl.col("model_power_limit_w").fill_null(0))
        .sort("series", "from")
        .collect(engine="in-memory")
    )


def as_pieces(held: pl.DataFrame, nodes: pl.DataFrame) -> Pieces:
    """`nodes` has every node's name, in the order of their ids."""
    named = nodes[(held["series"] // GPUS_PER_NODE).unique().sort()]
    return Pieces({name: held[name].to_numpy() for name in _PIECES}, dict(named.iter_rows()))
