"""A backup is whole whatever happens meanwhile, and every cure that speaks of one works."""

import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import PROJECT, all_samples, assert_same_table, at, run
from scenes import H, give, record, work

import gputelemetry as gt
from gputelemetry.store import backup
from gputelemetry.store.cleanup import files_in
from gputelemetry.store.state.manifest import load_manifest


def assert_same_store(one, other):
    assert gt.Store(one).verify() == []
    assert all_samples(gt.Store(one)).equals(all_samples(gt.Store(other)))
    assert_same_table(gt.characterize(one), gt.characterize(other))


def test_a_backup_is_a_store_and_copies_only_what_is_new(pruned, tmp_path):
    copy = tmp_path / "copy"
    first = pruned.backup(copy)
    assert first.copied == first.files == len(files_in(copy))
    assert run("backup", pruned.path, copy).stdout.startswith("Copied and checked 0 of")
    give(pruned.path, [work(100 * H, 101 * H)])
    assert 0 < pruned.backup(copy).copied < len(files_in(copy))
    assert files_in(copy) == load_manifest(pruned.path).files
    assert_same_store(copy, pruned)
    assert copy.stat().st_mode & 0o777 == 0o700


def test_restoring_is_using_the_copy(pruned, tmp_path):
    copy = pruned.backup(tmp_path / "copy").path
    shutil.rmtree(pruned.path)
    shutil.copytree(copy, pruned.path)
    give(pruned.path, [work(3 * H, 4 * H)])
    pruned.backup(copy)
    assert_same_store(copy, pruned)


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_an_older_format_is_copied_as_it_is_and_its_backup_goes_on_after_the_upgrade(fixture, tmp_path):
    store = gt.Store(shutil.copytree(PROJECT / "tests/stores" / fixture / "store", tmp_path / "store"))
    copy = store.backup(tmp_path / "copy").path
    assert (copy / "manifest.json").read_bytes() == (store.path / "manifest.json").read_bytes()
    gt.ingest([], store).backup(copy)
    assert_same_store(copy, store)


def test_it_overwrites_nothing_but_its_own_earlier_backup(store, three_hours, tmp_path):
    copy, used = store.backup(tmp_path / "copy").path, store.backup(tmp_path / "used").path
    give(used, [work(9 * H, 10 * H)])
    old = shutil.copytree(store.path, tmp_path / "old")
    give(store.path, [work(5 * H, 6 * H)]).backup(copy)
    other = give(tmp_path / "other", [work(0, H)]).path
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for source, target, cause in (
        (copy, store.path, "a store of its own"),
        (store.path, used, "a store of its own"),
        (other, copy, "another store"),
        (old, copy, "newer than the store"),
        (store.path, store.path / "inner", "inside its store"),
        (store.path, three_hours, "not an empty folder"),
        (store.path, three_hours / "dump.csv", "not an empty folder"),
    ):
        said = run("backup", source, target)
        assert (said.returncode, cause in said.stderr) == (2, True), said.stderr
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_damage_is_never_copied_and_a_damaged_copy_is_mended(store, tmp_path):
    copy = store.backup(tmp_path / "copy").path
    (copy / load_manifest(copy).slices[0].file).write_bytes(b"")
    assert store.backup(copy).copied == 1
    table = gt.characterize(store)
    give(store.path, [work(100 * H, 101 * H)])
    (victim := store.path / load_manifest(store.path).slices[-1].file).write_bytes(b"x" * victim.stat().st_size)
    with pytest.raises(gt.TelemetryError, match=str(victim)):
        store.backup(copy)
    assert gt.Store(copy).verify() == []
    assert_same_table(gt.characterize(copy), table)


def test_an_interrupted_first_backup_is_no_store_and_goes_on(store, tmp_path, monkeypatch):
    def interrupt(stage, done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        backup.back_up(store.path, tmp_path / "copy", 0, interrupt)
    with pytest.raises(gt.TelemetryError, match="not a store"):
        gt.Store(tmp_path / "copy")
    result = store.backup(tmp_path / "copy")
    assert result.copied == result.files - 3


def test_a_prune_in_the_middle_of_a_backup(store, tmp_path):
    def prune_once(stage, done, total):
        if done == 2 and load_manifest(store.path).pruned_before is None:
            store.prune(before=at(2 * H))

    backup.back_up(store.path, tmp_path / "copy", 0, prune_once)
    assert load_manifest(tmp_path / "copy").pruned_before is not None
    assert_same_store(tmp_path / "copy", store)


WRITER = """
import sys, warnings, pathlib
sys.path[:0] = sys.argv[2:]
from scenes import *
warnings.simplefilter("ignore")
for n in range(1, 9):
    give(pathlib.Path(sys.argv[1]), [work(n * H, n * H + H)], [record(n + 1, n * H, n * H + H)]).prune(keep="1h")
"""


def test_backups_during_ingests_and_prunes_always_verify(tmp_path):
    store, seen = give(tmp_path / "store", [work(0, H)], [record(1, 0, H)]), set()
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, store.path, PROJECT / "tests", PROJECT / "tests/store"]
    ) as writer:
        while writer.poll() is None:
            copy = gt.Store(store.backup(tmp_path / "copy").path)
            assert copy.verify() == []
            jobs = gt.characterize(copy)
            assert jobs["coverage"].to_list() == [1] * jobs.height
            seen.add(jobs.height)
    assert (writer.returncode, len(seen) > 2) == (0, True)


@pytest.mark.parametrize("mishap", ["old", "old with all its files", "garbled", "deleted", "lacks a slice"])
def test_the_cure_for_a_bad_manifest_works_and_nothing_is_deleted_before(mishap, store, tmp_path):
    manifest, old = store.path / "manifest.json", store.backup(tmp_path / "old").path
    give(store.path, [work(100 * H, 101 * H)], [record(4, 100 * H, 101 * H)]).prune(before=at(H))
    whole, text = store.backup(tmp_path / "whole").path, manifest.read_text()
    {
        "old": lambda: shutil.copy(old / "manifest.json", manifest),
        "old with all its files": lambda: shutil.copytree(old, store.path, dirs_exist_ok=True),
        "garbled": lambda: manifest.write_text(text[:-20]),
        "deleted": manifest.unlink,
        "lacks a slice": lambda: manifest.write_text(text.replace('"slices": [', '"slices": [], "retired": [', 1)),
    }[mishap]()
    files = files_in(store.path)
    for command in (["ingest", "--store"], ["prune", "--keep", "1h"], ["verify", "--drop-damaged"]):
        said = run(*command, store.path)
        assert (said.returncode, files_in(store.path)) == (2, files)
    subprocess.run(shlex.split(said.stderr.partition("in its place: ")[2]), check=True)
    assert_same_store(gt.ingest([], store), whole)


def test_the_cure_for_a_store_without_any_whole_manifest_works(store, tmp_path):
    copy = store.backup(tmp_path / "copy").path
    whole = give(store.path, [work(3 * H, 4 * H)]).backup(tmp_path / "whole").path
    for path in store.path.rglob("manifest*.json"):
        path.write_text("{")
    assert "Move this folder away, copy a whole backup to its place" in run("verify", store.path).stderr
    shutil.copytree(copy, store.path.rename(tmp_path / "away").with_name("store"))
    assert_same_store(give(store.path, [work(3 * H, 4 * H)]), whole)


def test_the_cure_for_a_damaged_file_works(pruned, tmp_path):
    copy = pruned.backup(tmp_path / "copy").path
    for file in sorted(load_manifest(copy).files):
        (pruned.path / file).unlink()
        files = files_in(pruned.path)
        with pytest.raises(gt.TelemetryError, match=f"(?s){file}.*Copy it back from a backup"):
            gt.ingest([], pruned)
        assert files_in(pruned.path) == files
        shutil.copy(copy / file, pruned.path / file)
    assert_same_store(gt.ingest([], pruned), copy)


def test_an_older_format_cannot_prove_its_manifest_new_so_unknown_files_are_set_aside(tmp_path):
    store = shutil.copytree(PROJECT / "tests/stores/format-2/store", tmp_path / "store")
    (store / "slices/20260401T000000-newer.parquet").write_bytes(b"rows")
    assert "unclaimed" in run("ingest", "--store", store).stderr
    assert (store / "unclaimed/slices/20260401T000000-newer.parquet").read_bytes() == b"rows"
