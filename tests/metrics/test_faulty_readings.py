"""Counters that misbehave: never blame the user for them, and never turn them into a plausible number."""

import polars as pl
import pytest
from helpers import T0, at, gpu, node, sacct, together, write
from pytest import approx

import gputelemetry as gt

ALL_PIPES = dict.fromkeys(("fp64_active", "fp32_active", "fp16_active", "tensor_active"), 0.0)


def advice(job):
    return [finding["id"] for finding in job.finding_details if finding["about"] == "job"]


@pytest.mark.parametrize(
    "sentinel",
    [
        *(first + step for first in (0x7FFFFFF0, 2**47, 0x7FFFFFFFFFFFFFF0) for step in range(4)),
        *("1.40737e+14", "9.22337e+18", "2.14748e+09", "1407374883553.28", "21474836.32", "<<<NOT_SUPPORTED>>>"),
    ],
)
def test_a_sentinel_nulls_its_cell_alone(sentinel, tmp_path):
    rows = (f"{n},{cell},{100 * n + 100}" for n, cell in enumerate((0.9, sentinel, 0.9)))
    with pytest.warns(gt.TelemetryWarning, match="1 cell set aside"):
        job = gt.classify(write(tmp_path / "t", "time,sm_active,power_w", *rows))
    assert (job.sm_active_mean, job.power_w_mean) == (approx(0.9), 200)


def test_an_impossible_spike_is_no_peak():
    job = gt.classify(gpu(gpu_utilization=[90, 2619, 90]))
    assert (job.activity_mean, job.temporal_imbalance) == (approx(0.9), approx(0))


def test_a_counter_reset_is_bridged_by_power():
    assert gt.classify(gpu(power_w=200, energy_j=[50e3, 52e3, 1e3, 3e3])).energy_j == 6000


def test_a_counter_that_disagrees_with_power():
    job = gt.classify(gpu(gpu_util=0.5, power_w=65, energy_j=[22_000 * n / 60 for n in range(61)]))
    assert (job.energy_j, "energy_mismatch" in job.findings) == (approx(22_000), True)


def test_dead_profiling_counters():
    job = gt.classify(gpu(count=180, gpu_util=1.0, power_w=300, sm_active=0.0, dram_active=0.0, **ALL_PIPES))
    assert (job.bound, job.findings) == ("unknown", ["dead_counters"])


def test_frozen_rows():
    job = gt.classify(gpu(count=60, gpu_util=0.9, power_w=250, energy_j=5e6))
    assert (job.findings, job.steadiness) == (["stale_counters"], None)


@pytest.mark.parametrize("traffic", ["dram_active", "mem_util"])
def test_a_hang(traffic):
    working = node(count=360, gpu_util=1.0, sm_active=0.8, power_w=300, dram_active=0.4)
    hung = node(count=720, start=3600, gpu_util=1.0, sm_active=0.05, power_w=70, **{traffic: 0.0})
    details = gt.classify(together(working, hung)).finding_details
    (hang,) = [finding for finding in details if finding["id"] == "probable_hang"]
    assert (hang["since"], hang["gpu_hours"]) == (at(3600), approx(8))


def test_a_sites_idle_power_tells_a_hang_from_dead_counters():
    working = node(count=360, gpu_util=1.0, power_w=600, dram_active=0.4)
    samples = together(working, node(count=720, start=3600, gpu_util=1.0, power_w=250, dram_active=0.0))
    assert "dead_counters" in gt.classify(samples).findings
    assert "probable_hang" in gt.classify(samples, method=gt.Settings(idle_power_below_w=300)).findings


@pytest.mark.parametrize("silent", [0, 3])
def test_a_silent_gpu_is_unobserved(silent, tmp_path):
    samples = node(count=60, gpu_util=0.9).filter(pl.col("gpu") != silent)
    job = gt.classify(samples, jobs=sacct(tmp_path / "sacct", (7, 0, 600, "n1", 4)))
    assert (job.coverage, job.unused_gpus, job.spatial_imbalance, advice(job)) == (0.75, 0, approx(0), [])


def test_capacity_is_each_cards_own():
    small = gpu(fb_used=[0, 30_000], fb_free=[40_300, 10_100])
    job = gt.classify(together(small, gpu(node="n2", fb_used=[0, 9], fb_free=[81_050, 81_041])))
    assert (job.hbm_capacity_mib, job.hbm_peak_fraction) == (40_960, approx(0.732, abs=1e-3))


def test_fp64_on_tensor_cores_is_compute():
    assert (
        gt.classify(gpu(count=9, gpu_util=1.0, fp64_active=0.02, tensor_active=0.9, dram_active=0.3)).bound == "compute"
    )


def test_the_exporters_default_counters():
    job = gt.classify(gpu(count=9, gpu_util=0.9, tensor_active=0.1, dram_active=0.3))
    assert (job.bound, job.findings) == ("memory", ["partial_counters"])


def test_another_cell_missing_in_each_row(tmp_path):
    rows = ["0,N/A,100,40", "1,0.5,N/A,40", "2,0.5,100,N/A"]
    samples = gt.read(write(tmp_path / "t", "time,sm_active,power_w,gpu_temp", *rows))
    assert samples.select(pl.col("sm_active", "power_w", "gpu_temp_c").count()).row(0) == (2, 2, 2)


@pytest.mark.parametrize("back_s", [15, 45, 59, 400])
def test_a_clock_that_steps_back_adds_no_energy(back_s):
    counter = [1e6 + 3000 * n for n in range(120)]
    later = gpu(power_w=300, energy_j=counter[60:], start=600.5 - back_s)
    samples = together(gpu(power_w=300, energy_j=counter[:60]), later)
    energy_j = gt.classify(samples).energy_j
    assert 300 * (1190 - back_s) <= energy_j <= 357_000
    assert gt.read(samples).select(gt.metrics.energy_j()).item() == approx(energy_j)
    assert gt.training.epochs({"start_s": [T0], "wait_s": 0, "compute_s": 1190.5 - back_s}, samples)[
        "energy_j"
    ].item() == approx(energy_j)


@pytest.mark.parametrize("watts", [list(range(100, 301, 20)), [50, 400] * 5 + [50], [200] * 11])
def test_joules_per_step_are_not_a_counter(watts):
    job = gt.classify(gpu(step=1, power_w=watts, energy_j=watts))
    assert job.energy_j == sum(watts) - (watts[0] + watts[-1]) / 2


@pytest.mark.parametrize("limit", [{"power_limit_w": 70}, {"gpu_model": "Tesla T4"}])
def test_power_far_above_the_limit_is_left_out(limit):
    job = gt.classify(gpu(gpu_util=0.5, power_w=[40, 40, 2500, 40, 100, 40], **limit))
    assert (job.power_w_mean, job.energy_j, job.findings) == (52, 2600, ["impossible_power"])
    assert job.by("gpu")["energy_j"].item() == 2600


def test_a_peak_above_a_low_cap_is_believed():
    samples = gpu(gpu_util=0.5, power_w=[100, 300], power_limit_w=100, gpu_model="NVIDIA A100-SXM4-40GB")
    assert gt.classify(samples).power_w_mean == 200


def test_no_utilization_at_full_power_is_doubtful():
    cards = [gpu(index, count=60, gpu_util=util, power_w=100, power_limit_w=100) for index, util in enumerate([1, 0])]
    job = gt.classify(together(*cards))
    assert (job.unused_gpus, advice(job)) == (0, [])


def test_a_die_that_reads_no_power_has_no_energy():
    job = gt.classify(gpu(gpu_util=[0.9, 0.9, 0, 0], power_w=0))
    assert (job.energy_j, job.power_w_mean, job.findings) == (None, None, ["impossible_power"])


def test_integer_work_is_a_pipe():
    samples = gpu(count=60, gpu_util=1.0, int_active=0.7, dram_active=0.05, **ALL_PIPES)
    job = gt.classify(samples)
    assert (job.bound, job.pipes, job.roof_fraction, job.findings) == ("compute", ["int"], approx(0.7), [])
    assert gt.classify(samples, method="paper").bound == "memory"
