"""Other people's recordings, read in place, against a separate implementation's values."""

import json
import re

import pytest
from helpers import REAL, close_to, needs_real, run

import gputelemetry as gt

pytestmark = needs_real
EXPECTED = json.loads((REAL / "expected.json").read_text()) if REAL.is_dir() else {}
OPTIONS = {"dcgmi/demo_inference.log": ["--interval", "0.1"]}


@pytest.mark.parametrize("name", EXPECTED)
def test_expected_values(name):
    result = run("classify", REAL / name, "--json", *OPTIONS.get(name, []))
    assert result.returncode == 0, result.stderr
    row = json.loads(result.stdout)
    assert {column: row[column] for column in EXPECTED[name]} == close_to(EXPECTED[name], rel=1e-4, abs=1e-6)


def test_a_folder_of_runs():
    table = gt.characterize(REAL / "runs-a100")
    assert table.height == table["job_id"].n_unique() == 81
    assert (table["gpus"] == table["job_id"].str.extract(r"_(\d)gpu").cast(int)).all()
    assert "idle" not in table["bound"]  # these have no utilization counter, so idleness cannot be shown


def test_files_without_a_host_are_nodes_of_one_job():
    job = gt.classify(REAL / "h100/h100x8_tp_pp_node*")
    parts = [EXPECTED[f"h100/h100x8_tp_pp_node{number}.csv.gz"]["energy_j"] for number in (0, 1)]
    assert (job.nodes, job.gpus, job.energy_j) == (2, 16, pytest.approx(sum(parts), rel=1e-4))


def test_counters_split_over_files_combine():
    samples = gt.read(REAL / "nersc/records_2n_52233732_*")
    assert samples.height == 98
    assert samples["dram_active"].count() == samples["pcie_rx_bytes_s"].count() == 98


def test_nersc_text_times_are_utc():
    text, epoch = (
        gt.read(REAL / "nersc" / name, tz="Asia/Tokyo")
        for name in ("job_51911473.json", "records_2n_51911473_raw.json")
    )
    assert text["time"].equals(epoch["time"])


def test_sacct_with_another_delimiter_and_line_breaks(recwarn):
    jobs = gt.read_jobs(REAL / "sacct/meta_multiline.psv", tz="UTC")
    assert jobs.filter(job_id="201729").select("gpus", "nodes", "state").row(0) == (1024, 128, "FAILED")
    assert jobs.filter(job_id="201844").select("gpus", "nodes", "state").row(0) == (256, 32, "REQUEUED")
    assert not recwarn.list


SMI_QUERY = "timestamp,power.draw,clocks.sm,clocks.mem,temperature.gpu,memory.used,clocks_throttle_reasons.active"
# The files that expected.json lacks: the option that each needs, and what a look at the file shows.
OTHERS = {
    "nersc/floored_relative_time.json": ({"gpus": 1}, {"job_id": "46599456", "gpus": 1, "gpu_hours": 48 * 30 / 3600}),
    "nvidia-smi/a100x4_no_timestamp.csv": ({"gpus": 5}, {"gpus": 5, "unused_gpus": 4, "spatial_imbalance": 0.8}),
    "nvidia-smi/noheader_nounits_llama3.csv": ({"columns": SMI_QUERY}, {"gpus": 1, "activity_mean": None}),
    "nvidia-smi/dmon_gdsio_1gpu_hdd.out": ({}, {"gpus": 1, "hbm_peak_mib": 439, "gpu_hours": 11 / 3600}),
    "nvidia-smi/dmon_gdsio_4gpu_write.out": ({}, {"gpus": 8, "unused_gpus": 0, "sm_active_mean": None}),
    "prometheus/h100_cluster_long.csv.gz": ({}, {"gpus": 247, "nodes": 31, "coverage": 1.0, "energy_j": None}),
    "prometheus/l4_scrape.prom": ({}, {"gpus": 1, "bound": "idle", "hbm_capacity_mib": 23034, "power_w_mean": 16.365}),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_files_work_once_the_named_option_is_given(name):
    options, expected = OTHERS[name]
    for option in options:
        with pytest.raises(gt.TelemetryError, match=f"(?s){re.escape(name)}.*--{option}"):
            gt.classify(REAL / name)
    row = gt.classify(REAL / name, **options).to_dict()
    assert {column: row[column] for column in expected} == close_to(expected, rel=1e-4)


def test_no_telemetry_file_is_left_out():
    folders = ("dcgmi", "h100", "known", "nersc", "nvidia-smi", "prometheus")
    names = {f"{folder}/{path.name}" for folder in folders for path in (REAL / folder).iterdir()}
    assert names - EXPECTED.keys() - OTHERS.keys() == {"nersc/iris_export.json"}
