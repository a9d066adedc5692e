"""tegrastats logs. Those written here are simulated."""

import polars as pl
import pytest
from helpers import REAL, as_recorded, at, needs_real, write

import gputelemetry as gt
from gputelemetry.readers.formats import tegra_line


def line(stamp="", gpu="50%@300", rails="VDD_IN 5000mW/1mW VDD_SOC 900mW/1mW", rest="EMC_FREQ 7%@665 GPU@40.5C"):
    return f"{stamp} RAM 1000/4000MB (lfb 2x4MB) SWAP 9/99MB IRAM 0/252kB CPU [1%@9,off] GR3D_FREQ {gpu} {rest} {rails}"


@needs_real
@pytest.mark.parametrize(("name", "joules"), [("xavier_nx_burn", 1353), ("agx_orin_llm", 284.5)])
def test_real_energy(name, joules):
    with pytest.warns(gt.TelemetryWarning, match="power and memory are the whole board's"):
        assert gt.classify(REAL / f"tegrastats/{name}.log").energy_j == pytest.approx(joules, rel=0.01)


@needs_real
@pytest.mark.parametrize(
    ("name", "count"), [("xavier_nx_burn", 103), ("agx_orin_llm", 43), ("nano", 114), ("tx2_date_line", 432)]
)
def test_every_real_line_is_read_as_the_collector_would(name, count):
    path = REAL / f"tegrastats/{name}.log"
    samples = as_recorded(gt.read(path)).drop("time", "node", "gpu", "gpu_model")
    assert samples.select("gpu_util", "power_w", "hbm_used_mib").count().row(0) == (count,) * 3
    live = [pytest.approx(values) for text in path.read_text().splitlines() if (values := tegra_line.parse(text))]
    assert samples.to_dicts() == live


@pytest.mark.parametrize(
    ("rails", "watts"),
    [
        ("POM_5V_IN 4000/1 POM_5V_GPU 1000/1 POM_5V_CPU 500/1", 4),
        ("VDD_SYS_GPU 100/1 VDD_IN 3000/1 VDD_SYS_CPU 300/1", 3),
        ("GPU 1000/1 CPU 2000/1 SOC 300/1 CV 0/0 VDDRQ 200/1 SYS5V 1500/1", 5),
        ("VDD_GPU_SOC 3000mW/1mW VDD_CPU_CV 1000mW/1mW VIN_SYS_5V0 5000mW/1mW VDDQ_VDD2_1V8AO 900mW/1mW", 9),
    ],
)
def test_each_boards_power_is_counted_once(tmp_path, rails, watts):
    samples = as_recorded(gt.read(write(tmp_path / "log", line(rails=rails))))
    sample = samples.drop("time", "node", "gpu", "gpu_model").row(0, named=True)
    others = {"hbm_used_mib": 1000, "hbm_total_mib": 4000, "gpu_temp_c": 40.5, "sm_clock_mhz": 300}
    assert sample == pytest.approx({"power_w": watts, "gpu_util": 0.5, "mem_util": 0.07, **others})


def test_the_boards_memory_is_not_taken_for_a_loaded_model(tmp_path):
    idle = line(gpu="0%@300").replace("RAM 1000/", "RAM 3200/")
    job = gt.classify(write(tmp_path / "log", *[idle] * 400))
    assert (job.gpu_model, job.findings) == ("Jetson", ["idle"])
    assert "is loaded" not in job.finding_details[0]["advice"]


def test_what_was_not_measured_is_absent(tmp_path):
    log = write(tmp_path / "log", line(gpu="1%", rails="VDD_CPU_CV 5mW/5mW", rest="EMC_FREQ 0% GPU@-256C"))
    with pytest.warns(gt.TelemetryWarning, match="no power rail"):
        samples = as_recorded(gt.read(log))
    assert samples.columns == ["time", "node", "gpu", "gpu_util", "hbm_used_mib", "hbm_total_mib", "gpu_model"]
    assert samples["gpu_util"][0] == pytest.approx(0.01)


@pytest.mark.parametrize(
    "lines",
    [
        [line("01-02-2026 01:00:00"), line("01-02-2026 01:00:02")],
        [line("[2026-01-02T00:00:00Z]"), line("[2026-01-02T00:00:02Z]")],
        [line("1767312000.0:"), line("1767312002.0:")],
        ["Fri Jan  2 00:00:00 UTC 2026", line(), line()],
        ["Fri Jan  2 01:00:00 CET 2026", line(), "Fri Jan  2 01:00:02 CET 2026", line()],
    ],
)
def test_times(tmp_path, lines):
    samples = gt.read(write(tmp_path / "log", *lines), tz="Europe/Oslo", interval=2)
    assert samples["time"].to_list() == [at(86_400), at(86_402)]


def test_a_log_without_times_takes_the_interval(tmp_path):
    log = write(tmp_path / "log", *[line()] * 11)
    with pytest.warns(gt.TelemetryWarning, match="taken to be 1 s apart"):
        assert gt.classify(log).energy_j == 50
    assert gt.classify(log, interval=0.1).energy_j == pytest.approx(5)


def test_lines_that_share_a_second_are_spread_over_it(tmp_path):
    lines = [line(f"01-01-2026 00:00:0{quarter // 4}", f"{quarter}%") for quarter in range(3, 14)]
    samples = gt.read(write(tmp_path / "log", *lines), tz="UTC")
    assert samples["time"].to_list() == [at(quarter / 4) for quarter in range(3, 14)]
    assert samples.select((pl.col("gpu_util") * 100).round()).to_series().to_list() == list(range(3, 14))


def test_noise_and_a_cut_line_are_counted(tmp_path):
    log = tmp_path / "log"
    log.write_text("\n".join(["$ sudo tegrastats", line(), line() + line(), line(rails="VDD_IN 50")]))
    with pytest.warns(gt.TelemetryWarning) as caught:
        assert gt.read(log)["power_w"].to_list() == [5, None]
    notes = "\n".join(str(warning.message) for warning in caught)
    assert f"2 rows set aside: not a line of tegrastats (first at {log}:1)" in notes
    assert f"1 cell set aside: power rail missing or unreadable (first at {log}:4" in notes
