"""`gputelemetry collect` as a wrapper, on simulated GPUs."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest
from helpers import COMMAND, T0, run, sacct
from standins.fixtures import (
    calls,
    descendants,
    is_running,
    needs_standins,
    node,
    rows,
    sampler_of,
    wait_for,
    wait_for_rows,
)

import gputelemetry as gt

pytestmark = needs_standins
__all__ = ["node"]
QUICK = ["--interval", "0.05", "--no-verdict"]
# Prints each signal that it gets, until its input ends.
LISTENER = """
import os, signal, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: os.write(1, signal.Signals(number).name.encode() + b"\\n"))
os.write(1, b"ready\\n")
sys.stdin.read()
sys.exit(7)
"""


@contextmanager
def started(trace, *arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*COMMAND, "collect", "-o", str(trace), *QUICK, *arguments]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes, **options) as process:
        try:
            wait_for_rows(trace, 2)
            yield process
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def test_it_passes_on_input_output_and_exit_code_and_ends_with_the_verdict(node, tmp_path):
    node("h100,h100")
    script = 'cat; echo "$0" >&2; sleep 0.3; exit 3'
    result = run("collect", "-o", tmp_path, "--interval", 0.12, "--", "sh", "-c", script, "$(a b);", input="in\n")
    assert (result.returncode, result.stdout) == (3, "in\n")
    assert result.stderr.startswith("$(a b);\n")
    assert "compute-bound" in result.stderr and "2 GPUs (Simulated H100)" in result.stderr


def test_the_command_inherits_all_that_we_did_and_dies_as_in_a_shell(node, tmp_path, monkeypatch):
    node()
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    reader, writer = os.pipe()
    script = f'echo "$OPENBLAS_NUM_THREADS|$PYTHONPATH|$STANDIN_GPUS" > /dev/fd/{writer}'
    result = run(
        *("collect", "-o", tmp_path, *QUICK, "sh", "-c", f"{script}; kill -HUP $$; echo alive; kill -TERM $$"),
        pass_fds=[writer],
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),  # nohup
    )
    os.close(writer)
    with os.fdopen(reader) as pipe:
        assert (pipe.read(), result.stdout, result.returncode) == ("||h100\n", "alive\n", 143)


def test_each_signal_reaches_the_command_once_and_sampling_goes_on(node, tmp_path):
    node()
    with started(tmp_path, "--", sys.executable, "-c", LISTENER) as process:
        assert process.stdout.readline() == "ready\n"
        # A signal for the wrapper alone is passed on in turn, so a repeat of an earlier one would come before it.
        for kill, number in ((os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT), (os.kill, signal.SIGUSR1)):
            kill(process.pid, number)
            assert process.stdout.readline() == f"{number.name}\n"
        wait_for_rows(tmp_path, len(rows(tmp_path)) + 2)
        assert process.communicate()[0] == ""
    assert process.returncode == 7


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_without_a_command_it_runs_until_stopped_and_loses_nothing(node, tmp_path, number):
    node()
    with started(tmp_path) as process:
        os.killpg(process.pid, number)
        assert "The trace is in" in process.communicate()[1]
    [trace] = tmp_path.iterdir()
    assert process.returncode == 0
    assert trace.read_text().splitlines()[-1].startswith("# end ")


def test_after_sigkill_the_trace_reads_and_the_command_lives(node, tmp_path):
    node()
    with started(tmp_path, "--", sys.executable, "-c", LISTENER) as process:
        assert process.stdout.readline() == "ready\n"
        seen, sampler = len(rows(tmp_path)), sampler_of(process.pid)
        [command] = [pid for pid, line in descendants(process.pid).items() if "sys.stdin" in line]
        os.kill(sampler, signal.SIGKILL)
        process.kill()
        process.wait()
        assert is_running(command)
    assert gt.read(tmp_path).height >= seen


def test_the_sampler_ends_when_its_owner_is_killed(node, tmp_path):
    node()
    with started(tmp_path) as process:
        sampler = sampler_of(process.pid)
        process.kill()
        wait_for(lambda: not is_running(sampler))
    assert next(tmp_path.iterdir()).read_text().splitlines()[-1].startswith("# end ")


def test_the_duration_ends_sampling_but_not_the_command(node, tmp_path):
    node()
    assert run("collect", "-o", tmp_path / "alone", *QUICK, "--duration", 0.1).returncode == 0
    with started(tmp_path / "wrapped", "--duration", "0.3", "--", "cat") as process:
        wait_for(lambda: "# end " in next((tmp_path / "wrapped").iterdir()).read_text())
        assert process.communicate("still here")[0] == "still here"
    assert process.returncode == 0


def test_a_crash_of_the_collector_spares_the_command(node, tmp_path):
    node("crashes")
    with started(tmp_path, "--", "sh", "-c", "cat; exit 5") as process:
        assert "sampling process died" in process.stderr.readline()
        assert process.communicate("still here")[0] == "still here"
    assert process.returncode == 5


@pytest.mark.parametrize("room", [0, 1000])
def test_a_full_disk_spares_the_command(node, tmp_path, room):
    node("h100,h100,h100,h100")
    result = run(
        *("collect", "-o", tmp_path, *QUICK, "--", "sh", "-c", "echo done; exit 5"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert (result.returncode, result.stdout) == (5, "done\n")
    assert "lines could not be written" in result.stderr


def test_a_full_disk_under_stderr_does_not_change_the_exit_code(node, tmp_path):
    node("a100")
    with open("/dev/full", "w") as full:  # noqa: PTH123
        command = [*COMMAND, "collect", "-o", tmp_path, *QUICK, "--", "sh", "-c", "exit 5"]
        assert subprocess.run(command, stderr=full, timeout=120).returncode == 5


def test_without_a_gpu_it_exits_2_before_the_command(node, tmp_path):
    node(CUDA_VISIBLE_DEVICES="")
    result = run("collect", "-o", tmp_path / "trace", "--", "sh", "-c", "echo ran")
    assert (result.returncode, result.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert "--all-gpus" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(("flags", "is_started"), [([], False), (["--dcgm"], True)])
def test_dcgm_gives_way_to_a_profiler(node, tmp_path, flags, is_started):
    node("a100", tools=["dcgmi"], STANDIN_CALLS=tmp_path / "calls")
    (tmp_path / "ncu").symlink_to(shutil.which("sleep"))
    result = run("collect", "-o", tmp_path / "trace", *QUICK, *flags, tmp_path / "ncu", 0)
    assert (result.returncode, "dcgmi" in calls(), "lock ncu out" in result.stderr) == (0, is_started, not is_started)


def test_a_misspelt_command_leaves_no_trace(node, tmp_path):
    node()
    result = run("collect", "-o", tmp_path / "trace", "--", "pyhton")
    assert (result.returncode, list(tmp_path.iterdir())) == (127, [])
    assert "no command 'pyhton'" in result.stderr


def test_a_slurm_step_makes_one_job_however_many_tasks_it_has(node, tmp_path):
    node("h100,h100,h100,h100", SLURM_JOB_ID=4711, SLURM_STEP_ID=0, CUDA_VISIBLE_DEVICES="1,3")
    folder = tmp_path / "trace"

    def task(name, number):
        return {"env": os.environ | {"SLURMD_NODENAME": name, "SLURM_LOCALID": str(number)}}

    with started(folder, "cat", **task("n1", 0)) as first, started(folder, "cat", **task("n2", 0)) as second:
        assert run("collect", "-o", folder, "sh", "-c", "exit 4", **task("n1", 1)).returncode == 4
        wait_for(lambda: len({(row["node"], row["gpu"]) for row in rows(folder)}) == 4)
        first.communicate()
        second.communicate()
    assert len(list(folder.iterdir())) == 2
    job = gt.classify(folder)
    assert (job.job_id, job.nodes, job.gpus, job.power_w_mean) == ("4711", 2, 4, 320)
    gt.ingest(folder, tmp_path / "store")
    assert gt.characterize(tmp_path / "store").select("job_id", "gpus").rows() == [("4711", 4)]


def test_two_jobs_in_cgroups_on_one_node_do_not_collide(node, tmp_path):
    for job, cgroup in ((1, "01"), (2, "23")):
        node("h100,h100,h100,h100", SLURM_JOB_ID=job, STANDIN_CGROUP=cgroup, CUDA_VISIBLE_DEVICES="0,1")
        with gt.Collector(tmp_path) as collector:
            wait_for_rows(collector.path, 2)
    held = gt.read(tmp_path).select("job_id", "gpu", "power_w").unique(maintain_order=True)
    assert held.rows() == [("1", 0, 300), ("1", 1, 310), ("2", 2, 320), ("2", 3, 330)]


@pytest.mark.parametrize(("all_gpus", "expected"), [(False, ("exact", 320)), (True, ("ambiguous", None))])
def test_a_trace_says_which_gpus_a_record_on_a_shared_node_had(node, tmp_path, all_gpus, expected):
    node("h100,h100,h100,h100", SLURM_JOB_ID=7, CUDA_VISIBLE_DEVICES="1,3")
    with gt.Collector(all_gpus=all_gpus) as collector:
        since = round(time.time()) - T0
    job = gt.classify(collector, jobs=sacct(tmp_path / "sacct.txt", (7, since - 100, since + 100, "n1", 2)))
    assert (job.attribution, job.power_w_mean) == expected
