"""A job's samples, its parts, and its phases."""

import json
import pickle
from datetime import timedelta

import polars as pl
import pytest
from helpers import PROJECT, REAL, assert_same_table, at, close_to, gpu, needs_real, node, run, sacct, together
from messy import messy_machine
from polars.testing import assert_frame_equal

import gputelemetry as gt

SAMPLES = together(
    node("n1", 2, gpu_util=[0.25] * 6 + [1] * 6, power_w=100, phase=["load"] * 6 + ["train"] * 6),
    node("n2", 2, gpu_util=[0.25] * 6 + [0.5] * 6, power_w=200, phase=["load"] * 6 + ["train"] * 6),
)


@pytest.fixture(scope="module", params=["trace", "store"])
def source(request, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("parts")
    records = sacct(tmp_path / "sacct.txt", (7, 0, 120, "n[1-2]", 4))
    return SAMPLES if request.param == "trace" else gt.ingest(SAMPLES, tmp_path / "store", jobs=records)


@pytest.fixture(scope="module")
def job(source):
    return gt.classify(source)


def test_a_job_has_its_samples(source):
    job = pickle.loads(pickle.dumps(gt.classify(source)))
    assert_frame_equal(job.samples, gt.read(SAMPLES))
    assert job.duration_s == 120


@pytest.mark.parametrize(
    ("by", "keys", "activities"),
    [
        ("gpu", {"node": ["n1", "n1", "n2", "n2"], "gpu": [0, 1, 0, 1]}, [0.625, 0.625, 0.375, 0.375]),
        ("node", {"node": ["n1", "n2"]}, [0.625, 0.375]),
        ("1m", {"from_s": [0, 60]}, [0.25, 0.75]),
        (timedelta(minutes=1), {"from_s": [0, 60]}, [0.25, 0.75]),
        ("phase", {"phase": ["load", "train"]}, [0.25, 0.75]),
        (pl.col("power_w") > 150, {"power_w": [False, True]}, [0.625, 0.375]),
        (["phase", "node"], {"phase": ["load", "load", "train", "train"]}, [0.25, 0.25, 1, 0.5]),
    ],
)
def test_parts_add_up_to_the_job(job, by, keys, activities):
    parts = job.by(by)
    assert parts.select(list(keys)).to_dict(as_series=False) == keys
    assert parts["activity_mean"].to_list() == activities
    assert (parts["energy_j"].sum(), parts["gpu_hours"].sum()) == pytest.approx((job.energy_j, job.gpu_hours))


def test_a_suspended_job_does_not_get_the_energy_of_the_other(tmp_path):
    samples = gpu(gpu_util=1, energy_j=[1000 * step for step in range(12)])
    job = gt.classify(samples, jobs=sacct(tmp_path / "s", (1, 0, 120, "n1", 1), (2, 40, 80, "n1", 1)), job=1)
    assert job.by("gpu")["energy_j"].item() == job.energy_j == 6000


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({"start": "60s"}, {"duration_s": 60.0, "gpus": 4, "activity_mean": 0.75, "start": at(60)}),
        ({"start": 30, "end": "1.5m"}, {"duration_s": 60.0, "activity_mean": 0.5, "energy_j": 30_000.0}),
        ({"end": at(60)}, {"duration_s": 60.0, "activity_mean": 0.25}),
        ({"end": "2026-01-01T01:01", "tz": "Europe/Oslo"}, {"duration_s": 60.0}),
        ({"end": "9h"}, {"duration_s": 120.0}),
        ({"only_gpus": [1]}, {"gpus": 2, "nodes": 2, "gpu_hours": 2 / 30}),
        ({"only_gpus": "n2:0-1", "start": "1m"}, {"gpus": 2, "nodes": 1, "activity_mean": 0.5, "gpu_hours": 1 / 30}),
    ],
)
def test_a_part_is_classified_as_a_job(source, part, expected):
    job = gt.classify(source, **part)
    assert {name: getattr(job, name) for name in [*expected, "coverage"]} == close_to(expected | {"coverage": 1.0})
    assert job.samples.height == round(job.gpu_hours * 360)


@pytest.mark.parametrize("seed", range(3))
def test_a_part_that_is_all_of_a_job_is_the_job(seed, tmp_path):
    samples, records = messy_machine(seed, tmp_path)
    store = gt.ingest(samples, tmp_path / "store", jobs=records)
    for row in gt.characterize(store).filter(pl.col("coverage") > 0).iter_slices(1):
        assert_same_table(gt.classify(store, job=row["job_id"][0], start=0).to_frame(), row)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"only_gpus": "1-2"}, "(?s)no GPU '2'.*n1:0, n1:1, n2:0, n2:1"),
        ({"only_gpus": "first"}, "(?s)--only-gpus is 'first'.*n1:0"),
        ({"only_gpus": []}, "--only-gpus is ''"),
        ({"start": "5m"}, "(?s)none of the job's time.*120 s"),
        ({"start": "60s", "end": "30s"}, "none of the job's time"),
        ({"start": "11s", "end": "19s"}, "has no samples"),
        ({"end": "soon"}, "(?s)--to is 'soon'.*90s"),
    ],
)
def test_an_empty_or_unknown_part_is_named(source, part, message):
    with pytest.raises(gt.TelemetryError, match=message):
        gt.classify(source, **part)


def test_the_command_prints_a_table_of_parts(tmp_path):
    SAMPLES.write_csv(path := tmp_path / "trace.csv")
    options = ("--from", "30s", "--to", "90s", "--only-gpus", "0")
    rows = json.loads(run("classify", path, *options, "--by", "phase", "--json").stdout)
    assert [(row["phase"], row["duration_s"], row["gpus"]) for row in rows] == [("load", 30, 2), ("train", 30, 2)]
    lines = run("classify", path, *options, "--by", "gpu").stdout.splitlines()
    assert [line.split()[:5] for line in lines[1:]] == [
        ["n1", "0", "60", "unknown", "62%"],
        ["n2", "0", "60", "unknown", "38%"],
    ]
    unknown = run("classify", path, "--by", "rack")
    assert (unknown.returncode, "no 'rack'" in unknown.stderr, "phase" in unknown.stderr) == (2, True, True)


def test_a_phase_that_recurs_has_a_row_each_time():
    trace = node(gpus=2, power_w=100, phase=["train", "train", "eval", "train", "train"])
    assert gt.phases(trace).select("phase", "duration_s", "energy_j").rows() == [
        ("train", 20, 4000),
        ("eval", 10, 2000),
        ("train", 20, 2000),
    ]
    assert gt.classify(trace).by("phase").select("phase", "duration_s").rows() == [("train", 40), ("eval", 10)]


def test_the_collectors_marks_are_phases_too():
    trace = PROJECT / "tests/traces/format-1/simulated.csv"
    marked = gt.phases(trace).filter(pl.col("samples") > 0).group_by("phase").agg(pl.sum("samples"))
    assert_frame_equal(
        gt.classify(trace).by("phase").select("phase", "samples").drop_nulls(), marked, check_row_order=False
    )


def test_a_frozen_counter_is_unknown_in_every_phase(tmp_path):
    trace = gpu(gpu_util=0.9, power_w=300, energy_j=5e6, phase=[name for name in "abc" for _ in range(20)])
    assert gt.phases(trace).select("energy_j", "steadiness").rows() == [(None, None)] * 3


@needs_real
def test_a_real_traces_own_phases():
    path = REAL / "h100/h100x8_grad_accum.csv.gz"
    table = gt.phases(path)
    assert table.select("phase", "samples").rows() == [
        ("init", 8),
        ("warmup", 5240),
        ("steady", 21216),
        ("cooldown", 328),
    ]
    assert table["energy_j"].sum() == pytest.approx(gt.classify(path).energy_j)
