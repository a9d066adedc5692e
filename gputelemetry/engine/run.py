"""Drive reduce, merge and finish over the slices of a store, or over the one slice that a trace is."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol

import polars as pl

from gputelemetry.core.executors import Progress, Workers, no_progress
from gputelemetry.core.limits import GPUS_PER_NODE
from gputelemetry.core.schema import SECOND
from gputelemetry.core.settings import Settings
from gputelemetry.engine.chunk import Chunk
from gputelemetry.engine.finish import job_table, summarize, with_hours, with_model_facts
from gputelemetry.engine.partials import Partial, merge, reduce_slice
from gputelemetry.engine.segments import Pieces
from gputelemetry.jobs.allocation import Allocation, series

# Partials are merged, and the jobs that have ended are folded to a row each, once they have this many rows.
_FOLD_AT_ROWS = 100_000
_SLICES_PER_LOOKUP = 48


class Slice(Protocol):
    """The samples with `start` <= time < `end`."""

    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...

    def chunks(self, nodes: Sequence[str]) -> Iterable[Chunk]:
        """At least the series of the given nodes, whose names are sorted."""


def compute(
    slices: Sequence[Slice],
    allocation: Allocation,
    settings: Settings,
    workers: Workers,
    progress: Progress = no_progress,
    *,
    in_detail: bool = True,
) -> pl.DataFrame:
    """The job table with its working columns; `in_detail`, with the hours and what findings need.

    The slices are in time order.
    """
    window = pl.max_horizontal(round(settings.window_s * SECOND), 2 * pl.col("interval"))
    timing = allocation.jobs.select("job", pl.col("start", "end").cast(pl.Int64), window=window)
    gpus = with_model_facts(allocation.gpus)
    work = _work(slices, allocation, timing)
    tasks = (partial(_reduce, part, pieces, settings, in_detail) for part, pieces in work)

    summaries, unmerged, rows = [], [Partial.empty()], 0
    for until, reduced in workers.in_order(tasks):
        unmerged.append(reduced)
        rows += reduced.pieces.height + 100
        if rows >= _FOLD_AT_ROWS:
            merged = merge(unmerged, until, settings)
            has_ended = pl.col("job").is_in(timing.filter(pl.col("end") <= until)["job"].implode())
            summaries.append(summarize(merged.filter(has_ended), gpus, timing, settings, in_detail))
            unmerged, rows = [merged.filter(~has_ended)], 0
        progress("Characterizing", until - slices[0].start, slices[-1].end - slices[0].start)
    summaries.append(summarize(merge(unmerged, 2**62, settings), gpus, timing, settings, in_detail))
    table = job_table(allocation.jobs, pl.concat(summaries), settings)
    return with_hours(table) if in_detail else table


def _reduce(part: Slice, pieces: Pieces, settings: Settings, in_detail: bool) -> tuple[int, Partial]:
    read: Callable[[], Iterable[Chunk]] = partial(part.chunks, list(pieces.node_ids))
    return part.end, reduce_slice(read, pieces, settings, in_detail)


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
            .select(
                "job",
                series(),
                "from",
                "to",
                "start",
                "window",
                piece=pl.col("holding") * GPUS_PER_NODE + pl.col("gpu"),
            )
            .sort("series", "from")
        )
        for part in near:
            pieces = nearby.filter(pl.col("from") < part.end, pl.col("to") > part.start)
            if pieces.height:
                held = nodes[(pieces["series"] // GPUS_PER_NODE).unique().sort()]
                yield (
                    part,
                    Pieces({column.name: column.to_numpy() for column in pieces}, dict(held.iter_rows())),
                )
