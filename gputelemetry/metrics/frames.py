"""Run a plan on samples that are in memory, with polars' own `group_by`."""

import polars as pl

from gputelemetry.core.limits import GPUS_PER_NODE
from gputelemetry.core.schema import FOREVER, SECOND, TIME
from gputelemetry.metrics.definitions import STEPPED, in_long_run, longest_step_us, window_us
from gputelemetry.metrics.plan import Plan, aggregates, with_model_facts
from gputelemetry.samples.consolidate import series_starts
from gputelemetry.samples.rates import RATE, counters_in, steady_spans
from gputelemetry.samples.timing import Rows, with_rates

_GPU = ("node", "gpu")
_MODEL = ("gpu_model", "model_hbm_mib", "model_power_limit_w")


def with_facts(samples: pl.DataFrame, default_interval: int | None = SECOND) -> pl.DataFrame:
    """Give consolidated samples their `RATE`, and what is known of their GPU's model.

    The rates are those of the job that each is a `tenant` of, if they have that column.
    """
    starts, node_id = series_starts(samples), pl.col("node").to_physical().cast(pl.Int64)
    keys = samples.select(
        "time", job=pl.coalesce(pl.col("^tenant$"), 0), node_id=node_id, first_gpu=pl.col("gpu").cast(pl.Int32)
    )
    holdings = keys.group_by("job", "node_id", "first_gpu").agg(pl.min("time").alias("from"), to=pl.max("time") + 1)
    steady = steady_spans(samples, starts).with_columns(pl.col("node").cast(samples.schema["node"]))
    series = keys[starts].select(pl.col("node_id") * GPUS_PER_NODE + pl.col("first_gpu")).to_series().to_numpy()
    rates = with_rates(
        holdings.with_columns(end_gpu=pl.col("first_gpu") + 1),
        steady.with_columns(node_id=node_id),
        lambda _: [Rows(series, starts, samples["time"].to_numpy(), counters_in(samples), -FOREVER)],
        default_interval,
    )
    # A rate holds until the next, so it is looked up once for each run of rows.
    by = ["job", "node_id", "first_gpu"]
    is_new = pl.struct(by).rle_id().is_first_distinct() | pl.col("time").is_in(rates["from"].implode())
    runs = keys.select(is_new).to_series()
    found = keys.filter(runs).join_asof(
        rates.sort("from"), left_on="time", right_on="from", by=by, check_sortedness=False
    )
    samples = samples.hstack(found.select(*RATE)[runs.cum_sum() - 1])
    model = pl.col("gpu_model").forward_fill().backward_fill().over(_GPU) if "gpu_model" in samples else pl.lit(None)
    return with_model_facts(samples.with_columns(gpu_model=model.cast(pl.String)))


def commonest_interval(samples: pl.DataFrame) -> int | None:
    """None if no GPU has two samples."""
    interval: int | None = with_facts(samples, None).select(pl.col("interval").drop_nulls().mode().min()).item()
    return interval


def steps_of(terms: pl.DataFrame, plan: Plan) -> pl.DataFrame:
    """The readings with the terms of the step that follows each, and `<condition>_long` for each of the plan's runs.

    The samples are in order, and have their terms and a `window_us`. No step leads from one `stretch` to the next.
    """
    goes_on, reading = pl.col("stretch") == pl.col("stretch").shift(-1), ("time", *STEPPED)
    pairs = (
        terms.select(pl.col("^job$"), *_GPU, "stretch", *reading, longest_step_us=longest_step_us())
        .filter(pl.any_horizontal(pl.col(STEPPED).is_not_null()))
        .with_columns(pl.when(goes_on).then(pl.col(name).shift(-1)).alias(f"next_{name}") for name in reading)
    )
    return plan.step_terms.added_to(pairs).with_columns(
        in_long_run(pl.col(name), pl.col("time"), pl.col("next_time"), least_us).alias(f"{name}_long")
        for name, least_us in plan.runs.items()
    )


def step_aggregates(plan: Plan) -> list[pl.Expr]:
    """The folds and the long runs of what `steps_of` gives."""
    runs = []
    for name in plan.runs:
        start, end = (pl.when(f"{name}_long").then(time) for time in ("time", "next_time"))
        runs += [(end - start).sum().alias(f"{name}_us"), start.min().alias(f"{name}_from")]
    return aggregates(plan.step_folds) + runs


def run_plan(samples: pl.DataFrame, plan: Plan, default_interval: int) -> pl.DataFrame:
    """A row for each `job` of consolidated samples, which is any group of them. They have a `tenant` and a `stretch`.

    A step counts for the group of its first sample, so that the groups of a stretch share out all of it.
    """
    samples = with_facts(samples, default_interval)
    gpus = _spans(samples)
    jobs = _jobs(gpus).with_columns(window_us=window_us(pl.col("longest_interval"), plan.settings))
    terms = plan.terms_of(samples.join(jobs.select("job", "start", "window_us"), on="job", maintain_order="left"))
    folds = ((terms, aggregates(plan.sample_folds, pl.col("interval"))), (steps_of(terms, plan), step_aggregates(plan)))
    for table, wanted in folds:
        gpus = gpus.join(table.lazy().group_by("job", *_GPU).agg(wanted).collect(), on=["job", *_GPU], how="left")
    windows = {term: _windows(terms, term) for term in plan.window_aggregates}
    return plan.completed(jobs, plan.summaries(gpus.lazy(), windows))


def _spans(samples: pl.DataFrame) -> pl.DataFrame:
    """Each GPU's samples in each group. `away_us` is the time between them that it spent in other groups."""
    time, until_next = pl.col("time"), pl.col("until_next")
    gpus = (
        samples.with_columns(until_next=(time.shift(-1) - time).fill_null(0))
        .group_by("job", *_GPU)
        .agg(
            pl.last("row_interval", *_MODEL),
            longest_interval=pl.max("interval"),
            first=time.min(),
            last=time.max(),
            samples=pl.len(),
            sampled_us=until_next.sum() - until_next.last(),
        )
    )
    return gpus.with_columns(away_us=pl.col("last") - pl.col("first") - pl.col("sampled_us"))


def _jobs(gpus: pl.DataFrame) -> pl.DataFrame:
    """A group runs from its first sample to one interval after its last, as a job without a record does."""
    start, end = pl.col("first").min(), pl.col("last").max() + pl.max("row_interval")
    return gpus.group_by("job").agg(
        pl.sum("samples"),
        start=start.cast(TIME),
        end=end.cast(TIME),
        gpus=pl.len(),
        longest_interval=pl.max("longest_interval"),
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
        .agg(mean=(pl.col(term).cast(pl.Float64) * pl.col("interval")).sum() / pl.sum("interval"))
        .group_by("job", "window")
        .agg(sum=mean.sum(), peak=mean.max(), gpus=pl.len())
    )
