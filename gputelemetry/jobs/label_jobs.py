"""Make jobs of the labels in the samples: when each ran, and how much GPU time it held."""

import polars as pl

from gputelemetry.core.schema import SECOND

_SAME_SWEEP = 60 * SECOND


def label_jobs(spans: pl.DataFrame) -> pl.DataFrame:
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
