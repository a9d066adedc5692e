"""`dcgmi dmon` output."""

import pytest
from helpers import write

import gputelemetry as gt
from gputelemetry.files import source

HEADER = ["#Entity   GPUTL     POWER     SMACT   ", "ID                   W                "]


def sweep(*gpus):
    return [f"GPU {index}     97        281.250   0.500   " for index in gpus]


def seconds_by_gpu(samples):
    return {key: own["time"].dt.epoch("s").to_list() for (key,), own in samples.group_by("gpu")}


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_sweep_starts_when_a_gpu_repeats(order, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 300)
    lines = [
        *HEADER,
        *sweep(*order) * 3,
        *HEADER,
        *sweep(order[1]),
        *sweep(*order),
        "",
        "dmon was stopped due to a signal",
    ]
    samples = gt.read(write(tmp_path / "log", *lines), interval=2)
    assert seconds_by_gpu(samples) == {order[0]: [0, 2, 4, 8], order[1]: [0, 2, 4, 6, 8]}


def test_the_assumed_interval_is_announced(tmp_path):
    with pytest.warns(gt.TelemetryWarning, match="1 s apart"):
        job = gt.classify(write(tmp_path / "log", *HEADER, *sweep(0) * 3))
    assert (job.energy_j, job.gpu_util_mean, job.start) == (562.5, pytest.approx(0.97), None)


def test_the_old_layout(tmp_path):
    log = write(tmp_path / "log", "# Entity  GPUTL  POWER", "      Id           W", "    GPU 0      1   55.5")
    assert gt.read(log).select("gpu_util", "power_w").row(0) == pytest.approx((0.01, 55.5))


def test_empty_cells_and_names_with_spaces_do_not_shift_columns(tmp_path):
    lines = [
        "#Entity   DVNAM          POWER     TMPTR",
        "GPU 0     NVIDIA A30               61",
        "GPU 1     NVIDIA A30     100.000   N/A",
    ]
    samples = gt.read(write(tmp_path / "log", *lines))
    assert samples.select("gpu_model", "power_w", "gpu_temp_c").rows() == [
        ("NVIDIA A30", None, 61),
        ("NVIDIA A30", 100, None),
    ]


def test_mig_instances_do_not_count_twice(tmp_path):
    lines = [*sweep(0), "GPU-I 3   N/A       281.250   0.402", "GPU-CI 3  N/A       281.250   0.402"] * 2
    with pytest.warns(gt.TelemetryWarning, match="4 rows set aside: MIG"):
        job = gt.classify(write(tmp_path / "log", *HEADER, *lines))
    assert (job.gpus, job.energy_j) == (1, 281.25)


def test_a_cut_last_line(tmp_path):
    (tmp_path / "log").write_text("\n".join([*HEADER, *sweep(0), "GPU 0     97        28"]))
    with pytest.warns(gt.TelemetryWarning, match="last line cut short"):
        assert gt.read(tmp_path / "log").height == 1
