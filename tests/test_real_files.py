"""Other people's recordings, read in place, against a separate implementation's values."""

import json

import pytest
from helpers import REAL, close_to, needs_real, run

import gputelemetry as gt

pytestmark = needs_real
EXPECTED = json.loads((REAL / "expected.json").read_text()) if REAL.is_dir() else {}
OPTIONS = {"dcgmi/demo_inference.log": ["--interval", "0.1"], "nvidia-smi/titanx2_mixed_units.csv": ["--gpus", "2"]}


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


@pytest.mark.parametrize(
    "path", [p for p in sorted(REAL.glob("*/*")) if p.parent.name != "runs-a100"], ids=lambda p: p.name
)
def test_every_file_gives_a_result_or_a_cure(path):
    try:
        assert gt.classify(path).gpus >= 1
    except gt.TelemetryError as error:
        assert error.cure
        assert path.name in str(error)
