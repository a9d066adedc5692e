"""The findings and the limiter recover what the simulator planted."""

import runpy

import polars as pl
from helpers import PROJECT

from gputelemetry.diagnosis.findings import BY_ID
from gputelemetry.diagnosis.limiter import LIMITED_BY


def test_planted_problems_are_recovered(tmp_path):
    benchmark = runpy.run_path(str(PROJECT / "benchmarks/findings.py"))
    jobs = benchmark["troubled"](seed=11, folder=tmp_path)
    scores, limiters = benchmark["scores"](jobs), benchmark["limiter_scores"](jobs)
    assert set(scores["id"]) == set(BY_ID) - {"impossible_power"}  # which the default machine does not play
    assert scores.filter((pl.col("cases") < 15) | (pl.min_horizontal("precision", "recall") < 0.95)).is_empty(), scores
    assert set(limiters["planted"]) == {*LIMITED_BY, "idle", "unknown"}
    assert limiters.filter((pl.col("right") < 0.9) | (pl.col("wrong") > 0.02)).is_empty(), limiters
