"""The findings and the limiter recover what the simulator planted."""

import runpy

import polars as pl
from helpers import PROJECT

from gputelemetry.insight.limiter import LIMITED_BY
from gputelemetry.insight.rules import BY_ID

# The first of each pair needs more evidence than a job of a few minutes, or a nearly idle one, can give. Such a job
# then gets the second.
CAUTIOUS = ("communication_bound", "far_from_roofs", "slow_gpu", "imbalanced")


def test_planted_problems_are_recovered(tmp_path):
    benchmark = runpy.run_path(str(PROJECT / "benchmarks/findings.py"))
    jobs = benchmark["troubled"](seed=11, folder=tmp_path)
    scores, limiters = benchmark["scores"](jobs), benchmark["limiter_scores"](jobs)
    assert set(scores["id"]) == set(BY_ID) - {"impossible_power"}  # which the default machine does not play
    least = pl.when(pl.col("id").is_in(CAUTIOUS)).then(0.85).otherwise(0.95)
    assert scores.filter((pl.col("cases") < 15) | (pl.min_horizontal("precision", "recall") < least)).is_empty(), scores
    assert set(limiters["planted"]) == {*LIMITED_BY, "idle", "unknown"}
    assert limiters.filter((pl.col("right") < 0.85) | (pl.col("wrong") > 0.02)).is_empty(), limiters
