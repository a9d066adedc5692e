"""Full disks, rival writers, damage and kills from outside, with real processes."""

import random
import resource
import shutil
import subprocess
import sys
import time

import pytest
from filelock import FileLock
from helpers import COMMAND, all_samples, assert_no_stray_files, assert_same_table, gpu, node, run

import gputelemetry as gt
from gputelemetry.store import lock
from gputelemetry.store.state import snapshot


@pytest.fixture
def half_full(simulated, tmp_path):
    """A store with every other row of the first two hours, so that the next ingest both rewrites and adds."""
    samples = gt.read(sorted((simulated / "ldms").iterdir())[:2]).gather_every(2)
    return gt.ingest(samples, tmp_path / "half")


def finish(simulated, folder):
    store = gt.ingest(simulated / "ldms", folder, jobs=simulated / "sacct.txt")
    assert all_samples(store).equals(all_samples(gt.Store(simulated / "store")))
    assert_same_table(gt.characterize(store), gt.characterize(simulated / "store"))
    assert_no_stray_files(store.path)


def state(folder):
    store = gt.Store(folder)
    return all_samples(store).height, store.jobs().height


def test_kills_from_outside_at_random_moments(simulated, half_full):
    allowed, rng = {state(half_full), state(simulated / "store")}, random.Random(0)
    command = [*COMMAND, "ingest", simulated / "ldms", "--jobs", simulated / "sacct.txt", "--store", half_full.path]
    for _ in range(3):
        shutil.rmtree(half_full.path / "staging", ignore_errors=True)
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as writer:
            while writer.poll() is None and not (half_full.path / "staging").exists():
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 1))
            writer.kill()
        assert state(half_full) in allowed
    finish(simulated, half_full.path)


@pytest.mark.parametrize("room", [100, 300_000])
def test_a_disk_that_refuses_more(room, simulated, half_full):
    before = state(half_full)
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))  # noqa: E731
    result = run("ingest", simulated / "ldms", "--store", half_full.path, preexec_fn=limit)
    assert result.returncode == 2
    assert "cannot write to the store" in result.stderr and "Traceback" not in result.stderr
    assert state(half_full) == before
    finish(simulated, half_full.path)


def test_a_second_writer_is_refused_or_waits(simulated, half_full):
    arguments = ["ingest", simulated / "ldms", "--jobs", simulated / "sacct.txt", "--store", half_full.path]
    with FileLock(half_full.path / "lock"):
        refused = run(*arguments)
        patient = subprocess.Popen([*COMMAND, *arguments, "--wait", "100"], stderr=subprocess.DEVNULL)
        with pytest.raises(subprocess.TimeoutExpired):
            patient.wait(2)
    assert (refused.returncode, "another ingest is writing" in refused.stderr) == (2, True)
    assert patient.wait(100) == 0
    assert state(half_full) == state(simulated / "store")


def test_a_writer_that_the_lock_did_not_stop_loses_cleanly(tmp_path, monkeypatch):
    """As on Lustre with localflock, where each node has locks of its own."""
    store = gt.ingest(gpu(count=1, power_w=1), tmp_path / "store")
    monkeypatch.setattr(lock, "FileLock", lambda path, timeout: FileLock(tmp_path / str(random.random())))

    def interrupted():
        yield gpu(node="loser", count=1, power_w=1)
        gt.ingest(gpu(node="winner", count=1, power_w=1), store)

    with pytest.raises(gt.TelemetryError, match="another ingest changed the store"):
        gt.ingest(interrupted(), store)
    assert all_samples(store)["node"].to_list() == ["n1", "winner"]


def test_readers_see_whole_states_while_a_writer_commits(tmp_path):
    """Each commit adds one node to all three slices, so a whole state has 12 rows for each node."""
    store = gt.ingest(gpu(count=12, step=900, power_w=1), tmp_path / "store")
    script = (
        "import sys, gputelemetry as gt, polars as pl\n"
        "rows = gt.Store(sys.argv[1]).scan().collect()\n"
        "for n in range(8): gt.ingest(rows.with_columns(node=pl.lit(f'm{n}')), sys.argv[1])"
    )
    with subprocess.Popen([sys.executable, "-c", script, store.path]) as writer:
        while writer.poll() is None:
            rows, nodes = store.sql("select count(*), count(distinct node) from samples").row(0)
            assert rows == 12 * nodes
            assert gt.characterize(store)["power_w_mean"].to_list() == [1]
    assert (writer.returncode, all_samples(store).height) == (0, 12 * 9)


def test_a_slow_reader_starts_again_on_the_newer_state(tmp_path):
    store = gt.ingest(node(count=3, power_w=1), tmp_path / "store")

    def slow(state):
        if state.manifest.generation == 1:
            for name in ("a", "b", "c"):
                gt.ingest(node(name, count=3, power_w=1), store)
        return sum(frame.height for part in state.slices for frame in part.frames())

    assert snapshot.on_whole_state(store.path, slow) == 48


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-99]),
    "flipped": flip_a_byte,
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_slice_is_named_and_can_be_refilled(kind, simulated, tmp_path):
    store = gt.ingest(simulated / "ldms", tmp_path / "store", jobs=simulated / "sacct.txt", slice_seconds=3000)
    victim = sorted((store.path / "slices").iterdir())[1]
    DAMAGE[kind](victim)
    calls = [
        lambda: gt.characterize(store, recompute=True),
        lambda: store.sql("select sum(columns(* exclude (time, node, job_id, gpu_model, gpu_uuid))) from samples"),
        store.scan,
    ]
    for call in calls:
        with pytest.raises(gt.TelemetryError, match=victim.name):
            call()
    checked = run("verify", store.path)
    assert (checked.returncode, victim.name in checked.stdout) == (2, True)

    assert len(store.verify(drop_damaged=True)) == 1
    assert all_samples(gt.ingest(simulated / "ldms", store)).equals(all_samples(gt.Store(simulated / "store")))
    assert_same_table(gt.characterize(store), gt.characterize(simulated / "store"))
