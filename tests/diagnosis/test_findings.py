"""The findings and the limiter recover what the simulator planted."""

import runpy

import polars as pl
import pytest
from helpers import PROJECT, assert_same_table, gpu, write

import gputelemetry as gt
from gputelemetry.diagnosis.findings import BY_ID
from gputelemetry.diagnosis.outcomes import LIMITED_BY


def test_planted_problems_are_recovered(tmp_path):
    benchmark = runpy.run_path(str(PROJECT / "benchmarks/findings.py"))
    jobs = benchmark["troubled"](seed=11, folder=tmp_path)
    scores, limiters = benchmark["scores"](jobs), benchmark["limiter_scores"](jobs)
    assert set(scores["id"]) == set(BY_ID) - {"impossible_power"}  # which the default machine does not play
    assert scores.filter((pl.col("cases") < 15) | (pl.min_horizontal("precision", "recall") < 0.95)).is_empty(), scores
    assert set(limiters["planted"]) == {*LIMITED_BY, "idle", "unknown"}
    assert limiters.filter((pl.col("right") < 0.9) | (pl.col("wrong") > 0.02)).is_empty(), limiters


def test_a_store_works_although_it_keeps_a_limit_that_no_longer_exists(tmp_path, monkeypatch):
    site = write(tmp_path / "site.toml", "findings.throttled.retired = 0.9")
    samples = gpu(count=60, gpu_util=1).with_columns(job_id=pl.lit("1"))
    with monkeypatch.context() as earlier_version:
        earlier_version.setitem(BY_ID["throttled"].limits, "retired", 0.5)
        before = gt.characterize(gt.ingest(samples, tmp_path / "store", site=site))
    assert_same_table(gt.characterize(tmp_path / "store"), before)
    assert repr(gt.study(tmp_path / "store"))
    later = gpu(start=3600, count=60, gpu_util=1).with_columns(job_id=pl.lit("2"))
    assert gt.characterize(gt.ingest(later, tmp_path / "store"))["job_id"].to_list() == ["1", "2"]
    with pytest.raises(gt.TelemetryError, match="has no 'retired'"):
        gt.characterize(tmp_path / "store", site=site)
