"""Find the records that tell of one run of a job, in whatever files they came, and make one of them."""

import polars as pl

from gputelemetry.core.schema import SECOND

_JOB = ("cluster", "job_id")
_FILLED = (
    *("job_id_raw", "user", "account", "name", "partition", "qos", "constraints", "hbm_requested_mib"),
    *("nodes", "hosts", "gpus", "gpu_model"),
)
# Sources differ by seconds about a start, and Slurm waits two minutes before it runs a requeued job again.
_SAME_START = 60 * SECOND


def each_run_once(rows: pl.DataFrame) -> pl.DataFrame:
    """Of one run's records, the one that knows the end wins; then the higher `authority`; then the later `export`.

    What it leaves open is filled in from the others.
    """
    if rows["export"].n_unique() > 1:
        rows = _with_ids_alike(rows)
    is_alone = ~rows["job_id"].is_duplicated()
    if not is_alone.all():
        rows = pl.concat([rows.filter(is_alone), _merged_by_run(_without_rezoned(rows.filter(~is_alone)))])
    return rows.sort("start", *_JOB).with_columns(attempt=pl.int_range(1, pl.len() + 1, dtype=pl.Int32).over(_JOB))


def _with_ids_alike(rows: pl.DataFrame) -> pl.DataFrame:
    """Not every source knows the cluster, or that job 123 is task 120_3."""
    tasks = rows.filter(pl.col("job_id") != pl.col("job_id_raw")).unique("job_id_raw", keep="last")
    tasks = tasks.select(job_id="job_id_raw", task="job_id", task_cluster="cluster")
    is_task = pl.col("task").is_not_null() & (pl.col("cluster") == pl.col("task_cluster")).fill_null(True)
    cluster = pl.col("cluster")
    return (
        rows.join(tasks, on="job_id", how="left", maintain_order="left")
        .with_columns(
            job_id=pl.when(is_task).then("task").otherwise("job_id"),
            job_id_raw=pl.when(is_task).then("job_id").otherwise("job_id_raw"),
        )
        .with_columns(cluster.fill_null(pl.when(cluster.min() == cluster.max()).then(cluster.min()).over("job_id")))
        .select(rows.columns)
    )


def _without_rezoned(rows: pl.DataFrame) -> pl.DataFrame:
    """The same text read as another instant is a correction of the time zone."""
    spelling = (*_JOB, "start_as_written")
    is_newest = pl.col("export") == pl.col("export").max().over(spelling)
    return rows.filter(is_newest | (pl.col("start") == pl.col("start").sort_by("export").last().over(spelling)))


def _merged_by_run(rows: pl.DataFrame) -> pl.DataFrame:
    # Two runs of one job cannot overlap, so records that do are of one run.
    start, end = (pl.col(name).cast(pl.Int64) for name in ("start", "end"))
    latest_end = pl.max_horizontal(pl.coalesce(end, start + _SAME_START) + pl.col("leeway").fill_null(0), start + 1)
    is_first = (start >= latest_end.cum_max().shift()).over(_JOB).fill_null(True)
    rows = rows.with_row_index("row").sort(*_JOB, "start").with_columns(run=is_first.cum_sum())
    rows = rows.sort("run", pl.col("end").is_not_null(), "authority", "export", "row")
    return (
        rows.with_columns(pl.col(_FILLED).forward_fill().over("run"))
        # One export knows its own runs apart, even if another's record reaches across them.
        .filter(pl.col("export") == pl.col("export").last().over("run"))
        .filter(pl.col("authority") == pl.col("authority").last().over("run"))
        .filter(pl.col("end").is_not_null() | pl.col("end").last().over("run").is_null())
        .unique(["run", "start"], keep="last")
        .drop("row", "run")
    )
