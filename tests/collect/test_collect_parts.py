"""The collector's decisions that need no driver: when to sample, which GPUs, and what to do without a disk."""

import errno
import os

import pytest
from helpers import T0

import gputelemetry as gt
from gputelemetry.collect import trace_file
from gputelemetry.collect.cards import Card, Instance
from gputelemetry.collect.request import why_dcgm_is_off
from gputelemetry.collect.sampler import Schedule
from gputelemetry.collect.selection import by_node_index, cards_of_job
from gputelemetry.readers.trace_format import Remark, label_cells, row


def ticks(costs):
    """Give the start times of samples that take `costs` seconds, at 1 Hz, if every sleep is 10 ms too long."""
    now, times = [100.0], []

    def is_stopped_within(seconds):
        now[0] += seconds + 0.01 if len(times) < len(costs) else 0
        return len(times) >= len(costs)

    schedule = Schedule(100.0, 1.0, is_stopped_within, lambda: now[0])
    for time, cost in zip(schedule, [*costs, 0], strict=False):
        times.append(time - 100)
        now[0] += cost
    return times, schedule.missed


def test_a_day_of_slow_samples_does_not_drift():
    times, missed = ticks([0.3] * 86_400)
    assert (times[-2], times[-1], missed) == (pytest.approx(86_399.01), pytest.approx(86_399.31), 0)


def test_ticks_that_are_overrun_are_counted_and_not_made_up():
    assert ticks([0, 3.7, 0, 0]) == (pytest.approx([0, 1.01, 5.01, 6.01]), 3)


def cards(*minors, models="aaaa"):
    return [
        Card(None, index, models[index], f"GPU-{minor}abc-def", f"00000000:{0x3A + minor:X}:00.0", minor)
        for index, minor in enumerate(minors)
    ]


def test_the_node_wide_index_is_the_place_on_the_pci_bus(tmp_path):
    for name in ("0000:07:00.0", "0000:3a:00.0", "0000:3b:00.0", "0001:01:00.0", "bind"):
        (tmp_path / name).touch()
    assert list(by_node_index(cards(0, 1), 2, {"SLURM_JOB_GPUS": "5,6"}, tmp_path)) == [1, 2]


@pytest.mark.parametrize(
    ("minors", "environment", "expected"),
    [
        ((1, 0), {}, [0, 1]),
        ((1, 0), {"SLURM_STEP_GPUS": "2,3", "SLURM_JOB_GPUS": "0,1,2,3"}, [2, 3]),
        ((3,), {"SLURM_STEP_GPUS": "0,1,2,3"}, [3]),
        ((0, 1, 2, 3), {"SLURM_JOB_GPUS": "2"}, [0, 1, 2, 3]),
    ],
)
def test_without_sysfs_it_comes_from_slurm_or_the_device_files(tmp_path, minors, environment, expected):
    assert list(by_node_index(cards(*minors), len(minors), environment, tmp_path)) == expected


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, [4, 5, 6, 7]),
        ({"SLURM_JOB_GPUS": "5,6"}, [5, 6]),
        ({"CUDA_VISIBLE_DEVICES": "2, 0"}, [4, 6]),
        ({"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [4, 5, 6, 7]),
        ({"CUDA_VISIBLE_DEVICES": "1,-1,2"}, [5]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-6abc-def,GPU-5a"}, [5, 6]),
        ({"CUDA_VISIBLE_DEVICES": "MIG-77"}, [7]),
        ({"CUDA_VISIBLE_DEVICES": "MIG-GPU-7abc-def/1/0"}, [7]),
    ],
)
def test_the_jobs_gpus(environment, expected):
    node = dict(enumerate(cards(4, 5, 6), 4))
    node[7] = Card(None, 3, "a", "GPU-7abc-def", None, 7, (Instance(None, "MIG-77", 1, 3),))
    assert list(cards_of_job(node, environment, lambda note: None)) == expected


@pytest.mark.parametrize("listed", ["", "-1", "NoDevFiles", "9", "GPU-"])
def test_a_job_without_gpus_is_told_so(listed):
    with pytest.raises(gt.TelemetryError, match="names none of the 2"):
        cards_of_job(dict(enumerate(cards(0, 1))), {"CUDA_VISIBLE_DEVICES": listed}, print)


def test_indices_among_different_models_come_with_a_warning():
    notes = []
    cards_of_job(dict(enumerate(cards(0, 1, models="ab"))), {"CUDA_VISIBLE_DEVICES": "0"}, notes.append)
    assert "CUDA_DEVICE_ORDER" in notes[0]


@pytest.mark.parametrize(
    ("command", "profiler"),
    [
        (["nsys", "profile", "python", "train.py"], "nsys"),
        (["mpirun", "-n", "4", "/opt/cuda/bin/ncu", "./a.out"], "ncu"),
        (["sh", "-c", "module load cuda;nvprof ./a.out"], "nvprof"),
        (["python", "train.py", "--profiler", "nsys"], None),
        (["./ncurses-demo", "ncu.log"], None),
    ],
)
def test_a_profiler_is_known_behind_a_launcher(command, profiler):
    reason = why_dcgm_is_off(None, command)
    assert f"lock {profiler} out" in reason if profiler else reason is None
    assert (why_dcgm_is_off(True, command), why_dcgm_is_off(False, command)) == (None, "DCGM was turned off")


def test_a_profiler_is_known_when_it_runs_us(monkeypatch):
    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    assert "lock nsys out" in why_dcgm_is_off(None)


@pytest.mark.parametrize("name", ["trace", "run.csv"])
def test_starting_again_never_overwrites(tmp_path, name):
    notes = []
    first = trace_file.TraceFile(tmp_path / name, "n1", None, notes.append)
    first.close(Remark("end", T0, "n1"))
    content = first.path.read_bytes()
    second = trace_file.TraceFile(tmp_path / name, "n1", None, notes.append)
    second.close(Remark("end", T0 + 1, "n1"))
    assert second.path != first.path and first.path.read_bytes() == content
    assert len(notes) == 1 and "is kept" in notes[0]


def test_a_long_full_disk_keeps_memory_flat_and_counts_what_is_lost(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(trace_file, "_BACKLOG_BYTES", 1000)
    trace = trace_file.TraceFile(tmp_path, "n1", None, lambda note: None)
    with monkeypatch.context() as full:
        full.setattr(os, "write", refuse)
        for second in range(500):
            trace.write(row(T0 + second, label_cells("n1", 0, None, None, None), {"power_w": 100}))
    trace.write(row(T0 + 500, label_cells("n1", 0, None, None, None), {"power_w": 7}))
    lost = trace.close(Remark("end", T0 + 501, "n1"))
    with pytest.warns(gt.TelemetryWarning, match=f"{lost} lines of n1's trace were lost"):
        samples = gt.read(tmp_path)
    assert (samples.height + lost, samples["power_w"][-1]) == (501, 7)
    assert samples.height < 25


@pytest.mark.parametrize("text", ["=1+1", "a,=cmd()", 'a;"b"\t|', "50% é\r\n# end", " ends, ", "a, b"])
def test_a_remark_stays_text_on_one_line(text):
    line = Remark("mark", T0, "n1", text).line()
    assert Remark.parse(line) == ("mark", T0, "n1", text)
    assert len(line.splitlines()) == 1
    assert not any(cell.strip().startswith(("=", '"')) for mark in ",;\t" for cell in line.split(mark))
