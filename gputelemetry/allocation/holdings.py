"""Who held which GPU when: from job records, from the samples' job labels, or for a bare trace."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from gputelemetry.allocation.claims import claims_of
from gputelemetry.allocation.overlaps import without_overlaps
from gputelemetry.core import limits
from gputelemetry.core.arrays import Array
from gputelemetry.core.schema import JOB_FACTS, JOB_KEY, SECOND, TIME, conform
from gputelemetry.samples.census import Census

_SAME_SWEEP = 60 * SECOND

JOBS = pl.Schema(
    {
        "job": pl.UInt32(),
        **JOB_KEY,
        **JOB_FACTS,
        "job_id_raw": pl.String(),
        "attribution": pl.String(),
        "obstacle": pl.String(),  # why it is ambiguous, unless it is only that nothing names its GPUs
        "spacing": pl.Int64(),  # between the latest samples of its `sampled_node`: a first guess at its own
        "gpu_time": pl.Float64(),  # microseconds, summed over GPUs
        "elapsed_us": pl.Int64(),  # the time in which it held any
        # An open job ends with its last sample, 1 µs before `end`. `with_tails` adds the time that a last sample
        # stands for: once to `end`, `open_gpus` times to `gpu_time`, and `open_runs` times to `elapsed_us`.
        "is_open": pl.Boolean(),
        "open_gpus": pl.Float64(),
        "open_runs": pl.Int64(),
        "is_stale": pl.Boolean(),  # its record has no end, and yet it is over
        "sampled_node": pl.Int64(),  # the id of one of its nodes that had samples about its time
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
    """Jobs, what they held, the GPUs seen, and the spans of their models.

    A GPU's `series` is its `node_id` × `GPUS_PER_NODE` + `gpu`.
    """

    jobs: pl.DataFrame
    holdings: pl.DataFrame
    gpus: pl.DataFrame
    models: pl.DataFrame

    def closed(self, default_interval: int) -> "Allocation":
        """End the open jobs one `spacing` after their last sample, for when no samples are read to tell better."""
        jobs, end = self.jobs.with_columns(pl.col("spacing").fill_null(default_interval)), pl.col("end").cast(pl.Int64)
        tails = jobs.filter("is_open", pl.col("attribution") == "exact").select(
            "job", to=end, tail=pl.col("spacing") - 1
        )
        holdings = self.holdings.join(tails, on=["job", "to"], how="left", maintain_order="left")
        holdings = holdings.with_columns(pl.col("to") + pl.col("tail").fill_null(0)).drop("tail")
        return replace(self, jobs=with_tails(jobs, pl.col("spacing")), holdings=holdings)

    def only(self, wanted: pl.Expr) -> "Allocation":
        jobs = self.jobs.filter(wanted)
        if jobs.height == self.jobs.height:
            return self
        return replace(self, jobs=jobs, holdings=self.holdings.filter(pl.col("job").is_in(jobs["job"].implode())))

    def nodes(self) -> list[str]:
        """The sorted names of the nodes that are held."""
        return self.gpus.join(self.holdings, on="node_id", how="semi")["node"].unique().sort().to_list()

    def with_node_names(self, spans: pl.DataFrame) -> pl.DataFrame:
        return spans.join(self.gpus.select("node_id", "node").unique(), on="node_id")


def with_tails(jobs: pl.DataFrame, tail: pl.Expr) -> pl.DataFrame:
    """End the open jobs, given the microseconds that the last sample of each stands for."""
    return jobs.with_columns(
        end=(pl.col("end").cast(pl.Int64) + (tail - 1).clip(0) * pl.col("is_open")).cast(TIME),
        gpu_time=pl.col("gpu_time") + tail * pl.col("open_gpus"),
        elapsed_us=pl.col("elapsed_us") + tail * pl.col("open_runs"),
        is_open=False,
        open_gpus=0.0,
        open_runs=pl.lit(0, pl.Int64),
    )


def from_records(records: pl.DataFrame, census: Census) -> Allocation:
    """Each record is a job. One whose GPUs cannot be told is `ambiguous`, and holds none."""
    nodes = _numbered(census)
    jobs, claims = claims_of(records, nodes, census)
    holdings = without_overlaps(claims := _with_resources(claims))
    claimed, held = (_time_by_job(spans, jobs.height) for spans in (claims, holdings))
    kept = pl.Series(np.divide(held, claimed, out=np.ones(jobs.height), where=claimed > 0))
    elapsed_us, cards = pl.col("end") - pl.col("start") - pl.col("is_open"), pl.col("gpus") * pl.col("cards")
    jobs = jobs.with_columns(
        attribution=pl.when("is_exact").then(pl.lit("exact")).otherwise(pl.lit("ambiguous")),
        elapsed_us=elapsed_us,
        gpu_time=elapsed_us.cast(pl.Float64) * cards * kept,
        open_gpus=cards * pl.col("is_open"),
        open_runs="is_open",
    )
    return _allocation(jobs, holdings, nodes, census)


def _with_resources(claims: pl.DataFrame) -> pl.DataFrame:
    """Jobs compete for a node as a whole while all claims on it are alike; otherwise they do for each of its GPUs."""
    unlike = (pl.max("first_gpu") > 0) | (pl.min("end_gpu") != pl.max("end_gpu"))
    shared = claims.group_by("node_id").agg(is_shared=unlike).filter("is_shared")["node_id"]
    if shared.is_empty():
        return claims.with_columns(resource="node_id")
    is_shared = pl.col("node_id").is_in(shared.implode())
    singly = each_gpu(claims.filter(is_shared)).drop("gpu").rename({"series": "resource"})
    whole = claims.filter(~is_shared).with_columns(resource=pl.col("node_id") * limits.GPUS_PER_NODE)
    return pl.concat([whole, singly])


def from_labels(census: Census) -> Allocation:
    """Each label is a job, which holds the samples that carry it."""
    nodes = _numbered(census)
    spans = census.labels.join(nodes, on="node").with_columns(series())
    jobs = _label_jobs(spans)
    holdings = spans.join(jobs.select("job_id", "job"), on="job_id").select(
        "job",
        "node_id",
        pl.col("first").alias("from"),
        to=pl.col("last") + 1,
        first_gpu="gpu",
        end_gpu=pl.col("gpu") + 1,
    )
    return _allocation(jobs, holdings, nodes, census)


def _label_jobs(spans: pl.DataFrame) -> pl.DataFrame:
    """A row for each `job_id` of the spans. Its times still lack the interval that each last sample stands for.

    A job has a run for each time that its label comes back. It holds a GPU for a whole run, even one that is
    silent, but for the time in which that GPU has samples without the label.
    """
    first, last, before, after = (pl.col(name) for name in ("first", "last", "before", "after"))
    run_first, run_last = first.min().over("run"), last.max().over("run")
    since = pl.when(before >= run_first).then(first).otherwise(run_first)
    until = pl.when(after <= run_last).then(last).otherwise(run_last)
    pause = first - last.cum_max().shift().over("job_id")
    is_back = ~pl.struct("job_id", "series").is_first_distinct()
    is_new_run = (pause > pl.when(is_back).then(0).otherwise(_SAME_SWEEP)).fill_null(True)
    is_first_of_run = pl.col("run").is_first_distinct()
    return (
        spans.sort("job_id", "first", "series")
        .with_columns(run=is_new_run.cum_sum())
        .with_columns(gpu_time=(until - since).cast(pl.Float64), elapsed_us=(run_last - run_first) * is_first_of_run)
        .group_by("job_id")
        .agg(
            pl.sum("gpu_time", "elapsed_us"),
            start=first.min(),
            end=last.max() + 1,
            nodes=pl.col("node_id").n_unique(),
            gpus=pl.col("series").n_unique(),
            sampled_node=pl.min("node_id"),
            open_gpus=pl.len(),
            open_runs=pl.col("run").n_unique(),
        )
        .sort("start", "job_id")
        .with_row_index("job")
        .with_columns(attempt=1, attribution=pl.lit("label"), is_open=True, is_stale=False)
    )


def as_one_job(job_id: str, census: Census) -> Allocation:
    spans = census.gpus.select("node", "gpu", first=pl.min("first"), last=pl.max("last"), job_id=pl.lit(job_id))
    return from_labels(replace(census, labels=conform(spans, census.labels.schema)))


def series() -> pl.Expr:
    """One number for each GPU of the machine."""
    return (pl.col("node_id") * limits.GPUS_PER_NODE + pl.col("gpu")).alias("series")


def each_gpu(spans: pl.DataFrame) -> pl.DataFrame:
    """Split holdings or claims into one for each `gpu`, with its `series`."""
    spans = spans.with_columns(gpu=pl.int_ranges("first_gpu", "end_gpu", dtype=pl.Int32)).explode("gpu")
    return spans.with_columns(series(), first_gpu="gpu", end_gpu=pl.col("gpu") + 1)


def _numbered(census: Census) -> pl.DataFrame:
    return census.gpus.select(pl.col("node").unique().sort()).with_columns(node_id=pl.int_range(pl.len()))


def _allocation(jobs: pl.DataFrame, holdings: pl.DataFrame, nodes: pl.DataFrame, census: Census) -> Allocation:
    gpus = census.gpus.join(nodes, on="node").select(
        "node", "node_id", series(), gpu_name=pl.format("{}:{}", "node", "gpu")
    )
    models = census.models.join(nodes, on="node").select(series(), "gpu_model", "first", "last")
    spacings = census.gpus.join(nodes, on="node").group_by(sampled_node="node_id").agg(pl.min("spacing"))
    jobs = jobs.join(spacings, on="sampled_node", how="left", maintain_order="left")
    return Allocation(conform(jobs, JOBS), conform(holdings, HOLDINGS), gpus, models)


def _time_by_job(spans: pl.DataFrame, jobs: int) -> Array:
    gpu_time = (spans["to"] - spans["from"]).cast(pl.Float64) * (spans["end_gpu"] - spans["first_gpu"])
    return np.bincount(spans["job"].to_numpy(), gpu_time.to_numpy(), jobs)
