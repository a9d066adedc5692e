"""Users' own terms, and the job table of a frame."""

import polars as pl
import pytest
from helpers import assert_same_table, gpu, together

import gputelemetry as gt

SAMPLES = together(
    gpu(0, gpu_temp_c=[70, 90, 90, None], gpu_util=0.5, job_id="7"),
    gpu(1, gpu_temp_c=[60, 60, 60, 60], gpu_util=0.5, job_id="7"),
    gpu(0, node="n2", gpu_util=[1, 1], job_id="8"),
)
HOT = {"hot": pl.col("gpu_temp_c") > 80}


@pytest.fixture(params=["frame", "store", "folder"])
def source(request, tmp_path):
    if request.param == "store":
        return gt.ingest(SAMPLES, tmp_path / "store", slice_seconds=20)
    for (job,), own in SAMPLES.group_by("job_id"):
        own.write_parquet(tmp_path / f"{job}.parquet")
    return SAMPLES if request.param == "frame" else tmp_path


def test_a_term_adds_the_mean_over_gpus_and_the_maximum(source):
    table = gt.characterize(source, extra=HOT | {"below": pl.col("gpu_temp_c") - 100})
    assert table.select("job_id", "hot_mean", "hot_max", "below_max").rows() == [
        ("7", pytest.approx(1 / 3), 1, -10),
        ("8", None, None, None),
    ]
    assert_same_table(table.drop("^(hot|below)_.*$"), gt.characterize(source))


def test_a_term_sees_samples_as_read_gives_them(source):
    extra = {
        "second": pl.col("time").dt.second(),
        "named": pl.col("node").str.ends_with("2") & (pl.col("gpu") == 0) & (pl.col("job_id") == "8"),
        "ours": gt.metrics.busiest_pipe().fill_null(pl.col("gpu_util")) * 2,
        "undefined": pl.col("gpu_util") * 0 / 0,
    }
    table = gt.characterize(source, extra=extra, findings=False)
    assert table.select("second_max", "named_mean", "ours_mean", "undefined_mean").rows() == [
        (30, 0, 1, None),
        (10, 1, 2, None),
    ]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"x": pl.col("gpu_temp") > 80}, r"(?s)no 'gpu_temp'.*Did you mean gpu_temp_c\?"),
        ({"x": pl.col("gpu_util").mean()}, "(?s)not one value for each sample.*gpu_util"),
        ({"x": pl.col("gpu_util").diff()}, "not one value for each sample"),
        ({"x": pl.col("gpu_util") > pl.col("gpu_util").mean()}, "not one value for each sample"),
        ({"x": pl.col("gpu_util").drop_nulls()}, "not one value for each sample"),
        ({"x": pl.col("gpu_util", "gpu_temp_c")}, "not one value for each sample"),
        ({"x": gt.metrics.activity_mean()}, "not one value for each sample"),
        ({"x": pl.col("node")}, "gives String"),
        ({"x": 3}, "not a polars expression"),
        ({"power_w": pl.col("gpu_util")}, "would replace the job table's power_w_mean"),
        ([pl.col("gpu_util")], "Give a dict"),
    ],
)
def test_a_mistake_is_named(source, extra, message):
    with pytest.raises(gt.TelemetryError, match=message):
        gt.characterize(source, extra=extra)


def test_a_term_that_fails_on_some_value_is_named(source):
    with pytest.raises(gt.TelemetryError, match=r"extra.*cannot be worked out"):
        gt.characterize(source, extra={"x": (pl.col("gpu_temp_c") * 10).cast(pl.Int8)})


def test_a_frame_without_labels_is_one_job():
    with pytest.warns(gt.TelemetryWarning, match="no job_id"):
        assert gt.characterize(SAMPLES.drop("job_id").to_pandas())["gpus"].to_list() == [3]


def test_a_study_keeps_the_terms():
    assert gt.study(gt.characterize(SAMPLES, extra=HOT), min_duration=0).kept["hot_max"].to_list() == [1, None]
