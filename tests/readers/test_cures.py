"""An error names an option only if that option helps. Each suggestion is followed here."""

import json
import re
import shlex

import pytest
from helpers import T0, write

import gputelemetry as gt
from gputelemetry.readers.tables.refusals import RECORD_CURE

KEYWORDS = {"--map": "column_map", "--columns": "columns", "--gpus": "gpus", "--tz": "tz"}
# Each log has a GPU at 100 W. Then the option that its error has to name, and what its owner would give.
CURABLE = {
    "no header": (["0, 100 W", "0, 100 W"], "--columns", "index,power.draw"),
    "no header, dates first": (["Thu Jan  1 00:00:00 UTC 2026, 100 W"], "--columns", "time,power.draw"),
    "no header, names first": (["Quadro P400, 100 W, [N/A]"], "--columns", "name,power.draw,fan.speed"),
    "no header, one column": (["100 W"], "--columns", "power.draw"),
    "no header, under a title": (["GPU log", "0;100", "0;100"], "--columns", "index,power.draw"),
    "dmon without a header": (["    0    100     50      -"] * 2, "--columns", "gpu,pwr,gtemp,mtemp"),
    "dcgmi without a header": (["GPU 0   100.000 "] * 2, "--columns", "POWER"),
    "unknown names": (["Zeit,Leistung", "0,100"], "--map", "Leistung=power_w"),
    "unknown names between blanks": (["Zeit Luefter Leistung", "0 30 100"], "--map", "Leistung=power_w"),
    "unknown names under a title": (["Messung 1", "Zeit;Leistung", "0;100,0"], "--map", "Leistung=power_w"),
    "unknown name, one column": (["Leistung", "100"], "--map", "Leistung=power_w"),
    "unknown keys": ([json.dumps({"ts": T0, "Leistung": 100})], "--map", "Leistung=power_w"),
    "unknown field of dcgmi": (["#Entity  PWRXY", "GPU 0    100.000 "], "--map", "PWRXY=power_w"),
    "no index": (["power.draw [W]", "100 W", "100 W"], "--gpus", 2),
    "a wrong count": (["name,power.draw", *["A100,100", "T4,100"] * 4], "--gpus", 2),
    "means over a job": ([json.dumps({"7": [{"timestamp": T0, "gpu_power": 100}]})], "--gpus", 1),
    "some offsets": (["time,power_w", "2026-01-01 00:00:00Z,100", "2026-01-01 00:00:01,100"], "--tz", "UTC"),
    "a change of zone": (
        ["time,power_w", "Sun Mar  8 01:59:59 EST 2026,100", "Sun Mar  8 03:00:00 EDT 2026,100"],
        "--tz",
        "America/New_York",
    ),
}
INCURABLE = {
    "gpustat": ["n1   Thu Jan  1 00:00:00 2026  550.54", "[0] Tesla T4 | 55'C,  80 % | 900 / 15360 MB | u(800M)"] * 2,
    "nvidia-smi -q": ["==============NVSMI LOG==============", "Attached GPUs : 1", "    Gpu : 80 %"],
    "nvidia-smi pmon": ["# gpu    pid  type  jpg  command", "    0   4711     C    -  python"],
    "parts of nvidia-smi": ["| N/A   55C    P0    30W /  70W |    900MiB / 15360MiB |     50%      Default |"] * 3,
    "rocm-smi": ["===== ROCm System Management Interface =====", "GPU  AvgPwr  GPU%", "0    90.0W   5%"],
    "run totals": ["timestamp,project_name,run_id,duration,gpu_power,gpu_energy", "2026-01-01T01:00:00,p,a,60,99,0.1"],
    "run totals, with a row": ["timestamp,project_name,duration,emissions", "2026-01-01T01:00:00,p,60,0.1"],
    "no table": ["2026-01-01 00:00:00 INFO step 1 of the training is done, and the loss is falling"] * 3,
    "are no table": ["time=1,gpu=0,util=80,power=100,7"] * 3,
}


def error_of(log, **options):
    with pytest.raises(gt.TelemetryError) as caught:
        gt.classify(log, **options)
    return caught.value


@pytest.mark.parametrize("case", CURABLE)
def test_the_one_option_named_works(case, tmp_path):
    lines, option, value = CURABLE[case]
    log = write(tmp_path / "log", *lines)
    assert set(re.findall(r"--[a-z]+", error_of(log).cure)) == {option}
    assert gt.classify(log, **{KEYWORDS[option]: value}).power_w_mean == 100


@pytest.mark.parametrize(
    ("header", "cell", "column", "value"),
    [("GPU 1 util", 1, "gpu_util", 0.01), ("total energy", 5, "energy_j", 5)],
)
def test_a_map_for_a_unit_works_as_it_is_printed(header, cell, column, value, tmp_path):
    log = write(tmp_path / "log", f"time,{header}", f"0,{cell}")
    entry = shlex.split(re.search(r"--map (.*), or", error_of(log).cure)[1])
    assert gt.read(log, column_map=entry)[column].item() == pytest.approx(value)


def test_a_zone_that_the_letters_refute_is_refused(tmp_path):
    log = write(tmp_path / "log", "time,power_w", "Thu Jan  1 00:00:00 CET 2026,100")
    zone = re.search(r"such as --tz (\S+)\.", error_of(log, tz="UTC").cure)[1]
    assert gt.classify(log, tz=zone).start.timestamp() == T0 - 3600


@pytest.mark.parametrize("cause", INCURABLE)
def test_no_option_is_named_where_none_can_help(cause, tmp_path):
    error = error_of(write(tmp_path / "log", *INCURABLE[cause]))
    assert cause in error.cause
    assert not re.search("|".join(KEYWORDS), error.cure)


def test_the_recording_that_is_advised_reads_without_options(tmp_path):
    queried = re.search(r"--query-gpu=([\w.,]+)", RECORD_CURE)[1].split(",")
    row = "2026/01/01 00:00:00.000, 0, Tesla T4, 80 %, 900 MiB, 15360 MiB, 60.00 W"
    job = gt.classify(write(tmp_path / "log", ", ".join(queried), row))
    assert (job.activity_mean, job.hbm_peak_mib, job.power_w_mean) == (pytest.approx(0.8), 900, 60)


def test_the_training_tools_take_the_map_that_their_errors_ask_for(tmp_path):
    steps = {"start_s": [T0], "wait_s": [0], "compute_s": [2]}
    log = write(tmp_path / "log", "time,Leistung", "0,100", "1,100", "2,100")
    with pytest.raises(gt.TelemetryError, match="--map"):
        gt.training.epochs(steps, log, offset_s=0)
    assert gt.training.epochs(steps, log, offset_s=0, column_map="Leistung=power_w")["energy_j"].item() == 200
