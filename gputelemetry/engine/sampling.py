"""Find the sampling rates of an allocation, reading samples only where the census does not tell."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from gputelemetry.core.limits import GPUS_PER_NODE
from gputelemetry.core.schema import ACTIVITY_SOURCES
from gputelemetry.engine.chunk import Slice
from gputelemetry.jobs.allocation import Allocation
from gputelemetry.samples.rates import counters_in
from gputelemetry.samples.timing import Rows, with_rates


def sampled(allocation: Allocation, slices: Sequence[Slice], steady: pl.DataFrame, default_interval: int) -> Allocation:
    """The allocation with its open jobs finished, and with holdings as `with_rates` gives them."""
    nodes = allocation.gpus.select("node", "node_id").unique()

    def read(wanted: pl.DataFrame) -> Iterator[Rows]:
        wanted = wanted.join(nodes, on="node_id")
        for part in slices:
            near = wanted.filter(pl.col("from") < part.end, pl.col("to") > part.start).select("node", "node_id")
            node_ids = dict(near.unique().sort("node").iter_rows())
            for chunk in part.chunks(list(node_ids), (*ACTIVITY_SOURCES, "power_w")) if node_ids else ():
                yield Rows(chunk.series(node_ids), chunk.starts, chunk.time, counters_in(chunk.samples), part.start)

    # A job whose GPUs are not known still ends one interval after its node's last sample.
    most_gpus = allocation.gpus.select((pl.col("series") % GPUS_PER_NODE).max() + 1).item()
    unplaced = allocation.jobs.filter("is_open", pl.col("attribution") == "ambiguous").select(
        "job", node_id="sampled_node", first_gpu=0, end_gpu=most_gpus, **{"from": "start", "to": "end"}
    )
    asked = pl.concat([allocation.holdings, unplaced.drop_nulls().cast(allocation.holdings.schema)])
    holdings = with_rates(asked, steady.join(nodes, on="node").drop("node"), read, default_interval)
    latest = holdings.sort("to").unique(["job", "node_id", "first_gpu"], keep="last")
    finished = allocation.with_intervals(latest.group_by("job").agg(interval=pl.max("row_interval")))
    return replace(finished, holdings=holdings.join(unplaced, on="job", how="anti"))
