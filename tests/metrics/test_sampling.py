"""A sample stands for its time, and counters of any rates make one series."""

import polars as pl
import pytest
from helpers import T0, at, gpu, sacct, together
from pytest import approx

import gputelemetry as gt


@pytest.fixture(params=["trace", "store"])
def classify(request, tmp_path):
    """Classifies frames that are given together, or ingested one by one in reverse."""

    def through_a_store(*frames):
        for frame in reversed(frames):
            store = gt.ingest(frame, tmp_path / "store", slice_seconds=600)
        return gt.classify(store)

    return through_a_store if request.param == "store" else lambda *frames: gt.classify(together(*frames))


@pytest.mark.parametrize("steps", [(10, 60), (60, 10), (1, 300), (10, 20)])
def test_a_sample_stands_for_its_time(classify, steps):
    first, second = steps
    job = classify(
        gpu(gpu_util=1.0, power_w=300, step=first, count=1800 // first),
        gpu(gpu_util=0.2, power_w=140, step=second, count=1800 // second, start=1800),
    )
    assert (job.activity_mean, job.power_w_mean, job.coverage, job.duration_s) == approx((0.6, 220, 1, 3600))
    assert job.by("node")["activity_mean"].item() == approx(0.6)


def test_an_expression_weighs_by_time_too():
    samples = together(gpu(gpu_util=1.0, count=180), gpu(gpu_util=0.2, step=60, count=30, start=1800))
    assert gt.read(samples).select(gt.metrics.activity_mean()).item() == approx(0.6)
    assert samples.select(gt.metrics.activity_mean()).item() == approx(186 / 210)  # without spans, each weighs the same


def test_a_few_lost_samples_are_bridged_and_a_hole_is_not(classify):
    samples = gpu(gpu_util=[1.0] * 50 + [0.0] * 50).with_row_index()
    job = classify(samples.filter(~pl.col("index").is_in([60, 62, 64, 66, 68, *range(80, 90)])).drop("index"))
    assert (job.activity_mean, job.coverage) == approx((50 / 90, 0.9))


def test_a_lone_sample_in_an_outage_does_not_stand_for_it(classify):
    job = classify(*(gpu(gpu_util=0.5, count=count, start=start) for count, start in ((30, 0), (1, 4000), (30, 7700))))
    assert job.coverage == approx(610 / 8000)


def test_bursts_of_samples_cover_the_time_between_them():
    times = [second / 2 + offset for second in range(100) for offset in (0, 0.004, 0.008)]
    job = gt.classify(pl.DataFrame({"time": times, "gpu": 0, "gpu_util": 0.86, "power_w": 200}))
    assert (job.coverage, job.activity_mean, job.energy_j) == approx((1, 0.86, 200 * times[-1]), rel=1e-3)


@pytest.mark.parametrize("back_to", [10, 120])
def test_a_window_fits_the_jobs_own_rate_whatever_came_later(tmp_path, back_to):
    turns = [gpu(index, step=60, gpu_util=[1.0 - index, float(index)] * 30) for index in (0, 1)]
    later = [gpu(index, start=3600, step=back_to, count=20, gpu_util=0.5) for index in (0, 1)]
    store = gt.ingest(together(*turns, *later), tmp_path / "store", jobs=sacct(tmp_path / "s", (1, 0, 3600, "n1", 2)))
    for table in (gt.characterize(store), gt.characterize(store, recompute=True)):
        assert table.select("spatial_imbalance", "hours_unobserved").row(0) == (0, 0)


def test_an_energy_counter_bridges_an_outage_of_many_slices(tmp_path):
    watts = {"n1": (0, 1, 2, 720, 721), "n2": range(722)}
    rows = [(T0 + 10 * tick, name, 0, 1000.0 * tick) for name, ticks in watts.items() for tick in ticks]
    samples = pl.DataFrame(rows, ["time", "node", "gpu", "energy_j"], orient="row")
    records = sacct(tmp_path / "s", (1, 0, 8000, "n1", 1))
    for hour in range(3):
        arrived = samples.filter((pl.col("time") - T0) // 3600 == hour)
        store = gt.ingest(arrived, tmp_path / "store", jobs=records, slice_seconds=600)
    assert (
        gt.characterize(store)["energy_j"].item()
        == gt.characterize(store, recompute=True)["energy_j"].item()
        == 721_000
    )


@pytest.mark.parametrize("faster", [{"dram_active": 0.2, "fp64_active": 0.3}, {"sm_active": 0.4}])
def test_faster_counters_do_not_stand_in_for_a_slower_one(classify, faster):
    job = classify(gpu(gpu_util=0.9, count=360), gpu(step=1, count=3600, **faster))
    assert (job.activity_mean, job.steadiness, job.coverage, job.hours_busy) == approx((0.9, 1, 1, 0.9))
    assert job.samples.select(gt.metrics.activity_mean()).item() == approx(0.9)
    assert job.by("30m")["duration_s"].to_list() == [1800, 1800]


def test_power_that_is_slower_than_a_window_is_still_integrated(classify):
    assert classify(gpu(gpu_util=0.9, count=360), gpu(power_w=300, step=120, count=30)).energy_j == 300 * 3480


@pytest.mark.parametrize("energy_step", [10, 30])
def test_counters_milliseconds_apart_are_one_sample(classify, energy_step):
    counters = {"gpu_util": 0.9, "dram_active": 0.2, "fp64_active": 0.6, "power_w": 300}
    job = classify(
        *(gpu(start=0.002 * at, count=360, **{name: value}) for at, (name, value) in enumerate(counters.items())),
        gpu(start=0.009, step=energy_step, energy_j=[1e6 + 300 * t for t in range(0, 3600, energy_step)]),
    )
    assert (job.activity_mean, job.coverage, job.energy_j) == approx((0.9, 1, 1_077_000))
    assert (job.bound, job.samples.height, job.end) == ("compute", 360, at(3600))


def test_a_fast_log_keeps_its_rows():
    samples = together(gpu(power_w=100, step=0.01, count=1000), gpu(gpu_util=0.5, start=0.003, step=1, count=10))
    assert gt.read(samples).select(pl.len(), pl.col("power_w", "gpu_util").count()).row(0) == (1000, 1000, 10)


def test_each_job_has_the_rate_of_its_own_time(tmp_path):
    samples = together(
        gpu(gpu_util=0.8, power_w=300, count=720),
        gpu(gpu_util=0.8, power_w=300, count=60, start=7200, step=120),
        gpu(gpu_util=0.8, power_w=300, count=60, start=14400, step=1),
    )
    records = sacct(tmp_path / "s", (1, 0, 7200, "n1", 1), (2, 7200, 14400, "n1", 1), (3, 14400, 18000, "n1", 1))
    table = gt.characterize(gt.ingest(samples, tmp_path / "store", jobs=records))
    assert table.select("coverage", "energy_j").rows() == [(1, 2_157_000), (1, 2_124_000), (approx(1 / 60), 17_700)]


def test_two_power_readings_days_apart_are_no_rate():
    samples = pl.DataFrame({"time": [T0, T0 + 10, T0 + 20, T0, T0 + 900_000], "gpu": [0, 0, 0, 1, 1], "power_w": 100})
    assert gt.classify(samples).energy_j == 2000
