"""Who can read what we write."""

import errno
import os
import stat
import struct
import subprocess

import pytest
from helpers import node, run, sacct, together, write

import gputelemetry as gt

OTHER_GROUP = 4242 if os.geteuid() == 0 else next(iter(set(os.getgroups()) - {os.getegid()}), None)
needs_a_group = pytest.mark.skipif(OTHER_GROUP is None, reason="this account is in only one group")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    samples = together(node("n1", count=60, gpu_util=0.9), node("n2", count=60, gpu_util=0.0))
    header, *rows = sacct(folder / "sacct", (1, 0, 600, "n1", 4), (2, 0, 600, "n2", 4)).read_text().splitlines()
    records = write(folder / "sacct", f"{header}|User", f"{rows[0]}|ada", f"{rows[1]}|bob")
    return gt.ingest(samples, folder / "store", jobs=records).path


def test_new_tickets_are_their_owners_alone_and_a_new_report_follows_the_umask(store, tmp_path):
    assert run("report", store, "--tickets", "t", "-o", "r.json", cwd=tmp_path).returncode == 0
    assert [mode(tmp_path / name) for name in ("t", "t/ada.txt", "t/bob.txt", "r.json")] == [0o700, 0o600, 0o600, 0o644]


@pytest.mark.parametrize("folder_mode", [0o700, 0o755, 0o2775, 0o1777])
def test_a_folder_that_is_merely_there_does_not_open_tickets(folder_mode, store, tmp_path):
    tmp_path.chmod(folder_mode)
    assert mode(gt.study(store).save_tickets(tmp_path)["bob"]) == 0o600
    assert mode(tmp_path) == folder_mode


@needs_a_group
@pytest.mark.parametrize("folder_mode", ["750", "2770"])
def test_a_prepared_folder_shares_tickets_with_its_group(folder_mode, store, tmp_path):
    subprocess.run(["install", "-d", "-m", folder_mode, "-g", str(OTHER_GROUP), tmp_path / "t"], check=True)
    os.umask(0o077)
    ticket = gt.study(store).save_tickets(tmp_path / "t")["bob"]
    assert (mode(ticket), ticket.stat().st_gid) == (0o640, OTHER_GROUP)


@needs_a_group
@pytest.mark.parametrize("kept", [0o600, 0o660, 0o444])
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("r.json", ["report", "-o", "r.json"]),
        ("bob.txt", ["report", "--tickets", "."]),
        ("j.parquet", ["characterize", "-o", "j.parquet"]),
        ("g.csv", ["gpus", "-o", "g.csv"]),
    ],
)
def test_a_rewrite_keeps_the_mode_and_the_group(name, command, kept, store, tmp_path):
    path = write(tmp_path / name, "earlier")
    os.chown(path, -1, OTHER_GROUP)
    os.utime(path, (0, 0))
    path.chmod(kept)
    assert run(*command, store, cwd=tmp_path).returncode == 0
    assert (mode(path), path.stat().st_gid) == (kept, OTHER_GROUP)
    assert path.read_bytes() != b"earlier\n"
    assert path.stat().st_mtime > 0
    assert not list(tmp_path.glob(".*"))


def test_a_rewrite_keeps_an_access_list_and_gains_none(store, tmp_path):
    # Linux's form of user::rw-, user:4242:r--, group::---, mask::r--, other::---
    entries = [(1, 6, -1), (2, 4, 4242), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    one_reader = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    listed, plain = write(tmp_path / "listed.json", ""), write(tmp_path / "plain.json", "")
    try:
        os.setxattr(listed, "system.posix_acl_access", one_reader)
        os.setxattr(tmp_path, "system.posix_acl_default", one_reader)
    except (OSError, AttributeError):
        pytest.skip("this disk has no access lists")
    for path in (listed, plain):
        gt.study(store).save(path)
    assert os.getxattr(listed, "system.posix_acl_access") == one_reader
    assert "system.posix_acl_access" not in os.listxattr(plain)


@needs_a_group
def test_a_group_that_cannot_be_kept_is_refused_and_the_cure_works(store, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    path, chgrp = write(tmp_path / "r.json", "earlier"), os.chown
    chgrp(path, -1, OTHER_GROUP)
    path.chmod(0o640)
    monkeypatch.setattr(os, "chown", refuse)
    refused = run("report", store, "-o", path)
    assert (refused.returncode, path.read_text(), [*tmp_path.iterdir()]) == (2, "earlier\n", [path])
    assert f"{path}: this is shared with the group {OTHER_GROUP}" in refused.stderr
    chgrp(path, -1, os.getegid())
    assert (run("report", store, "-o", path).returncode, mode(path)) == (0, 0o640)


def test_one_refused_output_stops_the_other(store, tmp_path):
    write(tmp_path / "file", "")
    (tmp_path / "folder.json").mkdir()
    for report, tickets in (("r.json", "file"), ("folder.json", "t")):
        assert run("report", store, "-o", report, "--tickets", tickets, cwd=tmp_path).returncode == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "folder.json"]
