"""Run a plan on samples that are in memory, with polars' own `group_by`."""

import polars as pl

from gputelemetry.core.schema import SECOND, TIME
from gputelemetry.metrics.definitions import STEPPED, in_long_run, window_us
from gputelemetry.metrics.plan import Plan, aggregates, with_model_facts
from gputelemetry.samples.census import take_census
from gputelemetry.samples.hardware import with_models

_GPU = ("node", "gpu")


def described_gpus(
    samples: pl.DataFrame, default_interval: int = SECOND, spans: pl.DataFrame | None = None
) -> pl.DataFrame:
    """Each GPU of consolidated samples, or each of their `spans`, with its `node_interval` and its model at `last`."""
    census = take_census(samples.drop("job_id", strict=False))
    node = pl.col("node").cast(pl.Categorical)
    rows = census.gpus.select(node, "gpu", "last") if spans is None else spans
    rows = rows.join(census.nodes(default_interval).select(node, node_interval="interval"), on="node")
    models = with_model_facts(census.models.with_columns(node))
    return with_models(rows.lazy(), models, at="last", by=list(_GPU)).collect()


def steps_of(samples: pl.DataFrame, plan: Plan) -> pl.DataFrame:
    """The readings with the terms of the step that follows each, and `<condition>_long` for each of the plan's runs.

    The samples are in order and have a `window_us`. No step leads from one `stretch` of them to the next.
    """
    absent = [pl.lit(None, pl.Float64).alias(name) for name in STEPPED if name not in samples.columns]
    goes_on = pl.col("stretch") == pl.col("stretch").shift(-1)
    pairs = (
        samples.with_columns(pl.col("time").cast(pl.Int64), *absent)
        .filter(pl.any_horizontal(pl.col(STEPPED).is_not_null()))
        .with_columns(
            pl.when(goes_on).then(pl.col(name).shift(-1)).alias(f"next_{name}") for name in ("time", *STEPPED)
        )
    )
    return plan.step_terms.added_to(pairs).with_columns(
        in_long_run(pl.col(name), pl.col("time"), pl.col("next_time"), least_us).alias(f"{name}_long")
        for name, least_us in plan.runs.items()
    )


def run_plan(samples: pl.DataFrame, plan: Plan, default_interval: int) -> pl.DataFrame:
    """A row for each `job` of consolidated samples, which is any group of them. They also have a `stretch`.

    A step counts for the group of its first sample, so that the groups of a stretch share out all of it.
    """
    gpus = described_gpus(samples, default_interval, _spans(samples))
    jobs = _jobs(gpus).with_columns(window_us=window_us(pl.col("interval"), plan.settings))
    rows = samples.join(jobs.select("job", "start", "window_us"), on="job", maintain_order="left")
    terms, steps = plan.terms_of(rows), steps_of(rows, plan)
    runs = []
    for name in plan.runs:
        start, end = (pl.col(time).filter(f"{name}_long") for time in ("time", "next_time"))
        runs += [(end - start).sum().alias(f"{name}_us"), start.min().alias(f"{name}_from")]
    for table, folds in ((terms, aggregates(plan.sample_folds)), (steps, aggregates(plan.step_folds) + runs)):
        gpus = gpus.join(table.group_by("job", *_GPU).agg(folds), on=["job", *_GPU], how="left")
    windows = {term: _windows(terms, term) for term in plan.window_aggregates}
    return plan.completed(jobs, plan.summaries(gpus.lazy(), windows))


def _spans(samples: pl.DataFrame) -> pl.DataFrame:
    """Each GPU's samples in each group. `away_us` is the time between them that it spent in other groups."""
    time, until_next = pl.col("time"), pl.col("until_next")
    gpus = (
        samples.with_columns(until_next=(time.shift(-1) - time).fill_null(0))
        .group_by("job", *_GPU)
        .agg(first=time.min(), last=time.max(), samples=pl.len(), sampled_us=until_next.sum() - until_next.last())
    )
    return gpus.with_columns(away_us=pl.col("last") - pl.col("first") - pl.col("sampled_us"))


def _jobs(gpus: pl.DataFrame) -> pl.DataFrame:
    """A group runs from its first sample to one interval after its last, as a job without a record does."""
    start, end = pl.col("first").min(), pl.col("last").max() + pl.col("node_interval").max()
    return gpus.group_by("job").agg(
        pl.sum("samples"),
        start=start.cast(TIME),
        end=end.cast(TIME),
        gpus=pl.len(),
        interval=pl.col("node_interval").max(),
        elapsed_us=end - start - pl.col("away_us").min(),
        gpu_time=(end - start - pl.col("away_us")).cast(pl.Float64).sum(),
        attribution=pl.lit("label"),
        **dict.fromkeys(("obstacle", "gpu_model"), pl.lit(None, pl.String)),
    )


def _windows(terms: pl.DataFrame, term: str) -> pl.LazyFrame:
    mean = pl.col("mean")
    return (
        terms.lazy()
        .drop_nulls(term)
        .group_by("job", *_GPU, window=(pl.col("time") - pl.col("start").cast(pl.Int64)) // pl.col("window_us"))
        .agg(mean=pl.col(term).cast(pl.Float64).mean())
        .group_by("job", "window")
        .agg(sum=mean.sum(), peak=mean.max(), gpus=pl.len())
    )
