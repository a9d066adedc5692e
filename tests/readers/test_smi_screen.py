"""The framed tables of plain nvidia-smi. All are simulated."""

import pytest
from helpers import REAL, at, needs_real, write
from pytest import approx

import gputelemetry as gt
from gputelemetry.files import source

COLUMNS = ("gpu", "gpu_model", "gpu_temp_c", "power_w", "power_limit_w", "hbm_used_mib", "hbm_total_mib", "gpu_util")
RULE = "+-------------------------------+----------------------+----------------------+"
TOP = [
    "| NVIDIA-SMI 550.54.15    Driver Version: 550.54.15    CUDA Version: 12.4     |",
    "| GPU  Name        Persistence-M| Bus-Id        Disp.A | Volatile Uncorr. ECC |",
    "| Fan  Temp  Perf  Pwr:Usage/Cap|         Memory-Usage | GPU-Util  Compute M. |",
    "|===============================+======================+======================|",
]
BOTTOM = [
    "| MIG devices:                                                                |",
    "|  0    1   0   0  |     11MiB / 20224MiB | 42      0 |  3   0    2    0    0 |",
    "|                  |      0MiB / 32767MiB |           |                       |",
    RULE,
    "",
    "| Processes:                                                                  |",
    "|    0   N/A  N/A      4711      C   python                            900MiB |",
    RULE,
]


def card(index):
    return [
        f"|   {index}  Tesla T4            On   | 00000000:0{index}:00.0 Off |                    0 |",
        f"| N/A   55C    P0    {index + 3}0W /  70W |    900MiB / 15360MiB |     50%      Default |",
        "|                               |                      |                  N/A |",
        RULE,
    ]


def screen(second, *cards):
    return [f"{at(second).ctime()}       ", RULE, *TOP, *(cards or [*card(0), *card(1)]), *BOTTOM]


def loop(seconds):
    return [line for second in seconds for line in screen(second)]


LAYOUTS = {
    "driver 550": (
        "|   3  NVIDIA H100 80GB HBM3          On  |   00000000:07:00.0 Off |                    0 |",
        "| N/A   55C    P0            300W /  700W |   20480MiB /  81559MiB |      1%      Default |",
        (3, "NVIDIA H100 80GB HBM3", 55, 300, 700, 20480, 81559, 0.01),
    ),
    "driver 530": (
        "|   0  NVIDIA GeForce RTX 3090         Off| 00000000:01:00.0  On |                  N/A |",
        "|100%   81C    P2              349W / 350W|  24001MiB / 24576MiB |    100%      Default |",
        (0, "NVIDIA GeForce RTX 3090", 81, 349, 350, 24001, 24576, 1),
    ),
    "driver 418": (
        "|  12  Tesla V100-SXM2...  Off  | 00000000:00:1E.0 Off |                    0 |",
        "| N/A   40C    P0    38W / 300W |      0MiB / 16130MiB |      0%   E. Process |",
        (12, "Tesla V100-SXM2...", 40, 38, 300, 0, 16130, 0),
    ),
    "driver 304": (
        "|   1  Tesla M2090              | 0000:02:00.0     Off |                    0 |",
        "| N/A   N/A    P0    77W / 225W |   0%    9MB / 5375MB |     35%      Default |",
        (1, "Tesla M2090", None, 77, 225, 9, 5375, 0.35),
    ),
    "Windows": (
        "|   0  NVIDIA T1000 8GB             WDDM  |   00000000:01:00.0  On |                  N/A |",
        "| 33%   41C    P8             N/A /   50W |     812MiB /   8192MiB |      4%      Default |",
        (0, "NVIDIA T1000 8GB", 41, None, 50, 812, 8192, 0.04),
    ),
    "MIG": (
        "|   0  NVIDIA A30                     On  |   00000000:98:00.0 Off |                   On |",
        "| N/A   29C    P0             27W /  165W |                  N/A   |     N/A      Default |",
        (0, "NVIDIA A30", 29, 27, 165, None, None, None),
    ),
    "shared memory": (
        "|   0  NVIDIA GB10                    On  |   0000000F:01:00.0 Off |                  N/A |",
        "| N/A   38C    P8              4W /  N/A  | Not Supported          |      7%      Default |",
        (0, "NVIDIA GB10", 38, 4, None, None, None, 0.07),
    ),
    "a failing card": (
        "|   2  Tesla T4            On   | 00000000:3B:00.0 ERR! |                 ERR! |",
        "|ERR!  ERR! ERR!    ERR! / ERR! |      3MiB / 15360MiB |    ERR!      Default |",
        (2, "Tesla T4", None, None, None, 3, 15360, None),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_single_snapshot(layout, tmp_path):
    upper, lower, expected = LAYOUTS[layout]
    log = write(tmp_path / "log", "Every 2.0s: nvidia-smi       n1: Thu Jan  1 00:00:05 2026", *screen(5, upper, lower))
    [row] = gt.read(log).select("time", *COLUMNS).rows()
    assert (row[0], row[1:]) == (at(5), approx(expected))


@pytest.mark.parametrize("block_bytes", [2**20, 1700])
def test_a_loop_has_its_dates(block_bytes, tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(source, "BLOCK_BYTES", block_bytes)
    seconds = [0, 10, 20, 30, 45, 55, 65, 75]
    samples = gt.read(write(tmp_path / "log", *loop(seconds)), tz="UTC")
    expected = [(index, at(second), watts) for index, watts in enumerate([30, 40]) for second in seconds]
    assert (samples.select("gpu", "time", "power_w").rows(), recwarn.list) == (expected, [])


def test_snapshots_within_a_second_are_spread_over_it(tmp_path):
    with pytest.warns(gt.TelemetryWarning, match="share a second"):
        samples = gt.read(write(tmp_path / "log", *loop([0, 1, 1, 2, 2, 3])))
    assert samples["time"].to_list() == [at(half / 2) for half in range(1, 7)] * 2


def test_what_a_shell_adds_is_passed_over(tmp_path):
    prefixed = [f"[2026-01-01 00:00:0{second}] {line}" for second in (0, 9) for line in screen(second)]
    cleared = [f"\x1b[H\x1b[2J{line}" if "2026" in line else line for line in loop([0, 9])]
    assert [gt.classify(write(tmp_path / "log", *lines)).energy_j for lines in (prefixed, cleared)] == [630, 630]


@pytest.mark.parametrize(
    ("lost", "reason", "kept"),
    [
        (0, "2 rows set aside: the time above it is missing", 6),
        (6, "1 row set aside: a GPU's other line", 7),
        (7, "1 row set aside: a GPU's other line", 7),
    ],
)
def test_a_lost_line_gives_no_gpu_anothers_values_or_time(lost, reason, kept, tmp_path):
    damaged = screen(20)
    del damaged[lost]
    with pytest.warns(gt.TelemetryWarning, match=reason):
        samples = gt.read(write(tmp_path / "log", *loop([0, 10]), *damaged, *screen(30)))
    assert (samples.height, set(samples.select("gpu", "power_w").rows())) == (kept, {(0, 30), (1, 40)})


def test_a_cut_cell_is_not_read(tmp_path):
    text = "\n".join(loop([0, 10]))
    (tmp_path / "log").write_text(text[: text.rindex("0%")])
    with pytest.warns(gt.TelemetryWarning, match="1 row set aside"):
        assert gt.read(tmp_path / "log")["gpu_util"].to_list() == [0.5] * 3


def test_a_table_above_a_csv_log_is_only_its_title(tmp_path):
    log = write(tmp_path / "log", *screen(0), "timestamp, index, power.draw [W]", "2026/01/01 00:00:01.000, 0, 7 W")
    assert gt.read(log).select("time", "power_w").rows() == [(at(1), 7)]


@pytest.mark.parametrize(("prefix", "cause"), [("n1: ", "several nodes"), ("\x1b[3;1H", "recording of a screen")])
def test_what_would_be_misread_is_refused(prefix, cause, tmp_path):
    with pytest.raises(gt.TelemetryError, match=cause):
        gt.read(write(tmp_path / "log", *(prefix + line for line in screen(0))))


@needs_real
def test_other_peoples_tables():
    job = gt.classify(REAL / "wild/smi_tables_2gpu.log.gz")
    assert (job.gpus, job.duration_s, job.power_w_mean, job.hbm_peak_mib) == (2, 30, 33, 872)
