"""Every change of a store, cut short by a kill or by a full disk, leaves the state before it or the one after."""

import resource
import shutil
import signal
import subprocess
import sys

import pytest
from helpers import PROJECT, all_samples, assert_no_stray_files, assert_same_table, at, node

import gputelemetry as gt
from gputelemetry.store.state.manifest import load_manifest

# Before each step that makes something durable or removes something, it copies the store as a kill would leave it.
# It dies by SIGKILL when all is written but the commit, or else just after the commit.
MORTAL = """
import itertools, os, shutil, signal, sys, warnings
import gputelemetry as gt
from gputelemetry.cli.commands import app
store, dies_after_commit, numbers = sys.argv[1], sys.argv[2] == "after", itertools.count()
def copying(function):
    def wrapped(*arguments, **options):
        if os.path.exists(store + "/manifest.json") and dies_after_commit:
            shutil.copytree(store, f"{store}-{next(numbers)}", ignore=shutil.ignore_patterns("staging"))
        return function(*arguments, **options)
    return wrapped
def fatal(function):
    def wrapped(draft, manifest):
        if b'"generation": 0' in open(draft, "rb").read() or "spare" in str(manifest):
            return function(draft, manifest)
        if dies_after_commit:
            function(draft, manifest)
        os.kill(os.getpid(), signal.SIGKILL)
    return wrapped
os.fsync, os.unlink, os.replace = copying(os.fsync), copying(os.unlink), fatal(os.replace)
app(sys.argv[3:])
"""


@pytest.fixture(params=["first ingest", "ingest", "migration", "migration of format 2", "prune", "erase"])
def change(request, three_hours, tmp_path):
    """A store, a command that changes it, and the same change as a call."""
    store, dump, jobs = tmp_path / "store", three_hours / "dump.csv", three_hours / "sacct.txt"
    if request.param != "first ingest":
        old = {"migration": "format-1", "migration of format 2": "format-2"}.get(request.param)
        shutil.copytree(PROJECT / "tests/stores" / old / "store" if old else three_hours / "store", store)
    if request.param == "ingest":
        node("n2", 2, count=90, start=9030, step=60, gpu_util=0.1).write_csv(dump := tmp_path / "more.csv")
    migration = (["ingest", "--store", store], lambda path: gt.ingest([], path))
    return store, *{
        **dict.fromkeys(("migration", "migration of format 2"), migration),
        "prune": (["prune", store, "--before", at(7200)], lambda path: gt.Store(path).prune(before=at(7200))),
        "erase": (
            ["erase", store, "--since", at(1200), "--until", at(7200)],
            lambda path: gt.Store(path).erase(since=at(1200), until=at(7200)),
        ),
    }.get(
        request.param,
        (["ingest", dump, "--jobs", jobs, "--store", store], lambda path: gt.ingest(dump, path, jobs=jobs)),
    )


def killed(store, when, command):
    code = subprocess.run([sys.executable, "-c", MORTAL, store, when, *map(str, command)], timeout=300).returncode
    assert code == -signal.SIGKILL


def is_whole(path):
    return gt.Store(path).verify() == []


def test_a_kill_leaves_a_whole_state_and_the_change_can_be_made_again(change, tmp_path):
    store, command, call = change
    before = load_manifest(store).generation if store.exists() else 0
    killed(store, "before", command)
    assert load_manifest(store).generation == before and is_whole(store)
    again = shutil.copytree(store, tmp_path / "again")

    killed(store, "after", command)
    assert load_manifest(store).generation == before + 1 and is_whole(store)
    steps = list(tmp_path.glob("store-*"))
    assert len(steps) > 5
    assert all(load_manifest(step).generation == before and is_whole(step) for step in steps)

    call(again)
    assert all_samples(gt.Store(again)).equals(all_samples(gt.Store(store)))
    assert_same_table(gt.characterize(again), gt.characterize(store))
    assert_no_stray_files(again)


def test_a_full_disk_leaves_the_store_as_it_was(change):
    """Files may have 12 kB, which is room for a small slice but not for the history."""
    store, _, call = change
    before = load_manifest(store) if store.exists() else None
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, limits[1]))
    try:
        with pytest.raises(gt.TelemetryError, match="cannot write to the store"):
            call(store)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not store.exists() if before is None else load_manifest(store) == before and is_whole(store)
