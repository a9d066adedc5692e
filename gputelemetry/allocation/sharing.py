"""Handle jobs whose labels are on one GPU at once, as with time-sliced pods. Its samples are of no one of them."""

from dataclasses import replace

import polars as pl

from gputelemetry.allocation.holdings import Allocation, series, without_overlaps
from gputelemetry.core.schema import SHARED_WITH
from gputelemetry.records.gpu_log import by_label_id

_IS_SHARED = pl.col("job_id").str.contains(SHARED_WITH, literal=True)
_MOST_SHARED = 0.1  # of a job's time. Labels overlap for a scrape or two where one job follows another.
_OBSTACLE = (
    "The job shared a GPU with others, and the samples are of the whole card."
    " Classify the samples without their job labels to see what the card did."
)


def _any_shared(labels: pl.DataFrame) -> bool:
    return bool(labels.height and labels["job_id"].str.contains(SHARED_WITH, literal=True).any())


def for_each_job(labels: pl.DataFrame) -> pl.DataFrame:
    """Turn each stretch of a label that names several jobs into a stretch for each job."""
    if not _any_shared(labels):
        return labels
    return labels.with_columns(pl.col("job_id").str.split(SHARED_WITH)).explode("job_id")


def with_shared_gpus(allocation: Allocation, labels: pl.DataFrame, records: pl.DataFrame) -> Allocation:
    """Make the jobs that shared a GPU ambiguous. `labels` are the census's own, and `records` may be empty."""
    if not _any_shared(labels):
        return allocation
    shared = labels.filter(_IS_SHARED)
    jobs, start, end = allocation.jobs, pl.col("start"), pl.col("end")
    ids = by_label_id(records.select("job_id", "job_id_raw").with_row_index("job")) if records.height else jobs
    on_gpu = (
        for_each_job(shared.with_row_index("stretch"))
        .join(ids.select("job", "job_id"), on="job_id")
        .join(jobs.select("job", pl.col("start", "end").cast(pl.Int64)), on="job")
        .select(
            *("stretch", "job", "node", "gpu"),
            duration=end - start,
            start=pl.max_horizontal(start, "first"),
            end=pl.min_horizontal(end, pl.coalesce("after", pl.col("last") + 1)),
        )
    )
    overlap = (pl.min_horizontal(end, "end_right") - pl.max_horizontal(start, "start_right")).clip(0)
    sharing = (
        on_gpu.join(on_gpu, on="stretch")
        .filter(pl.col("job") != pl.col("job_right"))
        .group_by("stretch", "job", "node", "gpu")
        .agg(share=(overlap / pl.col("duration")).max())
        .filter(pl.sum("share").over("job", "node", "gpu") > _MOST_SHARED)
    )
    shares = pl.col("job").is_in(sharing["job"].implode())
    # Only a record says how much of a card the job was given.
    gpu_time = (end - start).cast(pl.Int64) * pl.col("gpus") if records.height else pl.lit(None)
    facts = {"attribution": pl.lit("ambiguous"), "obstacle": pl.lit(_OBSTACLE), "gpu_time": gpu_time}
    jobs = jobs.with_columns(pl.when(shares).then(fact).otherwise(name).alias(name) for name, fact in facts.items())
    held = allocation.holdings.filter(~shares).with_columns(gpu="first_gpu").with_columns(resource=series())
    return replace(allocation, jobs=jobs, holdings=without_overlaps(held).select(allocation.holdings.columns))
