"""The training commands, with their plots."""

import json
import os
import sys

import pytest
from helpers import PROJECT, gpu, run, write
from typer.testing import CliRunner

import gputelemetry as gt
from gputelemetry.cli.training import app

PROFILE = ("limit_w,time_s,power_w", "100,40,100", "150,20,145", "300,16,250")
STEPS = PROJECT / "tests/step_logs/format-1.csv"


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a command as text and as JSON, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def both(*arguments, plot=False):
        def stdout(*more):
            return CliRunner().invoke(app, [*map(str, arguments), *more], catch_exceptions=False).stdout

        text = stdout(*["--plot", "plot.png"] * plot)
        assert not plot or (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
        return text, json.loads(stdout("--json"))

    return both


def test_epochs(command, tmp_path):
    gpu(power_w=100.0, count=31, step=1).write_csv(tmp_path / "trace.csv")
    text, rows = command("epochs", STEPS, "trace.csv", "-o", "epochs.csv", plot=True)
    assert [row["energy_j"] for row in rows] == [1000, 1000] and "stall_share" in text
    assert len((tmp_path / "epochs.csv").read_text().splitlines()) == 3


def test_power(command, tmp_path):
    at = [word for limit in (150, 200, 300, 400) for word in ("--at", f"limit_w={limit}")]
    among = ["--among", write(tmp_path / "offered.csv", "limit_w", "150", "200", "300", "400")]
    text, result = command("power", write(tmp_path / "p.csv", *PROFILE), *at, *among, "--max-power", 200, plot=True)
    assert [best["limit_w"] for best in result["best"].values()] == [150, 200]
    assert result["predictions"][3]["time_s"] is None and "2900" in text


def test_power_within_a_slowdown(command, tmp_path):
    _, result = command("power", write(tmp_path / "p.csv", *PROFILE), "--max-slowdown", 0.05)
    assert result["best"]["energy"]["time_s"] == pytest.approx(16.8, abs=0.02)


def test_epochs_and_collocate_take_a_map(command, tmp_path):
    rows = (f"2026-01-01 00:00:{second:02},100,30,1000" for second in range(31))
    trace = write(tmp_path / "t.csv", "time,Juice,Busy,Held", *rows)
    maps = ("--map", "Juice=power_w", "--map", "Busy=gpu_util:%", "--map", "Held=hbm_used_mib")
    assert command("epochs", STEPS, trace, *maps)[1][0]["energy_j"] == 1000
    (pair,) = command("collocate", trace, trace, "--gpu", "T4", *maps)[1]["pairs"]
    assert (pair["activity"], pair["hbm_peak_mib"]) == pytest.approx((0.6, 2000))


def test_workers(command, tmp_path):
    log = write(tmp_path / "steps.csv", "wait_s,compute_s", *["0.25,0.1"] * 9)
    text, result = command("workers", log, "--workers", 0, "--cores", 8, "--sms", 108)
    assert result["fewest_workers"] == 3 and "108 : 8 : 0" in text


def test_sweep_of_a_table(command, tmp_path):
    table = write(tmp_path / "s.csv", "workers,images", "0,10", "2,29", "4,30")
    text, result = command("sweep", table, "--throughput", "images", plot=True)
    assert result["workers"] == 2 and "2.90 times" in text


def test_a_live_sweep_keeps_the_users_prints_out_of_the_result(command, tmp_path):
    write(tmp_path / "my_sweep.py", "def make():", "    return lambda workers: range(50), print")
    _, result = command("sweep", "my_sweep.py:make", "--counts", "0,2", "--seconds", 0)
    assert result["trials"][0]["workers"] == 0


def test_memory_by_formula(command):
    text, result = command("memory", "--parameters", 2**20, "--activations", 2**18, "--batch-size", 100)
    assert result["peak_mib"] == 1144 and "Allow 3,764 MiB" in text


def test_memory_of_a_module(torch, command, tmp_path):
    write(tmp_path / "my_model.py", "import torch", "def make():", "    return torch.nn.Embedding(10**9, 1000)")
    _, result = command("memory", "--module", "my_model.py:make", "--shape", 9, "--dtype", "int64", "--batch-size", 2)
    assert (result["parameters"], result["activations"]) == (10**12, 9000)
    with pytest.raises(gt.TelemetryError, match="--dtype int64"):
        command("memory", "--module", "my_model.py:make", "--shape", 9, "--batch-size", 2)


def test_fit_memory(command, tmp_path):
    runs = write(
        tmp_path / "runs.csv", "batch_size,peak_mib,GPU util [%]", "8,1800,20", "16,2600,40", "32,4200,70", "64,7400,90"
    )
    text, result = command("fit-memory", runs, "--batch-size", 16, "--gpu", 16384, plot=True)
    assert result["largest_batch"] == 120 and "is 120." in text
    assert result["predictions"][0]["gpu_util"] == pytest.approx(0.4)


def test_fit_memory_with_a_setting(command, tmp_path):
    runs = write(tmp_path / "r.csv", "batch_size,seq_len,peak_mib", "4,512,6000", "8,512,9000", "4,2048,15000")
    _, result = command("fit-memory", runs, "--batch-size", 4, "--at", "seq_len=1024", "--gpu", 16384, plot=True)
    assert (result["predictions"][0]["peak_mib"], result["largest_batch"]) == (pytest.approx(9000), 6)


def test_collocate_keeps_names_as_text(command, tmp_path):
    jobs = write(
        tmp_path / "j.csv", "job_id,activity_mean,hbm_peak_mib,gpu_hours", "=$\\x$[b],.2,99,4", "\x1b\x07,.2,99,4"
    )
    text, result = command("collocate", jobs, "--gpu", "T4", "-o", "plan.csv", plot=True)
    assert result["gpu_hours_saved"] == 3 and "not a forecast" in text
    assert "'=$\\x$[b]" in (tmp_path / "plan.csv").read_text()
    shown, _ = command("collocate", jobs, "--gpu", "T4", "--all-pairs")
    assert "=$\\x$[b]" in shown and "\x07" not in shown


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        (("memory", "--batch-size", 8), "Give --parameters"),
        (("sweep", "missing.py:make"), "Check the path"),
        (("sweep", "json:nothing"), "after the colon"),
        (("sweep", "./train:make"), "train.py:make"),
        (("sweep", "json:loads"), "takes none"),
        (("sweep", "table.csv"), "--throughput"),
        (("power", "table.csv", "--settings", "batch_size", "--at", "limit=2"), "--at A=1"),
        (("fit-memory", "table.csv", "--at", "workers=0"), "--batch-size"),
        (("collocate", os.devnull), "to a file"),
        (("epochs", STEPS, "--plot", "plot.doc"), "End it in"),
    ],
)
def test_misuse_is_explained(command, tmp_path, arguments, cure):
    rows = (f"{size},{100 * size},0,{size},50" for size in (1, 2, 3))
    write(tmp_path / "table.csv", "batch_size,peak_mib,workers,time_s,power_w", *rows)
    with pytest.raises(gt.TelemetryError, match=cure):
        command(*arguments)


def test_an_error_goes_to_stderr_without_a_traceback(tmp_path):
    result = run("training", "power", write(tmp_path / "p.csv", *PROFILE[:3]))
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("error: ") and "needs 3" in result.stderr
