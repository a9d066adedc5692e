"""What a power cap would do."""

import json
import runpy
import warnings

import polars as pl
import pytest
from helpers import PROJECT, REAL, SAMPLE, gpu, needs_real, node, run, sacct, together, write
from pytest import approx

import gputelemetry as gt
from gputelemetry.report.what_if import measured_error
from gputelemetry.whatif.tested_cards import TESTED

A100, H100 = "NVIDIA A100-SXM4-40GB", "NVIDIA H100 80GB HBM3"
ADA = "NVIDIA RTX 4000 Ada Generation"
STRETCH = (304 / 194) ** 0.25  # 360 W under a cap of 250 W, on a card of 400 W, whose base is 56 W
RATIOS = ["cap_w", "time_ratio", "energy_ratio"]
RANGES = ["time_low", "energy_low", "time_high", "energy_high"]


def steady(**counters):
    return gpu(**{"count": 6, "gpu_model": A100, "power_w": 360} | counters)


def with_notes(source, *arguments, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        table = gt.power_cap(source, *arguments, **options)
    return table, [str(note.message) for note in caught]


def test_a_sample_above_the_cap_draws_the_cap_for_longer():
    table, notes = with_notes(steady(power_w=[360, 100] * 3), caps_w=[250, 360, 500, 250])
    assert table.columns == [*RATIOS, *RANGES, "reason"] and table["reason"].is_null().all()
    assert table[RATIOS].rows() == [
        approx((250, (STRETCH + 1) / 2, (250 * STRETCH + 100) / 460)),
        (360, 1, 1),
        (500, 1, 1),
    ]
    assert notes == []


def test_below_the_knee_time_grows_as_the_switching_power_falls():
    table = gt.power_cap(steady(), [180, 160, 140])
    assert (table["time_ratio"] * (table["cap_w"] - 56)).to_list() == approx([304 * 0.425**0.75] * 3)
    assert table["energy_ratio"].is_sorted()


@pytest.mark.parametrize("model", [A100, H100, "NVIDIA H100 NVL"])
def test_the_range_holds_the_forecast_and_widens_with_depth(model):
    table = with_notes(steady(gpu_model=model), [350, 300, 280])[0]
    for name in ("time", "energy"):
        assert (table[f"{name}_low"] < table[f"{name}_ratio"]).all()
        assert (table[f"{name}_ratio"] < table[f"{name}_high"]).all()
        assert (table[f"{name}_high"] - table[f"{name}_low"]).is_sorted()


def test_an_untested_card_with_a_tested_chip_responds_as_that():
    table, notes = with_notes(steady(gpu_model="NVIDIA GH200 480GB", power_w=600), 450)
    assert table.equals(gt.power_cap(steady(gpu_model=H100, power_w=600), 450)) and "untested" in notes[0]


def test_a_cap_deeper_than_any_test_gets_no_figure_unless_it_does_not_bind():
    row = gt.power_cap(steady(gpu_model=H100), 190).row(0)
    assert row == (190, *[None] * 6, "no card of this kind was tested under so low a cap")
    assert gt.power_cap(steady(gpu_model=H100, power_w=100), 190).row(0) == (190, *[1] * 6, None)


def test_no_saving_is_stated_where_energy_can_go_either_way():
    """A real program that drew 121 W took 3.70 times as long under 50 W, and used 1.03 times the energy under 70 W."""
    named = with_notes(steady(gpu_model=ADA, power_w=121), [50, 70, 100])[0]
    assert named["time_ratio"][0] == approx(3.7, rel=0.1) and named["energy_low"][0] > 1
    assert named["energy_ratio"].is_null().to_list() == named["reason"].is_not_null().to_list() == [False, True, False]
    unnamed = with_notes(gpu(count=6, power_w=121), [50, 70, 100], limit_w=130)[0]
    assert unnamed["time_ratio"].is_null().to_list() == [True, True, False] and "knee" in unnamed["reason"][0]
    assert unnamed["time_low"][0] < 3.7 < unnamed["time_high"][0] and unnamed["energy_high"][1] > 1.03
    assert named["energy_high"][2] < unnamed["energy_high"][2] < 1


def test_the_rest_of_a_node_is_shared_among_its_gpus_and_can_undo_a_saving(tmp_path):
    site = write(tmp_path / "site.toml", "rest_of_node_w = 2000")
    row = gt.power_cap(together(steady(), steady(index=1)), 250, site=site).row(0, named=True)
    assert row["node_energy_ratio"] == approx((250 + 1000) * STRETCH / 1360)
    assert row["energy_high"] < 1 < row["node_energy_ratio"] < row["node_energy_high"]
    steady().write_csv(tmp_path / "run.csv")
    printed = run("power-cap", tmp_path / "run.csv", "--cap", 250, "--site", site).stdout
    assert "At 250 W, the nodes would likely use more energy" in printed and "GPUs' alone" not in printed
    with pytest.raises(gt.TelemetryError, match="rest_of_node_w is -1"):
        gt.power_cap(steady(), 250, site=write(site, "rest_of_node_w = -1"))


def test_the_slowest_gpu_sets_the_time_and_the_others_wait():
    job = gt.classify(together(steady(), steady(index=1, power_w=50), steady(index=2, power_w=200)))
    energy = 250 * STRETCH + 50 * STRETCH + 200 + 56 * (STRETCH - 1)
    assert gt.power_cap(job, 250)[RATIOS].row(0) == approx((250, STRETCH, energy / 610))


def test_readings_that_cannot_be_true_and_overshoots_do_not_count():
    faulty = steady(count=None, power_w=[360, 2500, 0, None, 360], gpu_util=0.9)
    assert gt.power_cap(faulty, [250])["time_ratio"][0] == approx(STRETCH)
    assert gt.power_cap(steady(power_w=[430, 300] * 3), [400])[RATIOS].row(0) == (400, 1, 1)


@pytest.mark.parametrize(
    ("counters", "options", "expected"),
    [
        ({}, {"caps_w": 200}, []),
        ({"gpu_model": H100}, {"caps_w": 200}, []),
        (
            {"gpu_model": "NVIDIA H200"},
            {"caps_w": 300},
            ["'NVIDIA H200', with a limit of 700 W. The forecast is untested"],
        ),
        (
            {"gpu_model": "RTX 5090", "hbm_total_mib": 32768, "power_limit_w": 400},
            {"caps_w": 300},
            ["'RTX 5090', with"],
        ),
        ({"gpu_model": "a100"}, {}, ["taken for A100s with a limit of 400 W"]),
        ({"gpu_model": "a100"}, {"limit_w": 400}, []),
        ({}, {"limit_w": 300}, ["untested", "more than the limit of 300 W", "at its power limit"]),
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
        node("n3", 1, **hour, gpu_model=H100, power_w=600, fp64_active=0.1, dram_active=0.8),
        node("n4", 1, **hour, gpu_model=A100),
        node("n5", 1, **hour, power_w=300),
        node("n6", 2, **hour, gpu_model=A100, power_w=360),
    )
    jobs = [(n, 0, 3600, f"n{n}", 2 if n == 1 else 1) for n in range(1, 7)]
    return gt.ingest(samples, folder / "store", jobs=sacct(folder / "sacct", *jobs))


def test_a_store_adds_up_its_jobs_by_class_and_counts_those_left_out(store):
    table, notes = with_notes(store, [250, 700])
    larger, hours = 530 / 180 * 0.575**0.75, 59 / 60  # between the first and the last sample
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


def test_a_total_is_null_where_jobs_without_a_forecast_would_move_it(store):
    table, notes = with_notes(store, 180)
    assert table.select("time_ratio", "energy_ratio", "saved_kwh", "jobs").row(0) == (None, None, None, 3)
    compute, memory = table["by_class"][0]
    assert compute["saved_kwh"] > 0 and compute["reason"] is None and "so low a cap" in memory["reason"]
    assert any("no forecast of energy for 1 job, with 1.0 GPU-hours" in note for note in notes)


def test_a_store_is_priced_as_its_site_says(store, tmp_path):
    rates = ["price_per_kwh = 2", "pue = 1.5", 'currency = "EUR"']
    gpus = with_notes(store, 250, site=write(tmp_path / "site.toml", *rates))[0].row(0, named=True)
    assert gpus["saved_cost"] == approx(3 * gpus["saved_kwh"]) and "node_saved_kwh" not in gpus
    site = write(tmp_path / "site.toml", *rates, "rest_of_node_w = 400")
    nodes = with_notes(store, 250, site=site)[0].row(0, named=True)
    rest_kwh = 0.3 * gpus["added_gpu_hours"] * 59 / 60  # six nodes have eight GPUs
    assert nodes["saved_cost"] / 3 == approx(nodes["node_saved_kwh"]) == approx(gpus["saved_kwh"] - rest_kwh)
    assert "EUR saved" in run("power-cap", store.path, "--cap", 250, "--site", site).stdout


def test_two_jobs_that_were_given_one_id_count_once_each(tmp_path):
    later = 90 * 86_400
    runs = [gpu(count=60, start=start, gpu_model="A100-SXM4-40GB", power_w=w) for start, w in ((0, 360), (later, 200))]
    jobs = sacct(tmp_path / "sacct", (1, 0, 600, "n1", 1), (1, later, later + 600, "n1", 1))
    table = gt.power_cap(gt.ingest(together(*runs), tmp_path / "store", jobs=jobs), [250])
    assert table.select("jobs", "gpu_hours").row(0) == approx((2, (STRETCH + 1) / 6))


def test_one_job_of_a_store(store):
    assert gt.power_cap(store, [250], job=1)[RATIOS].row(0) == approx((250, STRETCH, 250 * STRETCH / 360))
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
    assert " ".join(printed.splitlines()[2].split()) == "compute 1 +11.9% (+2% to +22%) -22.3% (-29% to -15%) 0.2 0.2"
    assert "The forecast goes by power alone" in printed


@pytest.fixture(scope="module")
def benchmark_script():
    return runpy.run_path(PROJECT / "benchmarks/power_cap.py")


@needs_real
def test_the_errors_that_it_states_are_those_measured_on_real_runs(benchmark_script):
    measured = benchmark_script["measure"](REAL).filter("is_full_rate")
    docs = (PROJECT / "docs/reference/what-if.md").read_text()
    for card in TESTED:
        row = measured.row(by_predicate=pl.col("card") == card.name, named=True)
        assert (card.deepest_cap_w, card.response.knee) == (row["deepest_cap_w"], row["knee"])
        assert card.mean == approx((row["time"], row["energy"]), abs=5e-4)
        assert card.worst == approx((row["worst_time"], row["worst_energy"]), abs=5e-4)
        assert all(f"{error:.1%}" in docs for error in (*card.mean, *card.worst) if error)
    assert all(f"{error:.1%}" in gt.power_cap.__doc__ for error in (*TESTED[0].mean, *TESTED[2].mean))


@needs_real
def test_no_saving_is_promised_on_the_real_card_whose_energy_rose(benchmark_script):
    ada = benchmark_script["all_claims"](REAL).filter(pl.col("card").str.contains("Ada"))
    assert ada.select("rose", "wrongly_promised").rows() == [(17, 0)] * 2 and ada["time_in_range"].min() > 0.9


@needs_real
def test_a_real_run_under_a_cap_is_recognized_without_a_counter_that_says_so():
    samples = pl.read_csv(REAL / "powercap/h100_samples.csv.gz", infer_schema_length=None).with_columns(
        gpu_model=pl.lit(H100)
    )
    for name, is_capped in {"H100_bert_1000_4": True, "H100_bert_1000_1": False}.items():
        notes = with_notes(samples.filter(run=name).drop("run"), 200)[1]
        assert any("capped already" in note for note in notes) == is_capped
