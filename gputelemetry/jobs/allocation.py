"""Who held which GPU when: from job records, from the samples' job labels, or for a bare trace."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from gputelemetry.core import limits
from gputelemetry.core.arrays import Array
from gputelemetry.core.schema import JOB_FACTS, JOB_KEY, TIME, conform
from gputelemetry.jobs.claims import claims_of
from gputelemetry.jobs.overlaps import without_overlaps
from gputelemetry.samples.census import Census

JOBS = pl.Schema(
    {
        "job": pl.UInt32(),
        **JOB_KEY,
        **JOB_FACTS,
        "attribution": pl.String(),
        "obstacle": pl.String(),  # why it is ambiguous, unless it is only that nothing names its GPUs
        "interval": pl.Int64(),
        "gpu_time": pl.Float64(),  # microseconds, summed over GPUs
    }
)
# GPUs `first_gpu` up to but not including `end_gpu` of a node. No two holdings overlap.
HOLDINGS = pl.Schema(
    {
        "job": pl.UInt32(),
        "node_id": pl.Int64(),
        "first_gpu": pl.Int32(),
        "end_gpu": pl.Int32(),
        "from": pl.Int64(),
        "to": pl.Int64(),
    }
)


@dataclass(frozen=True)
class Allocation:
    """Jobs, what they held, and the GPUs seen. A GPU's `series` is its `node_id` × `GPUS_PER_NODE` + `gpu`."""

    jobs: pl.DataFrame
    holdings: pl.DataFrame
    gpus: pl.DataFrame

    def only(self, wanted: pl.Expr) -> "Allocation":
        jobs = self.jobs.filter(wanted)
        if jobs.height == self.jobs.height:
            return self
        return Allocation(jobs, self.holdings.filter(pl.col("job").is_in(jobs["job"].implode())), self.gpus)

    def nodes(self) -> list[str]:
        """The sorted names of the nodes that are held."""
        return self.gpus.join(self.holdings, on="node_id", how="semi")["node"].unique().sort().to_list()

    def holding_of(self, samples: pl.DataFrame) -> pl.Series:
        """Number the holdings of one job, and give each of its samples' number. It changes after a suspension."""
        held = self.holdings.join(self.gpus.select("node_id", "node").unique(), on="node_id").with_row_index("holding")
        held = held.with_columns(gpu=pl.int_ranges("first_gpu", "end_gpu", dtype=pl.Int16)).explode("gpu").sort("from")
        rows = samples.select("node", "gpu", pl.col("time").cast(pl.Int64))
        return rows.join_asof(held, left_on="time", right_on="from", by=["node", "gpu"], check_sortedness=False)[
            "holding"
        ]

    def own(self, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """The samples of each frame that are held."""
        nodes = self.gpus.select("node_id", pl.col("node").cast(pl.Categorical)).unique()
        holdings = self.holdings.join(nodes, on="node_id")
        is_near = pl.col("node").is_in(holdings["node"].implode())
        in_time = pl.col("time").is_between("from", "to", closed="left")
        is_held = in_time & pl.col("gpu").is_between("first_gpu", "end_gpu", closed="left")
        # A trace's holdings are one for each GPU, and joining on the node alone would multiply its rows.
        keys = ["node", "gpu"] if (holdings["end_gpu"] - holdings["first_gpu"] == 1).all() else ["node"]
        holdings = holdings.with_columns(pl.col("first_gpu").cast(pl.Int16).alias(key) for key in keys[1:])
        for frame in frames:
            yield frame.filter(is_near).join(holdings, on=keys).filter(is_held).select(frame.columns)


def from_records(records: pl.DataFrame, census: Census, default_interval: int) -> Allocation:
    """Each record is a job. One whose GPUs cannot be told is `ambiguous`, and holds none."""
    nodes, gpus = _numbered(census, default_interval)
    jobs, claims = claims_of(records, nodes, census, default_interval)
    jobs = jobs.with_columns(attribution=pl.when("is_exact").then(pl.lit("exact")).otherwise(pl.lit("ambiguous")))
    return _allocation(jobs, _with_resources(claims, nodes), gpus)


def _with_resources(claims: pl.DataFrame, nodes: pl.DataFrame) -> pl.DataFrame:
    """Jobs compete for a node as a whole, unless some job holds a part of it; then they do for each of its GPUs."""
    node_gpus = nodes["node_gpus"].gather(claims["node_id"])
    shared = claims["node_id"].filter((claims["first_gpu"] > 0) | (claims["end_gpu"] != node_gpus))
    if shared.is_empty():
        return claims.with_columns(resource="node_id")
    is_shared, gpu = pl.col("node_id").is_in(shared.unique().implode()), pl.col("gpu").cast(pl.Int32)
    singly = claims.filter(is_shared).with_columns(gpu=pl.int_ranges("first_gpu", "end_gpu")).explode("gpu")
    singly = singly.with_columns(first_gpu=gpu, end_gpu=gpu + 1, resource=series()).drop("gpu")
    whole = claims.filter(~is_shared).with_columns(resource=pl.col("node_id") * limits.GPUS_PER_NODE)
    return pl.concat([whole, singly])


def from_labels(census: Census, default_interval: int) -> Allocation:
    """Each label is a job, on the GPUs that carried it, from its first sample to an interval after its last."""
    nodes, gpus = _numbered(census, default_interval)
    spans = census.labels.join(nodes, on="node")
    jobs = (
        spans.group_by("job_id")
        .agg(
            pl.col("interval").max(),
            start=pl.col("first").min(),
            end=pl.col("last").max() + pl.col("interval").max(),
            nodes=pl.col("node").n_unique(),
            gpus=pl.len(),
        )
        .sort("start", "job_id")
        .with_row_index("job")
        .with_columns(attempt=1, attribution=pl.lit("label"), cards=1.0)
    )
    claims = spans.join(jobs.select("job_id", "job"), on="job_id").select(
        "job",
        "node_id",
        pl.col("first").alias("from"),
        to=pl.col("last") + 1,
        first_gpu="gpu",
        end_gpu=pl.col("gpu") + 1,
        resource=series(),
    )
    return _allocation(jobs, claims, gpus)


def as_one_job(job_id: str, census: Census, default_interval: int) -> Allocation:
    labels = census.gpus.select(pl.lit(job_id).alias("job_id"), "node", "gpu", "first", "last")
    return from_labels(replace(census, labels=labels), default_interval)


def series() -> pl.Expr:
    """One number for each GPU of the machine."""
    return (pl.col("node_id") * limits.GPUS_PER_NODE + pl.col("gpu")).alias("series")


def _numbered(census: Census, default_interval: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    nodes = census.nodes(default_interval).sort("node").with_columns(node_id=pl.int_range(pl.len()))
    return nodes, census.gpus.join(nodes, on="node").select(
        "node", "node_id", series(), "gpu_model", node_interval="interval", gpu_name=pl.format("{}:{}", "node", "gpu")
    )


def _allocation(jobs: pl.DataFrame, claims: pl.DataFrame, gpus: pl.DataFrame) -> Allocation:
    holdings = without_overlaps(claims)
    claimed, held = (_time_by_job(spans, jobs.height) for spans in (claims, holdings))
    kept = pl.Series(np.divide(held, claimed, out=np.ones(jobs.height), where=claimed > 0))
    jobs = jobs.with_columns(
        pl.col("start", "end").cast(TIME),
        gpu_time=(pl.col("end") - pl.col("start")).cast(pl.Float64) * pl.col("gpus") * pl.col("cards") * kept,
    )
    return Allocation(conform(jobs, JOBS), conform(holdings, HOLDINGS), gpus)


def _time_by_job(spans: pl.DataFrame, jobs: int) -> Array:
    gpu_time = (spans["to"] - spans["from"]).cast(pl.Float64) * (spans["end_gpu"] - spans["first_gpu"])
    return np.bincount(spans["job"].to_numpy(), gpu_time.to_numpy(), jobs)
