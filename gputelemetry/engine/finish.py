"""Turn the merged partials of jobs that have ended into their rows of the job table."""

import polars as pl

from gputelemetry.core.hardware import find_model
from gputelemetry.core.schema import HOUR, HOURS
from gputelemetry.core.settings import Settings
from gputelemetry.engine.partials import PEAKS, SUMS, Partial
from gputelemetry.metrics import activity, energy, hours, imbalance, memory, roofline, symptoms


def with_model_facts(gpus: pl.DataFrame) -> pl.DataFrame:
    """Add to each GPU the capacity and power limit of its model, where we know the model."""
    names = gpus["gpu_model"].unique()
    known = [(name, model.hbm_mib, model.power_limit_w) for name in names if (model := find_model(name))]
    schema = pl.Schema({"gpu_model": pl.String, "model_hbm_mib": pl.Float64, "power_limit_w": pl.Float64})
    models = pl.DataFrame(known, schema, orient="row")
    return gpus.drop("node", "node_id").join(models, on="gpu_model", how="left")


def summarize(
    partial: Partial, gpus: pl.DataFrame, timing: pl.DataFrame, settings: Settings, in_detail: bool
) -> pl.DataFrame:
    """A row of sums and extremes for each job that has samples; `in_detail`, also for hours and findings."""
    pieces = partial.pieces.lazy()
    per_gpu = (
        pieces.with_columns(observed_time=pl.col("last_sample") - pl.col("first_sample"))
        .group_by("job", "series")
        .agg(pl.col(*SUMS, "observed_time").sum(), pl.col(*PEAKS, "last_sample").max())
        .join(gpus.lazy(), on="series", how="left")
        .join(energy.stale_time(partial.flats.lazy(), pieces, settings), on=["job", "series"], how="left")
        .with_columns(*activity.per_gpu(settings), *memory.per_gpu(settings))
        .with_columns(activity.usage(settings))
        .with_columns(*imbalance.per_gpu(), *hours.per_gpu(), *symptoms.per_gpu())
    )
    windows = imbalance.whole_windows(pl.concat([partial.windows, imbalance.close_cells(partial.cells)]).lazy())
    if in_detail:  # both are about to be used many times
        per_gpu, windows = (frame.lazy() for frame in pl.collect_all([per_gpu, windows]))
    summaries = per_gpu.group_by("job").agg(
        *activity.per_job(),
        *imbalance.per_job(),
        *roofline.per_job(),
        *memory.per_job(),
        *energy.per_job(),
        *([*hours.per_job(), *symptoms.per_job()] if in_detail else []),
        pl.col("observed_time").sum(),
        traced_model=pl.col("gpu_model").drop_nulls().mode().min(),
    )
    summaries = summaries.join(imbalance.spatial(windows, settings), on="job", how="left")
    if in_detail:
        summaries = summaries.join(hours.phases(windows, timing.lazy(), settings), on="job", how="left")
        summaries = symptoms.places(per_gpu, summaries)
    return summaries.collect()


def job_table(jobs: pl.DataFrame, summaries: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Apply the formulas. The result has working columns besides those of `JOB_TABLE`."""
    return (
        jobs.lazy()
        .join(summaries.lazy(), on="job", how="left", maintain_order="left")
        .with_columns(energy.mostly_stale())
        .with_columns(
            *activity.columns(),
            *imbalance.columns(),
            *roofline.columns(settings),
            *energy.columns(),
            gpu_hours=pl.col("gpu_time") / HOUR,
            gpu_model=pl.coalesce("traced_model", "gpu_model"),
        )
        .with_columns(*roofline.verdict(settings), pl.when(pl.col("attribution") != "ambiguous").then("coverage"))
        .with_columns(bound_reason=pl.coalesce("obstacle", "bound_reason"))
        .collect()
    )


def with_hours(table: pl.DataFrame) -> pl.DataFrame:
    table = table.lazy().with_columns(hours.columns()).with_columns(hours.unobserved()).collect()
    return table.with_columns(pl.when(pl.col("gpu_hours").is_not_null()).then(pl.col(HOURS)))
