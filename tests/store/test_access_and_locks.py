"""Who may read a store, where it cannot be locked, a disk that is full, and readers that meet a writer."""

import errno
import fcntl
import os
import shutil
import subprocess

import pytest
from helpers import at, run
from scenes import H, give, record, work

import gputelemetry as gt
from gputelemetry.datasets import machine
from gputelemetry.store.ingest import slice_plans


@pytest.fixture(params=[0o022, 0o077])
def umask(request):
    before = os.umask(request.param)
    yield
    os.umask(before)


def modes(folder):
    return {(path.is_dir(), path.stat().st_mode & 0o777, path.stat().st_gid) for path in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize("is_made_before", [False, True])
def test_a_new_store_is_its_owners_alone(is_made_before, umask, tmp_path):
    if is_made_before:
        (tmp_path / "s").mkdir()
    store = give(tmp_path / "s", [work(0, 2 * H)], [record(1, 0, 2 * H)])
    store.prune(before=at(H))
    for folder in (store.path, store.backup(tmp_path / "copy").path):
        assert modes(folder) == {(True, 0o700, os.getegid()), (False, 0o600, os.getegid())}


def test_a_folder_that_was_prepared_for_staff_is_shared_with_them(umask, tmp_path):
    staff = 50 if os.geteuid() == 0 else os.getgroups()[-1]
    for name in ("s", "copy"):
        subprocess.run(["install", "-d", "-m", "750", "-g", str(staff), tmp_path / name], check=True)
    store = give(tmp_path / "s", [work(0, 2 * H)], [record(1, 0, 2 * H)])
    store.prune(before=at(H))
    for folder in (store.path, store.backup(tmp_path / "copy").path):
        assert modes(folder) == {(True, 0o750, staff), (False, 0o640, staff)}


def without_flock(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("code", [errno.ENOLCK, 524])
def test_a_file_system_that_refuses_locks_is_named(code, store, tmp_path, monkeypatch):
    without_flock(monkeypatch, code)
    for target in (store.path, tmp_path / "new"):
        with pytest.raises(gt.TelemetryError, match=rf"(?s)does not lock files.*error {code}.*mounts it directly"):
            give(target, [work(9 * H, 10 * H)])
    assert gt.characterize(store).height == 3


def test_a_lock_file_from_a_disk_that_had_flock(store, monkeypatch):
    without_flock(monkeypatch, errno.ENOSYS)
    with pytest.raises(gt.TelemetryError, match=r"(?s)lock: this file system has no flock.*delete it"):
        give(store.path, [work(9 * H, 10 * H)])
    (store.path / "lock").unlink()
    for hour in (9, 10):
        assert give(store.path, [work(hour * H, hour * H + H)]).summary.rows_kept == 120


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("no file system can be mounted here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with (disk / "filler").open("ab") as filler:
        os.posix_fallocate(filler.fileno(), filler.tell(), shutil.disk_usage(disk).free)


@pytest.mark.parametrize(("slice_rows", "step"), [(10**6, 60), (30_000, 1)])
def test_a_prune_frees_space_on_a_full_disk(slice_rows, step, small_disk, monkeypatch):
    monkeypatch.setattr(slice_plans, "FULL_ROWS", slice_rows)
    samples = work(0, 12 * H, step=step)
    samples = samples.with_columns(power_w=samples["time"].hash() % 10**6 / 3000)
    store = give(small_disk / "s", [samples], [record(1, 0, 12 * H)])
    fill(small_disk)
    said = run("ingest", "--store", store.path, "--method", "paper")
    assert (said.returncode, "as prune can" in said.stderr) == (2, True)
    for hours in (6, 11):
        size = sum(path.stat().st_size for path in store.path.glob("slices/*"))
        assert store.prune(before=at(hours * H)).until == at(hours * H)
        assert sum(path.stat().st_size for path in store.path.glob("slices/*")) < size
        assert (store.verify(), gt.characterize(store)["coverage"].item()) == ([], 1)
        if shutil.disk_usage(small_disk).free:
            fill(small_disk)


@pytest.mark.parametrize("ask", [lambda store: gt.study(store).capacity, gt.gpu_health])
def test_a_reader_that_meets_an_erase_starts_again(ask, store, monkeypatch):
    scan_hours, erased = machine.scan_hours, []

    def erasing(*arguments):
        rows = scan_hours(*arguments)
        erased.append(erased or store.erase(since=at(0), until=at(H)))
        return rows

    monkeypatch.setattr(machine, "scan_hours", erasing)
    monkeypatch.setattr("gputelemetry.api.gpu_health.scan_hours", erasing)
    during = ask(store)
    assert erased[0].samples == 240
    assert during.equals(ask(store))
