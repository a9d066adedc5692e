"""Merge the partial results of consecutive slices, and finish the jobs that have ended."""

from collections.abc import Sequence

import polars as pl

from gputelemetry.engine import steps, windows
from gputelemetry.engine.reduce import Partial
from gputelemetry.metrics.plan import Plan, aggregates, each_fold
from gputelemetry.samples.hardware import with_models


def merge(partials: Sequence[Partial], until: int, plan: Plan) -> Partial:
    """Merge partials that are in time order and together hold every sample before `until`."""
    merged = {name: pl.concat((part[name] for part in partials), rechunk=True) for name in partials[0]}
    borders = steps.across_borders(pieces := merged["pieces"], plan)
    border_folds = borders.group_by("piece").agg(aggregates(plan.step_folds))
    totals = (
        pl.concat([pieces, border_folds], how="diagonal")
        .lazy()
        .group_by("piece")
        .agg(pl.min("job", "series", "longest_step_us", "first_sample"), pl.max("last_sample"), *_folded_again(plan))
    )
    outermost = (
        pieces.lazy().drop_nulls("first_time").group_by("piece").agg(pl.first(*steps.FIRSTS), pl.last(*steps.LASTS))
    )
    merged["pieces"] = totals.join(outermost, on="piece", how="left").select(pieces.columns).collect()
    for term in plan.window_aggregates:
        cells, is_closed = merged[f"cells {term}"], pl.col("window_end") <= until
        merged[f"windows {term}"] = pl.concat([merged[f"windows {term}"], windows.close_cells(cells.filter(is_closed))])
        merged[f"cells {term}"] = cells.filter(~is_closed)
    for condition in plan.runs:
        merged[f"runs {condition}"] = steps.joined_runs(merged[f"runs {condition}"], borders.filter(condition))
    return merged


def _folded_again(plan: Plan) -> list[pl.Expr]:
    folds = each_fold(plan.sample_folds | plan.step_folds)
    return [getattr(pl.col(name), "sum" if how == "count" else how)() for name, how, _ in folds]


def finish(ended: Partial, gpus: pl.DataFrame, models: pl.DataFrame, timing: pl.DataFrame, plan: Plan) -> pl.DataFrame:
    """The plan's summary of each job in a merged partial."""
    per_gpu = (
        ended["pieces"]
        .lazy()
        .with_columns(sampled_us=pl.col("last_sample") - pl.col("first_sample"))
        .group_by("job", "series")
        .agg(pl.sum("sampled_us"), pl.max("last_sample"), *_folded_again(plan))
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
