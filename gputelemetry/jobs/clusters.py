"""Samples name a node but no cluster, so two clusters' records cannot share a node's name."""

import polars as pl

from gputelemetry.core.errors import TelemetryError, quoted


def refuse_shared_node_names(records: pl.DataFrame) -> None:
    """A node that went from one cluster to another is still one node."""
    if records["cluster"].drop_nulls().n_unique() < 2:
        return
    held = records.select("cluster", "start", end=pl.coalesce("end", "start"), node="hosts").explode("node")
    spans = held.drop_nulls().group_by("node", "cluster").agg(pl.min("start"), pl.max("end"))
    both = spans.join(spans, on="node").filter(
        pl.col("cluster") < pl.col("cluster_right"),
        pl.col("start") < pl.col("end_right"),
        pl.col("start_right") < pl.col("end"),
    )
    if both.height:
        node, one, other = map(quoted, both.select("node", "cluster", "cluster_right").sort(pl.all()).row(0))
        raise TelemetryError(
            f"the clusters {one} and {other} each have a node {node}, and samples do not say which they are from.",
            "Give one cluster's records, as from sacct -M NAME, with its own samples; and keep a store for each.",
        )
