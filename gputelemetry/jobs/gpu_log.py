"""Match the entries of GPU logs (job, node, moment, GPUs) to the runs that they were written in."""

import polars as pl

from gputelemetry.core import mig
from gputelemetry.core.schema import SECOND

# A prolog can run before the recorded start, and an epilog runs after the end. Further off, an id was used again.
_MOST_APART = 15 * 60 * SECOND
_CLOCK_SKEW = 30 * SECOND


def with_gpu_ids(runs: pl.DataFrame, log: pl.DataFrame) -> pl.DataFrame:
    runs = runs.drop("gpu_ids")
    if log.is_empty():
        return runs
    found = _matched(runs, log)
    # Slurm numbers the slices of a card one by one, so on a node that has any, its indices are not the cards'.
    mig_nodes = pl.concat(
        [
            runs.filter(pl.col("gpu_model").str.contains(mig.PROFILE))["hosts"].explode(),
            found.filter(pl.col("id").str.starts_with("MIG-"))["node"],
        ]
    )
    is_misleading = pl.col("node").is_in(mig_nodes.drop_nulls().implode()) & pl.col("id").str.contains(r"^\d+$")
    ids = (
        found.filter(~is_misleading)
        .unique(["run", "node", "id"])
        .sort("run", "node", pl.col("id").str.len_bytes(), "id")
        .group_by("run")
        .agg(gpu_ids=pl.format("{}:{}", "node", "id"))
    )
    return runs.with_row_index("run").join(ids, on="run", how="left", maintain_order="left").drop("run")


def unmatched(runs: pl.DataFrame, log: pl.DataFrame) -> list[str]:
    """The jobs of which no entry fits a run."""
    if log.is_empty():
        return []
    return log.join(_matched(runs, log), on="job_id", how="anti")["job_id"].unique().sort().to_list()


def by_either_id(jobs: pl.DataFrame) -> pl.DataFrame:
    """The rows once for each of their ids, as `job_id`. Labels and logs mostly have the raw one."""
    raw = jobs.filter(pl.col("job_id") != pl.col("job_id_raw")).with_columns(job_id="job_id_raw")
    return pl.concat([jobs, raw]).drop("job_id_raw")


def node_and_id(gpu_ids: str) -> pl.Expr:
    return pl.col(gpu_ids).str.splitn(":", 2).struct.rename_fields(["node", "id"]).struct.unnest()


def _matched(runs: pl.DataFrame, log: pl.DataFrame) -> pl.DataFrame:
    """A row for each `run`, `node` and `id`, with the `job_id` that the log used."""
    entries = by_either_id(log.with_row_index("entry").select("entry", "job_id", "job_id_raw", "cluster", "start"))
    run_ids = by_either_id(runs.with_row_index("run").select("run", "job_id", "job_id_raw", "cluster", "start", "end"))
    ids = log.with_row_index("entry").select("entry", "job_id", "gpu_ids").explode("gpu_ids")
    ids = ids.select("entry", "job_id", node_and_id("gpu_ids"))
    hosts = runs.with_row_index("run").select("run", node="hosts").explode("node")

    moment, start, end = (pl.col(name).cast(pl.Int64) for name in ("start_logged", "start", "end"))
    apart = pl.when(moment.is_not_null()).then(pl.max_horizontal(start - moment, moment - end + 1, 0))
    pairs = (
        run_ids.join(entries, on="job_id", suffix="_logged")
        .filter((pl.col("cluster") == pl.col("cluster_logged")).fill_null(True))
        .select("entry", "run", "start", apart=apart)
        .filter(pl.col("apart").fill_null(0) <= _MOST_APART)
        .unique()
        .join(ids.select("entry", "node").unique(), on="entry")
        .join(hosts, on=["run", "node"], how="semi")
        # An entry without a time cannot choose between two runs on its node.
        .filter(pl.col("apart").is_not_null() | (pl.len().over("entry", "node") == 1))
        .sort("apart", "start", descending=[False, True])
        .unique(["entry", "node"], keep="first")
        # Entries that are further off than others belong to an attempt that the export lacks.
        .with_columns(pl.col("apart").fill_null(0).clip(_CLOCK_SKEW))
        .filter(pl.col("apart") == pl.col("apart").min().over("run", "node"))
    )
    return ids.join(pairs.select("entry", "node", "run"), on=["entry", "node"])
