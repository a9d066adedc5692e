"""How many GPUs each node had at the time of each job."""

import polars as pl

from gputelemetry.samples.hardware import REMEMBERED_US

_START, _END, _LAST = pl.col("start"), pl.col("end"), pl.col("last")
# A lone row may be a stray one, so it counts only for the job that it falls in.
_IS_KNOWN = pl.col("first").is_between(_START, _END, closed="left") | (pl.col("second") < _END).fill_null(False)
_IS_RECENT = _LAST + REMEMBERED_US >= _START


def with_node_sizes(job_nodes: pl.DataFrame, jobs: pl.DataFrame, presence: pl.DataFrame) -> pl.DataFrame:
    """Add `node_gpus`. It is null, and so is `node_id`, for a node that had no samples by the job's end.

    Indices start at 0, so a silent GPU below the highest index still counts. So does one that has only lately fallen
    silent. A node that has long been silent is as it last was.
    """
    spans = presence.select("node_id", "first", "second", "last", node_gpus=pl.col("gpu").cast(pl.Int32) + 1)
    times = jobs.select(pl.col("start", "end").gather(job_nodes["job"])).hstack([job_nodes["node_id"]])
    # A node's highest index nearly always stays to the last, and only the other jobs need a look at all its spans.
    spans = spans.with_columns(node_last=_LAST.max().over("node_id"))
    highest = spans.sort("node_gpus", "last").unique("node_id", keep="last").sort("node_id").drop("node_id")
    rows = times.hstack(highest.select(pl.all().gather(times["node_id"])))
    node_last = pl.col("node_last")
    stayed = (node_last + REMEMBERED_US < _START) & (_LAST + REMEMBERED_US >= node_last)
    sizes = rows.select(pl.when(_IS_KNOWN & (_IS_RECENT | stayed)).then("node_gpus")).to_series()
    others = times.with_row_index().filter(sizes.is_null()).join(spans, on="node_id").filter(_IS_KNOWN)
    as_of = pl.when(_IS_RECENT.any()).then(_START).otherwise(_LAST.max()).over("index")
    others = others.filter(_LAST + REMEMBERED_US >= as_of).group_by("index").agg(pl.max("node_gpus")).sort("index")
    sizes = sizes.scatter(others["index"], others["node_gpus"])
    return job_nodes.with_columns(node_gpus=sizes, node_id=pl.when(sizes.is_not_null()).then("node_id"))
