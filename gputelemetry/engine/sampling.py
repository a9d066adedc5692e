"""Find the sampling rates of an allocation, reading samples only where the census does not tell."""

from collections.abc import Iterator, Sequence

import polars as pl

from gputelemetry.core.limits import GPUS_PER_NODE
from gputelemetry.engine.chunk import Slice
from gputelemetry.jobs.allocation import Allocation
from gputelemetry.samples.hardware import READINGS
from gputelemetry.samples.rates import counters_in
from gputelemetry.samples.timing import Rows, with_rates


def sampled(
    allocation: Allocation,
    slices: Sequence[Slice],
    steady: pl.DataFrame,
    default_interval: int,
    intervals: pl.DataFrame | None = None,
) -> Allocation:
    """The allocation with its open jobs finished, and with holdings as `with_rates` gives them.

    `intervals` has the `interval` of each `job` whose samples may be gone.
    """
    # A job whose GPUs are not known still ends one interval after its node's last sample.
    most_gpus = allocation.gpus.select((pl.col("series") % GPUS_PER_NODE).max() + 1).item()
    unplaced = allocation.jobs.filter("is_open", pl.col("attribution") == "ambiguous").select(
        "job", node_id="sampled_node", first_gpu=0, end_gpu=most_gpus, **{"from": "start", "to": "end"}
    )
    asked = pl.concat([allocation.holdings, unplaced.drop_nulls().cast(allocation.holdings.schema)])
    holdings = rated(asked, allocation.gpus.select("node", "node_id").unique(), slices, steady, default_interval)
    latest = holdings.sort("to").unique(["job", "node_id", "first_gpu"], keep="last")
    found = latest.group_by("job").agg(interval=pl.max("row_interval"))
    found = found if intervals is None else pl.concat([found, intervals]).unique("job", keep="first")
    return allocation.with_rates(holdings.join(unplaced, on="job", how="anti"), found)


def rated(
    holdings: pl.DataFrame, nodes: pl.DataFrame, slices: Sequence[Slice], steady: pl.DataFrame, default_interval: int
) -> pl.DataFrame:
    """`with_rates`, reading from slices. Where that cuts a holding, each part still has the start as `held_from`."""
    holdings = holdings.with_columns(held_from="from")

    def read(wanted: pl.DataFrame) -> Iterator[Rows]:
        wanted = wanted.join(nodes, on="node_id")
        since, until = wanted.select(pl.min("from"), pl.max("to")).row(0)
        for part in (part for part in slices if part.start < until and part.end > since):
            near = wanted.filter(pl.col("from") < part.end, pl.col("to") > part.start).select("node", "node_id")
            node_ids = dict(near.unique().sort("node").iter_rows())
            for chunk in part.chunks(list(node_ids), READINGS) if node_ids else ():
                yield Rows(chunk.series(node_ids), chunk.starts, chunk.time, counters_in(chunk.samples), part.start)

    return with_rates(holdings, steady.join(nodes, on="node").drop("node"), read, default_interval)
