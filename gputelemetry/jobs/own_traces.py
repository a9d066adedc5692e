"""A trace taken inside a job shows only that job's GPUs, and so does not tell how many its node has."""

import polars as pl

from gputelemetry.core.schema import SECOND
from gputelemetry.jobs.gpu_log import by_label_id
from gputelemetry.samples.census import Census

_JOB_NODE = ["job", "node"]
_DURING_JOB = (pl.col("first") < pl.col("end")) & (pl.col("last") >= pl.col("start"))
_WATCHED_BEFORE = pl.col("before") >= pl.col("start") - 60 * SECOND


def traced_nodes(jobs: pl.DataFrame, census: Census) -> pl.DataFrame:
    """Each `job` and `node` whose samples begin with the job and all carry its label; with its `start` and `end`."""
    labelled = (
        by_label_id(jobs.select("job", "job_id", "job_id_raw", "start", "end"))
        .join(census.labels.drop_nulls("per_gpu_since"), on="job_id")
        .filter(_DURING_JOB)
        .group_by(*_JOB_NODE, "start", "end")
        .agg(labelled=pl.n_unique("gpu"), was_watched=_WATCHED_BEFORE.any())
        .filter(~pl.col("was_watched"))
    )
    sampled = labelled.join(census.presence, on="node").filter(_DURING_JOB)
    sampled = sampled.group_by(_JOB_NODE).agg(labelled=pl.n_unique("gpu"))
    return labelled.join(sampled, on=[*_JOB_NODE, "labelled"], how="semi").select(*_JOB_NODE, "start", "end")


def neighbours_of(traced: pl.DataFrame, jobs: pl.DataFrame, job_nodes: pl.DataFrame) -> pl.DataFrame:
    """The other jobs on those nodes at those times. The samples are not theirs, however many GPUs they held."""
    spans = traced.sort("start").select("node", since="start", until=pl.col("end").cum_max().over("node"))
    others = job_nodes.join(traced, on=_JOB_NODE, how="anti").join(jobs.select("job", "start", "end"), on="job")
    return (
        others.sort("end")
        .join_asof(spans, left_on="end", right_on="since", by="node", allow_exact_matches=False, check_sortedness=False)
        .filter(pl.col("until") > pl.col("start"))
    )
