"""Records are kept by time: a command touches only what is near it, and batches change no result."""

import random
from pathlib import Path

import polars as pl
import pytest
from helpers import SEEDS, assert_same_table, at, run, write
from polars.testing import assert_frame_equal
from scenes import HEADER, D, H, column, give, record, work

import gputelemetry as gt
from gputelemetry.datasets import store as stored
from gputelemetry.records import batches
from gputelemetry.records.formats import delimited
from gputelemetry.store import records_writer
from gputelemetry.store.history import update
from gputelemetry.store.state.manifest import load_manifest


@pytest.fixture
def tiny_batches(monkeypatch):
    def shrink():
        for module in (batches, delimited, records_writer):
            monkeypatch.setattr(module, "ROWS_PER_BLOCK", 12)
        monkeypatch.setattr(batches, "_ROWS_WORTH_PACKING", 5)
        monkeypatch.setattr(update, "_JOBS_PER_BATCH", 12)
        monkeypatch.setattr(stored, "_ROWS_PER_PART", 12)

    return shrink


def ten_weeks(rng):
    """Jobs of hours to weeks that may overlap, run twice or have no end; and samples with outages."""
    records = []
    for job in range(60):
        start, nodes = rng.randrange(70 * 24) * H + job, rng.choice(["n1", "n2", "n3", "n[1-2]", "unmonitored"])
        length, gpus = rng.choice([1, 5, 30, 400]) * H, rng.choice([1, 2, 2, 2]) * (1 + ("[" in nodes))
        records.append(record(job, start, None if job % 11 == 0 else start + length, nodes, gpus=gpus))
        if job % 13 == 1:
            records[-1] = records[-1].replace("COMPLETED", "REQUEUED")
            records.append(record(job, start + length + 9 * D, start + length + 10 * D, nodes, gpus=gpus))
    weeks = [
        [
            work(week * 7 * D, (week * 7 + rng.choice([3, 7, 7])) * D, name, rng.random(), 1800)
            for name in rng.sample(["n1", "n2", "n3"], 2)
        ]
        for week in range(2, 10)
    ]
    return records, weeks


@pytest.mark.parametrize("seed", SEEDS)
def test_any_order_and_any_batches_give_the_table_of_one_reading(seed, tmp_path, tiny_batches):
    records, weeks = ten_weeks(rng := random.Random(seed))
    whole = give(tmp_path / "whole", [each for week in weeks for each in week], records)
    expected, hours = gt.characterize(whole, recompute=True), whole.gpu_hours().collect()

    tiny_batches()
    rng.shuffle(records)
    steps = [
        ([], records[:40]),
        ([], records[35:50]),
        ([], records[50:]),
        *((weeks[n] + weeks[n + 1], []) for n in range(0, 8, 2)),
    ]
    rng.shuffle(steps)
    for samples, some in steps:
        store = give(tmp_path / "store", samples, some)
    assert_frame_equal(store.jobs(), whole.jobs())
    assert_same_table(gt.characterize(store), expected)
    by_job = (
        each.group_by("job_id", "attempt").agg(pl.sum("busy_hours")).sort("job_id", "attempt")
        for each in (store.gpu_hours().collect(), hours)
    )
    assert_frame_equal(*by_job, rel_tol=1e-5)
    for row in expected.sample(6, seed=seed).iter_slices(1):
        assert_same_table(gt.classify(store, job=row["job_id"][0], attempt=row["attempt"][0]).to_frame(), row)
    assert_same_table(
        gt.characterize(store, since=at(30 * D), until=at(32 * D), recompute=True),
        gt.characterize(store, since=at(30 * D), until=at(32 * D)),
    )

    store.prune(before=at(45 * D), force=True)
    give(store.path, records=[line.replace("|ada|", "|bo|") for line in records])
    assert_same_table(gt.characterize(store), expected.with_columns(user=pl.lit("bo")))


def test_a_long_export_read_in_blocks_is_still_one_export(tmp_path, tiny_batches):
    """The forged record of job 3 lies far from the true one."""
    lines = [record(job, job * H, job * H + 60) for job in range(1, 60)] + [record(3, 3 * H, 3 * H + 60, user="eve")]
    export = write(tmp_path / "export.txt", HEADER, *lines)
    whole = gt.read_jobs(export)
    tiny_batches()
    with pytest.warns(
        gt.TelemetryWarning, match=r"export.txt:4, .*export.txt:61: job '3' is given to 'ada' and to 'eve'"
    ):
        assert_frame_equal(gt.ingest([], tmp_path / "store", jobs=export).jobs(), whole)


@pytest.fixture(scope="module")
def two_years(tmp_path_factory):
    """A job every fifth day, of which one long ago never got its end; and samples of the last."""
    records = [record(f"job-{n}", -5 * n * D, None if n == 100 else -5 * n * D + H) for n in range(146)]
    return give(tmp_path_factory.mktemp("years") / "store", [work(0, H)], records).path


def test_a_record_that_lost_its_end_long_before_any_sample_holds_no_later_time(two_years):
    assert column(two_years, "gpu_hours")["job-100"] <= 2 * 5 * 24


@pytest.mark.parametrize(
    "command",
    [
        lambda store: give(store, [work(H, 2 * H)], [record("new", H, 2 * H)]),
        lambda store: gt.study(store, since=at(0), until=at(D)),
        lambda store: gt.study(store),
        lambda store: gt.classify(store, job="job-0"),
        lambda store: gt.classify(store, job="job-70"),
        lambda store: gt.gpu_health(store),
        lambda store: gt.Store(store).prune(before=at(H)),
    ],
    ids=["ingest", "report of a day", "report", "new job", "old job", "gpus", "prune"],
)
def test_a_command_reads_only_the_files_near_its_time(command, two_years, tmp_path, monkeypatch):
    store, opened, read_bytes = gt.Store(two_years).backup(tmp_path / "store").path, set(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: opened.add(path.name) or read_bytes(path))
    command(store)
    assert 0 < sum(name.startswith(("records-", "jobs-")) for name in opened) <= 12


@pytest.mark.parametrize("suffix", ["parquet", "csv", "json"])
def test_a_table_written_in_parts_is_the_whole_table(suffix, two_years, tmp_path, tiny_batches):
    run("characterize", two_years, "-o", whole := tmp_path / f"whole.{suffix}")
    tiny_batches()
    parts = tmp_path / f"parts.{suffix}"
    assert "146 jobs written" in run("characterize", two_years, "-o", parts).stderr
    if suffix == "parquet":
        assert_frame_equal(pl.read_parquet(parts), gt.characterize(two_years))
    else:
        assert parts.read_text() == whole.read_text()


def test_a_lost_index_and_a_lost_week_of_records_are_made_good(tmp_path):
    records = [record(1, 0, H), record(2, 20 * D, 20 * D + H)]
    store = give(tmp_path / "s", [work(0, H), work(20 * D, 20 * D + H)], records)
    store.prune(before=at(D))
    table, manifest = gt.characterize(store), load_manifest(store.path)
    for file in (manifest.tables["recent_job_ids"], manifest.records[0].file):
        (store.path / file).unlink()
    assert len(store.verify(drop_damaged=True)) == 2
    assert gt.classify(store, job=2).coverage == 1
    assert_same_table(gt.characterize(give(store.path, records=records)), table)


def test_the_cron_lines_left_alone(tmp_path):
    """There is a stray process, a job that loses its end, one that sacct shows running for ever, and a long one."""
    for today in range(0, 16 * D, 2 * D):
        now = today + 2 * D
        records = [record(100 + start // D, start, start + D - H) for start in range(max(today - D, 0), now, D)]
        records += [record(1, 0, None, "n2", running_at=now), record(3, 0, None, "n3", running_at=now)]
        records += [record(2, D - H + 60, None, running_at=D - 600)] * (today == 0)
        records += [record(4, 3 * D, 4 * D, "n3")] * (today in (2 * D, 4 * D))
        samples = [work(today, now, name, step=1800) for name in ("n1", "n2", "n3", "stray")]
        removal = give(tmp_path / "s", samples, records).prune(keep="3d")
        assert removal.held_back is None
        give(tmp_path / "f", samples, records)
    assert removal.until == at(13 * D - H)
    assert_same_table(gt.characterize(tmp_path / "s"), gt.characterize(tmp_path / "f", recompute=True))
