"""Plans are cached, and yet independent."""

import polars as pl
from helpers import gpu

import gputelemetry as gt
from gputelemetry.metrics.columns import plan_metrics
from gputelemetry.metrics.plan import Plan


def test_what_is_added_to_a_plan_does_not_reach_the_next():
    def contents(plan: Plan) -> list:
        return [plan.inputs, dict(plan.folds), len(plan.gpu_aggregates), dict(plan.formulas.stage_of)]

    before = contents(plan_metrics(gt.Settings(), in_detail=False))
    gt.metrics.summarize(gt.read(gpu(gpu_util=[0.5, 1])), extra={"first": pl.col("gpu") == 0})
    assert contents(plan_metrics(gt.Settings(), in_detail=False)) == before
