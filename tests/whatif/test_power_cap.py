"""What a power cap would do."""

import json
import runpy
import warnings

import polars as pl
import pytest
from helpers import PROJECT, REAL, SAMPLE, gpu, needs_real, node, run, sacct, together
from pytest import approx

import gputelemetry as gt
from gputelemetry.metrics.power_cap import FITTED
from gputelemetry.report.what_if import measured_error
from gputelemetry.whatif.power_cap import TESTED

A100, H100 = "NVIDIA A100-SXM4-40GB", "NVIDIA H100 80GB HBM3"
STRETCH = (270 / 160) ** 0.275  # 360 W under a cap of 250 W, on a card of 400 W, whose base is 90 W


def steady(**counters):
    return gpu(**{"count": 6, "gpu_model": A100, "power_w": 360} | counters)


def with_notes(source, *arguments, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        table = gt.power_cap(source, *arguments, **options)
    return table, [str(note.message) for note in caught]


def test_a_sample_above_the_cap_draws_the_cap_for_longer():
    table, notes = with_notes(steady(power_w=[360, 100] * 3), caps_w=[250, 360, 500, 250])
    assert table.columns == ["cap_w", "time_ratio", "energy_ratio"]
    assert table.rows() == [approx((250, (STRETCH + 1) / 2, (250 * STRETCH + 100) / 460)), (360, 1, 1), (500, 1, 1)]
    assert notes == []


def test_the_slowest_gpu_sets_the_time_and_the_others_wait():
    job = gt.classify(together(steady(), steady(index=1, power_w=50), steady(index=2, power_w=200)))
    energy = 250 * STRETCH + 50 * STRETCH + 200 + 90 * (STRETCH - 1)
    assert gt.power_cap(job, 250).row(0) == approx((250, STRETCH, energy / 610))


def test_readings_that_cannot_be_true_and_overshoots_do_not_count():
    faulty = steady(count=None, power_w=[360, 2500, 0, None, 360], gpu_util=0.9)
    assert gt.power_cap(faulty, [250])["time_ratio"][0] == approx(STRETCH)
    assert gt.power_cap(steady(power_w=[430, 300] * 3), [400]).row(0) == (400, 1, 1)


@pytest.mark.parametrize(
    ("counters", "options", "expected"),
    [
        ({}, {"caps_w": 200}, ["200 W is deeper than was tested"]),
        ({}, {"caps_w": 50}, ["deeper than was tested", "hardly be held under 100 W"]),
        ({"gpu_model": H100}, {"caps_w": 200}, []),
        ({"gpu_model": "NVIDIA H200"}, {}, ["'NVIDIA H200'. The forecast is untested"]),
        ({"gpu_model": "RTX 5090", "hbm_total_mib": 32768, "power_limit_w": 400}, {}, ["'RTX 5090'. The forecast is"]),
        ({"gpu_model": "a100"}, {}, ["taken for A100s with a limit of 400 W"]),
        ({"gpu_model": "a100"}, {"limit_w": 400}, []),
        ({}, {"limit_w": 300}, ["more than the limit of 300 W", "at its power limit"]),
        ({"power_limit_w": 300, "power_w": 299}, {}, ["capped already, it seems: the power limit had been lowered"]),
        ({"throttle_reasons": 4}, {}, ["capped already, it seems: a GPU was at its power limit"]),
        ({"power_w": [80] + [300] * 5, "sm_clock_mhz": [1410] + [1200] * 5}, {}, ["while its clock was down"]),
        ({"power_w": [80] + [300] * 5, "sm_clock_mhz": [210] + [1410] * 5}, {}, []),
    ],
)
def test_it_warns_where_it_goes_beyond_what_was_tested(counters, options, expected):
    table, notes = with_notes(steady(**counters), **{"caps_w": 250} | options)
    assert len(notes) == len(expected) and all(words in note for words, note in zip(expected, notes, strict=True))
    assert 1 < table["time_ratio"][0] < 3 and table["energy_ratio"][0] > 0.5


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (gpu(count=6, gpu_util=0.5, energy_j=[0, 1e3, 2e3, 3e3, 4e3, 5e3]), {"limit_w": 400}, "no power samples"),
        (steady(power_w=0), {}, "no power samples"),
        (gpu(count=6, power_w=300), {}, "Give --limit W"),
        (steady(), {"caps_w": []}, "there are 0 caps"),
        (steady(), {"caps_w": range(100, 400)}, "Give 1 to 50"),
        (steady(), {"caps_w": [250, -1]}, "a cap is '-1'"),
        (steady(), {"caps_w": float("nan")}, "a cap is 'nan'"),
        (steady(), {"caps_w": "250"}, "Give a number or a list"),
        (steady(), {"limit_w": 400_000}, "the limit is '400000'"),
        (steady(), {"since": "2026-01-01"}, "of a whole store"),
    ],
)
def test_bad_input_gets_a_clear_error(samples, options, message):
    with pytest.raises(gt.TelemetryError, match=message):
        gt.power_cap(samples, **{"caps_w": 250} | options)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Jobs of an hour: hot, cool, hot on a larger card, without power, on an unknown card, and on a shared node."""
    folder, hour = tmp_path_factory.mktemp("power_cap"), {"count": 60, "step": 60, "gpu_util": 0.9}
    samples = together(
        node("n1", 2, **hour, gpu_model=A100, power_w=360, fp64_active=0.8, dram_active=0.1),
        node("n2", 1, **hour, gpu_model=A100, power_w=200, fp64_active=0.1, dram_active=0.8),
        node("n3", 1, **hour, hbm_total_mib=143771, gpu_model="h200", power_w=600, fp64_active=0.1, dram_active=0.8),
        node("n4", 1, **hour, gpu_model=A100),
        node("n5", 1, **hour, power_w=300),
        node("n6", 2, **hour, gpu_model=A100, power_w=360),
    )
    jobs = [(n, 0, 3600, f"n{n}", 2 if n == 1 else 1) for n in range(1, 7)]
    return gt.ingest(samples, folder / "store", jobs=sacct(folder / "sacct", *jobs))


def test_a_store_adds_up_its_jobs_by_class_and_counts_those_left_out(store):
    table, notes = with_notes(store, [250, 700])
    larger, hours = (442.5 / 92.5) ** 0.275, 59 / 60  # between the first and the last sample
    capped, unchanged = table.rows(named=True)
    assert capped["gpu_hours"] == approx(2 * STRETCH + 1 + larger) == 4 * capped["time_ratio"]
    assert capped["energy_kwh"] == approx((0.5 * STRETCH + 0.2 + 0.25 * larger) * hours)
    assert capped["energy_kwh"] + capped["saved_kwh"] == approx(1.52 * hours) == unchanged["energy_kwh"]
    assert [(row["bound"], row["jobs"], row["added_gpu_hours"]) for row in capped["by_class"]] == [
        ("compute", 1, approx(2 * STRETCH - 2)),
        ("memory", 2, approx(larger - 1)),
    ]
    assert (unchanged["time_ratio"], unchanged["energy_ratio"], unchanged["saved_kwh"]) == (1, 1, 0)
    assert "left out for having no power samples of their own: 2 jobs, with 2.0 GPU-hours." in notes
    assert "left out for having GPUs of unknown power limit (--limit): 1 job, with 1.0 GPU-hours." in notes


def test_two_jobs_that_were_given_one_id_count_once_each(tmp_path):
    later = 90 * 86_400
    runs = [gpu(count=60, start=start, gpu_model="A100-SXM4-40GB", power_w=w) for start, w in ((0, 360), (later, 200))]
    jobs = sacct(tmp_path / "sacct", (1, 0, 600, "n1", 1), (1, later, later + 600, "n1", 1))
    table = gt.power_cap(gt.ingest(together(*runs), tmp_path / "store", jobs=jobs), [250])
    assert table.select("jobs", "gpu_hours").row(0) == approx((2, (STRETCH + 1) / 6))


def test_one_job_of_a_store(store):
    assert gt.power_cap(store, [250], job=1).row(0) == approx((250, STRETCH, 250 * STRETCH / 360))
    with pytest.raises(gt.TelemetryError, match="which GPUs of the shared nodes"):
        gt.power_cap(store, [250], job=6)
    with pytest.raises(gt.TelemetryError, match="no jobs to forecast for"):
        gt.power_cap(store, [250], since="2027-01-01")


def test_the_command_takes_caps_either_way_and_states_its_error(store):
    listed = run("power-cap", "--cap", 250, 300, SAMPLE / "one_job.csv", "--cap=350", 400, "--cap", 450, "--json")
    assert [row["cap_w"] for row in json.loads(listed.stdout)] == [250, 300, 350, 400, 450]
    assert measured_error() in listed.stderr
    printed = run("power-cap", store.path, "--cap", 250).stdout
    assert measured_error() in printed
    assert printed.splitlines()[2].split() == ["compute", "1", "+15.5%", "-19.8%", "0.6", "0.1", "2.3", "0.3"]


@needs_real
def test_the_errors_that_it_states_are_those_measured_on_real_runs():
    fit, measured = runpy.run_path(PROJECT / "benchmarks/power_cap.py")["measure"](REAL / "powercap")
    assert fit == repr(FITTED)
    docs = (PROJECT / "docs/reference/what-if.md").read_text()
    for name, card in TESTED.items():
        full, sparse = measured.filter(card=name).rows(named=True)
        assert card.deepest_cap_w == full["deepest_cap_w"]
        assert card.mean == approx((full["time"], full["energy"]), abs=5e-4)
        assert card.mean_at_10_s == approx((sparse["time"], sparse["energy"]), abs=5e-4)
        assert card.worst == approx((full["worst_time"], full["worst_energy"]), abs=5e-4)
        assert max(full["time"], sparse["time"]) <= 0.07 and max(full["energy"], sparse["energy"]) <= 0.09
        assert all(f"{error:.1%}" in docs for error in (*card.mean, *card.mean_at_10_s, *card.worst))
        assert all(f"{error:.1%}" in gt.power_cap.__doc__ for error in card.mean)


@needs_real
def test_a_real_run_under_a_cap_is_recognized_without_a_counter_that_says_so():
    samples = pl.read_csv(REAL / "powercap/h100_samples.csv.gz", infer_schema_length=None).with_columns(
        gpu_model=pl.lit(H100)
    )
    for name, is_capped in {"H100_bert_1000_4": True, "H100_bert_1000_1": False}.items():
        notes = with_notes(samples.filter(run=name).drop("run"), 200)[1]
        assert any("capped already" in note for note in notes) == is_capped
