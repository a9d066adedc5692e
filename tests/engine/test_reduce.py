"""The shortcuts that the engine takes change nothing."""

import numpy as np
import polars as pl
import pytest
from gputelemetry.engine.segments import Pieces
from helpers import gpu
from polars.testing import assert_frame_equal

import gputelemetry as gt
from gputelemetry.core.schema import SECOND
from gputelemetry.engine import column
from gputelemetry.engine.chunk import Chunk
from gputelemetry.engine.reduce import reduce_slice
from gputelemetry.metrics.columns import plan_metrics
from gputelemetry.metrics.plan import Plan


@pytest.mark.parametrize("rows_worth_arrow", [0, 10_000])
def test_joining_plain_steps_changes_no_fold(rows_worth_arrow, monkeypatch):
    monkeypatch.setattr(column, "_ROWS_WORTH_ARROW", rows_worth_arrow)
    rng, rows = np.random.default_rng(0), 3000
    rises = rng.choice([2000, 0, -500, -1e6, 31_000, 1e6], rows, p=[0.9, *[0.02] * 5])
    rises[1000:1050] = 0
    time = np.cumsum(rng.choice([10, 1, 500], rows, p=[0.96, 0.02, 0.02])) * SECOND
    readings = {"energy_j": 1e9 + np.cumsum(rises), "power_w": rng.uniform(50, 400, rows)}
    samples = pl.DataFrame({"time": time, **readings}).with_columns(
        pl.when(pl.Series(rng.random(rows) > 0.05)).then(name) for name in readings
    )
    cuts = time[[0, 1, 700, 701, 2000, -1]]
    facts = {"start": 0, "interval": 10 * SECOND, "window_us": 60 * SECOND, "longest_step_us": 60 * SECOND}
    facts |= dict.fromkeys(("job", "series", "direct_counters", "model_power_limit_w"), 0)
    columns = {name: np.full(5, value) for name, value in facts.items()}
    pieces = Pieces(columns | {"piece": np.arange(5), "from": cuts[:-1], "to": cuts[1:]}, {"n1": 0})
    chunk = Chunk(samples, np.array([0]), ["n1"], np.array([0]), np.array([0]))

    plan = plan_metrics(gt.Settings(), in_detail=True)
    joined = reduce_slice([chunk], pieces, plan)
    assert plan.joining
    plan.joining = None
    for name, table in reduce_slice([chunk], pieces, plan).items():
        assert_frame_equal(joined[name], table, rel_tol=1e-12)
    assert joined["runs is_flat"].height


def test_what_is_added_to_a_plan_does_not_reach_the_next():
    def contents(plan: Plan) -> list:
        return [plan.inputs, dict(plan.sample_folds), len(plan.gpu_aggregates), dict(plan.formulas.stage_of)]

    before = contents(plan_metrics(gt.Settings(), in_detail=False))
    gt.metrics.summarize(gt.read(gpu(gpu_util=[0.5, 1])), extra={"first": pl.col("gpu") == 0})
    assert contents(plan_metrics(gt.Settings(), in_detail=False)) == before
