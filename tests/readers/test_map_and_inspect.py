"""--map, the care over percent and fraction, and `inspect`."""

import json

import pytest
from helpers import SAMPLE, T0, as_recorded, gpu, run, write
from pytest import approx

import gputelemetry as gt
from gputelemetry.files import source


@pytest.fixture
def german(tmp_path):
    rows = [f"{T0 + 10 * n};k1;{card};1;250000;7" for n in range(2) for card in range(2)]
    return write(tmp_path / "log.csv", "Zeit;Knoten;Karte;Last;Leistung (mW);Lüfter", *rows)


MAP = ["zeit=time", "Knoten=node", "Karte=gpu", "Last=gpu_util:%", "Leistung (mW)=power_w"]


def test_map_names_columns_and_the_rest_are_listed(german):
    refused = run("classify", german)
    assert (refused.returncode, "--map" in refused.stderr) == (2, True)
    result = run("classify", german, "--json", *(word for entry in MAP for word in ("--map", entry)))
    row = json.loads(result.stdout)
    assert (row["gpus"], row["activity_mean"], row["power_w_mean"]) == (2, approx(0.01), 250)
    assert "columns not used: 'Lüfter'" in result.stderr


def test_a_mapped_fraction_without_a_unit_is_asked_about(german):
    with pytest.raises(gt.TelemetryError, match="--map Last=sm_active:%"):
        gt.read(german, column_map=[*MAP[:3], "Last=sm_active"])


def test_map_overrules_our_guess_and_makes_column_groups(tmp_path):
    log = write(tmp_path / "log", "time,power,temp,a=b,c", "0,900,40,100,200")
    samples = gt.read(log, column_map={"a=b": "power_w", "temp": "ignore"})
    assert as_recorded(samples).drop("time", "node").rows() == [(0, 100)]
    assert gt.read(log, column_map=["a=b=gpu0_power_w", "c=gpu1_power_w"])["power_w"].to_list() == [100, 200]
    with pytest.warns(gt.TelemetryWarning, match="--map names 'typo'"):
        gt.read(log, column_map="typo=power_w")


@pytest.mark.parametrize(
    ("entry", "message"),
    [("Last", "their name=counter"), ("a=gpu_utl", "Did you mean gpu_util"), ("a=power_w:%", "Give one of: w, ")],
)
def test_a_wrong_map_is_explained(entry, message, german):
    with pytest.raises(gt.TelemetryError, match=message):
        gt.read(german, column_map=entry)


def test_ingesting_again_with_a_map_adds_the_column(tmp_path):
    log = write(tmp_path / "log", "time,gpu,power_w,busy", f"{T0},0,100,90")
    gt.ingest(log, tmp_path / "store")
    store = gt.ingest(log, tmp_path / "store", column_map="busy=gpu_util:%")
    assert store.scan().collect().select("power_w", "gpu_util").rows() == [(100, approx(0.9))]


def test_ones_with_decimals_are_a_busy_gpu_only_in_our_own_layout(tmp_path):
    gpu(gpu_util=[0.0, 1.0]).write_csv(tmp_path / "ours")
    assert gt.read(tmp_path / "ours")["gpu_util"].to_list() == [0, 1]
    with pytest.raises(gt.TelemetryError, match="percentages or fractions"):
        gt.read(write(tmp_path / "pandas", "timestamp,utilization", "0,0.0", "1,1.0"))


def test_percentages_that_start_small_are_not_taken_for_fractions(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 300)
    rows = [f"{n},{0.3 if n < 100 else 85}" for n in range(200)]
    with pytest.raises(gt.TelemetryError, match="goes on like percentages"):
        gt.read(write(tmp_path / "log", "time,gpu_util", *rows))


def test_inspect_says_what_a_file_has_and_lacks(tmp_path):
    rows = [
        f"2026/01/01 09:30:0{t}.000, {g}, 90 %, {'[N/A]' if t == g == 0 else 250}, P0"
        for t in (0, 2, 4)
        for g in (0, 1)
    ]
    log = write(tmp_path / "log", "timestamp, index, utilization.gpu [%], power.draw [W], pstate", *rows)
    (found,) = json.loads(run("inspect", log, "--json").stdout)
    assert (found["format"], found["gpus"], found["span_s"], found["interval_s"]) == ("nvidia-smi --query-gpu", 2, 4, 2)
    assert (found["counters"], found["cells_set_aside"]) == (
        {"gpu_util": 6, "power_w": 5},
        {"marked as not available": 1},
    )
    assert "energy" in found["can_give"] and "the split of the busy hours" in found["cannot_give"]
    assert found["cannot_give"]["matching to job records"] == "--tz"
    text = run("inspect", log).stdout
    for part in ("2 on 1 node", "power_w (in 83%)", "roofline class: needs dram_active", "'pstate'", "log:2"):
        assert part in text


def test_inspect_agrees_with_classify():
    (found,), job = (
        json.loads(run("inspect", SAMPLE / "one_job.csv", "--json").stdout),
        gt.classify(SAMPLE / "one_job.csv"),
    )
    assert found["gpus"] == job.gpus
    assert ("roofline class" in found["can_give"]) == (job.compute_share is not None)


def test_inspect_tells_job_records_from_samples():
    text = run("inspect", SAMPLE / "sacct.txt", SAMPLE / "one_job.csv").stdout
    jobs = gt.read_jobs(SAMPLE / "sacct.txt").height
    for part in ("give the file with --jobs", f"{jobs} runs on GPUs", "a step of a job", "Can give"):
        assert part in text
