"""Merge the partial results of consecutive slices, and finish the jobs that have ended."""

from collections.abc import Sequence

import polars as pl

from gputelemetry.engine import steps, windows
from gputelemetry.engine.reduce import Partial
from gputelemetry.metrics.plan import Folds, Plan, aggregates, each_fold
from gputelemetry.samples.hardware import with_models


def merge(partials: Sequence[Partial], until: int, plan: Plan) -> Partial:
    """Merge partials that are in time order and together hold every sample before `until`."""
    merged = {name: pl.concat((part[name] for part in partials), rechunk=True) for name in partials[0]}
    borders = steps.across_borders(pieces := merged["pieces"], plan)
    # Two narrow tables are grouped in half the time of one wide one that is padded for the borders.
    keys = (pl.min("job", "series", "longest_step_us", "first_sample"), pl.max("last_sample"))
    of_samples = pieces.group_by("piece", maintain_order=True).agg(*keys, *_folded_again(plan.sample_folds))
    border_folds, has_readings = (
        borders.group_by("piece").agg(aggregates(plan.step_folds)),
        pl.col("first_time").is_not_null(),
    )
    of_steps = (
        pl.concat(
            [pieces.select(*border_folds.columns, *steps.FIRSTS, *steps.LASTS), border_folds],
            how="diagonal",
            rechunk=True,
        )
        .group_by("piece", maintain_order=True)
        .agg(
            *_folded_again(plan.step_folds),
            pl.col(steps.FIRSTS).filter(has_readings).first(),
            pl.col(steps.LASTS).filter(has_readings).last(),
        )
    )
    merged["pieces"] = of_samples.hstack(of_steps.drop("piece"))[pieces.columns]
    for term in plan.window_aggregates:
        cells, is_closed = merged[f"cells {term}"], pl.col("window_end") <= until
        merged[f"windows {term}"] = pl.concat([merged[f"windows {term}"], windows.close_cells(cells.filter(is_closed))])
        merged[f"cells {term}"] = cells.filter(~is_closed)
    for condition in plan.runs:
        merged[f"runs {condition}"] = steps.joined_runs(merged[f"runs {condition}"], borders.filter(condition))
    return merged


def _folded_again(folds: Folds) -> list[pl.Expr]:
    return [getattr(pl.col(name), "sum" if how == "count" else how)() for name, how, _ in each_fold(folds)]


def finish(ended: Partial, gpus: pl.DataFrame, models: pl.DataFrame, timing: pl.DataFrame, plan: Plan) -> pl.DataFrame:
    """The plan's summary of each job in a merged partial."""
    per_gpu = (
        ended["pieces"]
        .lazy()
        .with_columns(sampled_us=pl.col("last_sample") - pl.col("first_sample"))
        .group_by("job", "series")
        .agg(pl.sum("sampled_us"), pl.max("last_sample"), *_folded_again(plan.sample_folds | plan.step_folds))
        .join(gpus.lazy(), on="series", how="left")
        .pipe(with_models, models, at="last_sample", by=["series"])
    )
    for name, least_us in plan.runs.items():
        per_gpu = per_gpu.join(steps.long_runs(ended[f"runs {name}"], name, least_us), on=["job", "series"], how="left")
    per_window = {
        term: windows.whole_windows(ended[f"windows {term}"], ended[f"cells {term}"], timing)
        for term in plan.window_aggregates
    }
    return plan.summaries(per_gpu.sort("job", "series"), per_window)
