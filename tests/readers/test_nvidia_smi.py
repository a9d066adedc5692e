"""nvidia-smi's CSV and dmon logs, which often lack an index, times or a header."""

import pytest
from helpers import REAL, at, needs_real, write
from pytest import approx

import gputelemetry as gt
from gputelemetry.files import source

HEADER = "timestamp, utilization.gpu [%], power.draw [W]"


def sweeps(count, gpus=3, delays=None):
    """GPU n is at n0% and n00 W. `delays` holds up some (sweep, GPU) by so many seconds."""
    rows, clock = [], 0
    for sweep in range(count):
        for index in range(gpus):
            clock += (delays or {}).get((sweep, index), 0.003)
            rows.append(f"{at(clock):%Y/%m/%d %H:%M:%S.%f}"[:-3] + f", {index + 1}0 %, {index + 1}00.00 W")
        clock += 1
    return rows


def powers(samples):
    return {gpu: set(own["power_w"].drop_nulls()) for (gpu,), own in samples.group_by("gpu")}


THREE = {0: {100}, 1: {200}, 2: {300}}


@pytest.mark.parametrize("gpus", [1, 2, 3, 4, 8, 16])
def test_the_times_show_how_many_gpus_there_are(gpus, tmp_path, recwarn):
    assert gt.classify(write(tmp_path / "log", HEADER, *sweeps(6, gpus))).gpus == gpus
    assert any(f"sweeps of {gpus} GPUs" in str(note.message) for note in recwarn) == (gpus > 1)


def test_a_slow_answer_does_not_upset_the_sweeps(tmp_path):
    samples = gt.read(write(tmp_path / "log", HEADER, *sweeps(100, delays={(40, 1): 1.5})))
    assert (samples.height, powers(samples)) == (300, THREE)


def test_the_values_cycle_excuses_slow_answers_in_a_row(tmp_path):
    rows = sweeps(150, delays={(40, 1): 1.5, (41, 1): 1.5})
    samples = gt.read(write(tmp_path / "log", HEADER, *rows))
    assert (samples.height, powers(samples)) == (450, THREE)
    with pytest.raises(gt.TelemetryError, match="--gpus N"):
        gt.read(write(tmp_path / "flat", HEADER, *(row.split(",")[0] + ", 5 %, 9 W" for row in rows)))


def test_a_cycle_of_values_alone_is_only_a_hint(tmp_path):
    log = write(tmp_path / "log", *(line.split(", ", 1)[1] for line in (HEADER, *sweeps(20))))
    with pytest.raises(gt.TelemetryError, match=r"--gpus N.*values repeat every 3 rows"):
        gt.read(log)


@needs_real
def test_eight_h100s_without_an_index():
    log = REAL / "wild/h100x8_no_index.csv.gz"
    samples = gt.read(log)
    assert (samples["gpu"].n_unique(), samples.height) == (8, 54_736)
    assert samples.equals(gt.read(log, gpus=8))


def test_sweeps_go_on_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 1000)
    samples = gt.read(write(tmp_path / "log", HEADER, *sweeps(100)))
    assert (samples.height, powers(samples)) == (300, THREE)


@pytest.mark.parametrize("in_its_place", [[], ["2026/01/01 00:00:10.0"], [HEADER]])
def test_a_lost_row_never_shifts_the_gpus(in_its_place, tmp_path):
    rows = sweeps(20)
    log = write(tmp_path / "log", HEADER, *rows[:31], *in_its_place, *rows[32:])
    with pytest.raises(gt.TelemetryError, match="--gpus N"):
        gt.read(log)
    with pytest.warns(gt.TelemetryWarning, match="2 rows set aside: in a sweep that lacks a row"):
        samples = gt.read(log, gpus=3)
    assert (samples.height, powers(samples)) == (57, THREE)


@pytest.mark.parametrize("gpus", [1, 3])
@pytest.mark.parametrize("first_column", [0, 1], ids=["with times", "without"])
def test_a_shell_loop_prints_a_header_above_each_sweep(gpus, first_column, tmp_path):
    rows = sweeps(5, gpus)
    lines = [line for first in range(0, len(rows), gpus) for line in (HEADER, *rows[first : first + gpus])]
    samples = gt.read(write(tmp_path / "log", *(line.split(", ", first_column)[-1] for line in lines)))
    assert (samples.height, powers(samples)) == (5 * gpus, {index: THREE[index] for index in range(gpus)})


def test_one_sweep_is_not_one_fast_gpu(tmp_path):
    with pytest.raises(gt.TelemetryError, match="--gpus N"):
        gt.read(write(tmp_path / "log", HEADER, *sweeps(1, 4)))


def test_without_times_a_damaged_row_is_an_error(tmp_path):
    log = write(tmp_path / "log", "utilization.gpu [%], power.draw [W]", "10, 100", "20, 200", "1", "20, 200")
    with pytest.raises(gt.TelemetryError, match=r"log:4: this line is damaged"):
        gt.read(log, gpus=2)


def test_model_names_can_refute_a_count(tmp_path):
    log = write(tmp_path / "log", "name, power.draw [W]", *["A100, 100", "A100, 200", "T4, 300"] * 4)
    with pytest.raises(gt.TelemetryError, match="repeat every 3 rows"):
        gt.read(log, gpus=2)
    assert powers(gt.read(log, gpus=3)) == THREE


def test_noheader_and_nounits(tmp_path):
    log = write(tmp_path / "log", "0, 1, 281.25, [N/A]", "1, 0, 55, 3", "0, 1, [Unknown Error], 2", "1, 0, 56, 3")
    with pytest.raises(gt.TelemetryError, match="--columns"):
        gt.read(log)
    samples = gt.read(log, columns="index,utilization.gpu,power.draw,memory.used")
    assert samples["gpu_util"].to_list() == approx([0.01, 0.01, 0, 0])
    assert samples.select("power_w", "hbm_used_mib").rows() == [(281.25, None), (None, 2), (55, 3), (56, 3)]


def test_single_throttle_reasons_make_a_mask(tmp_path):
    header = "index, clocks_event_reasons.sw_power_cap, clocks_throttle_reasons.hw_thermal_slowdown"
    log = write(tmp_path / "log", header, "0, Active, Active", "0, Not Active, Not Active", "0, Active, [N/A]")
    assert gt.read(log)["throttle_reasons"].to_list() == [0x44, 0, 0x4]


def test_mean_power_is_preferred_to_instant_power(tmp_path):
    log = write(tmp_path / "log", "power.draw.instant [W], power.draw [W], pci.bus_id", "9, 100, 00000000:3B:00.0")
    assert gt.read(log).select("power_w", "pci_bus_id").row(0) == (100, "0000:3b:00.0")


def test_a_new_header_does_not_restart_the_clock(tmp_path):
    log = write(
        tmp_path / "log", "index, power.draw [W]", "0, 100", "0, 110", "gpu, utilization.gpu, power.draw", "0, 5, 120"
    )
    assert gt.read(log)["power_w"].to_list() == [100, 110, 120]


DMON = [
    "#Time        gpu    pwr  gtemp  mtemp     sm    mem     fb  rxpci    smutil    mmaact    dram    pcirx",
    "#HH:MM:SS    Idx      W      C      C      %      %     MB   MB/s     GPM:%     GPM:%   GPM:%  GPM:MiB/s",
    " 23:59:59      0    281     61      -     97      1  30112      7         -         -       -        - ",
    " 00:00:00      0    283     61      -     99      1  30112      7        81         1       0        2 ",
]


@pytest.mark.parametrize("separator", [" ", ", "])
def test_dmon_with_gpm(separator, tmp_path, recwarn):
    lines = DMON if separator == " " else [separator.join(line.split()) for line in DMON]
    samples = gt.read(write(tmp_path / "log", *lines, *lines[:2]))
    assert samples["time"].diff()[1].total_seconds() == 1
    assert samples["sm_active"][0] is None
    names = ("gpu_util", "mem_util", "sm_active", "tensor_active", "hbm_used_mib", "pcie_rx_bytes_s")
    assert samples.select(names).row(1) == approx((0.99, 0.01, 0.81, 0.01, 30112, 2 * 2**20))
    assert not any("rows set aside" in str(note.message) for note in recwarn)


def test_a_dmon_value_that_was_cut_is_not_believed(tmp_path):
    (log := tmp_path / "log").write_text("# gpu  sm  pwr\n# Idx  %  W\n    0   90  281 \n    0   90  28")
    assert gt.read(log)["power_w"].to_list() == [281, None]


def test_dmon_without_its_header(tmp_path):
    samples = gt.read(write(tmp_path / "log", "    0    281    1", "    1     55    0"), columns="gpu,pwr,sm")
    assert samples.select("gpu", "power_w", "gpu_util").rows() == [(0, 281, approx(0.01)), (1, 55, 0)]
