import errno
import shutil
from pathlib import Path

import polars as pl
import pytest
from helpers import all_samples, assert_same_table, at, gpu, node, run, sacct, together, write
from polars.testing import assert_frame_equal

import gputelemetry as gt
from gputelemetry.store import prune
from gputelemetry.store.state.manifest import load_manifest
from gputelemetry.store.state.tables import pack_census


def test_pruned_jobs_keep_their_rows_and_hours(three_hours, pruned, whole_table):
    assert all_samples(pruned)["time"].min() == at(7200)
    assert len(list((pruned.path / "slices").iterdir())) == 1
    assert_same_table(gt.characterize(pruned), whole_table)
    assert_frame_equal(
        pruned.gpu_hours().collect(), gt.Store(three_hours / "store").gpu_hours().collect(), check_row_order=False
    )
    for job in (1, 2):
        assert str(gt.classify(pruned, job=job)) == str(gt.classify(three_hours / "store", job=job))


def test_a_pruned_job_has_a_coarse_page(pruned, tmp_path):
    job = gt.classify(pruned, job=2)
    assert gt.plot.heatmap(job).images[0].get_array().mean() == pytest.approx(75)
    job.save(tmp_path / "job.html")
    assert "pruned" in (tmp_path / "job.html").read_text()


def test_what_needs_pruned_samples_says_so(pruned):
    for call in (
        lambda: pruned.trace(1),
        lambda: gt.classify(pruned, job=1).by("gpu"),
        lambda: gt.classify(pruned, job=1, method="paper"),
        lambda: gt.classify(pruned, job=2, only_gpus=0),
        lambda: gt.characterize(pruned, recompute=True, until=at(3600)),
        lambda: pruned.erase(since=at(0), until=at(9000)),
    ):
        with pytest.raises(gt.TelemetryError, match="were pruned"):
            call()
    with pytest.warns(gt.TelemetryWarning, match="pruned, which leaves out 2 jobs"):
        assert gt.characterize(pruned, recompute=True)["job_id"].to_list() == ["3"]
    with pytest.warns(gt.TelemetryWarning, match="job '2' from before 2026-01-01 02:00 UTC were pruned"):
        assert pruned.trace(2).height == 60
    assert gt.classify(pruned, job=2, start="2026-01-01T02:00:00+00:00").duration_s == 1800


def test_pruned_dumps_are_not_read_in_again(three_hours, pruned, tmp_path):
    assert gt.ingest(three_hours / "dump.csv", pruned).summary.files_unchanged == 1
    summary = gt.ingest(shutil.copy(three_hours / "dump.csv", tmp_path / "copy.csv"), pruned).summary
    assert (summary.rows_set_aside["their time has been pruned"], summary.rows_kept) == (480, 0)
    assert all_samples(pruned).height == 240


def test_records_that_come_after_their_time_was_pruned(pruned, whole_table, tmp_path):
    """One is a few seconds shorter and gets a user, and one is new."""
    records = write(
        tmp_path / "late.txt",
        "JobID|User|Start|End|NodeList|AllocTRES",
        f"1|ada|{at(0).isoformat()}|{at(1790).isoformat()}|n1|gres/gpu=2",
        f"9|ada|{at(3600).isoformat()}|{at(5400).isoformat()}|n1|gres/gpu=2",
    )
    with pytest.warns(gt.TelemetryWarning, match="2 job records, such as '1', came or changed after"):
        gt.ingest([], pruned, jobs=records)
    table = gt.characterize(pruned)
    assert_same_table(table.filter(pl.col("job_id").is_in(["2", "3"])), whole_table[1:])
    assert table.select("duration_s", "activity_mean", "coverage").row(0) == pytest.approx((1790, 0.9, 1))
    assert table.select(pl.sum_horizontal("^hours_.*$"))[0].item() == pytest.approx(2 * 1790 / 3600)
    assert table["user"].to_list() == ["ada", None, "ada", None]
    late = gt.classify(pruned, job=9)
    assert (late.gpu_hours, late.activity_mean, late.findings) == (1, None, [])
    assert "pruned" in late.bound_reason


@pytest.fixture(scope="module")
def crossing(tmp_path_factory):
    """Of three hours at 100 W, the last is left."""
    folder = tmp_path_factory.mktemp("crossing")
    samples = gpu(count=180, step=60, gpu_util=0.5, power_w=100)
    store = gt.ingest(samples, folder / "store", jobs=sacct(folder / "sacct.txt", (1, 0, 10800, "n1", 1)))
    store.prune(before=at(7200))
    return store.path


@pytest.mark.parametrize(
    ("start", "end", "coverage", "energy_j"),
    [(0, 3600, 0, None), (3600, 10800, 0.5, 354_000), (7200, 10800, 1, 354_000), (30, 10800, 1, 1_074_000)],
)
def test_a_crossing_job_that_is_moved_does_not_keep_the_samples_of_other_times(
    start, end, coverage, energy_j, crossing, tmp_path
):
    store = shutil.copytree(crossing, tmp_path / "store")
    with pytest.warns(gt.TelemetryWarning, match="1 job record, such as '1', came or changed after"):
        gt.ingest([], store, jobs=sacct(tmp_path / "sacct.txt", (1, start, end, "n1", 1)))
    row = gt.characterize(store).select("duration_s", "coverage", "energy_j").row(0)
    assert row == (end - start, pytest.approx(coverage, abs=0.005), energy_j)


def test_labelled_jobs_outlive_their_labels_and_meet_their_records(tmp_path):
    day = 86_400
    samples = [node(gpus=1, count=30, start=n * day, gpu_util=0.5, job_id=str(n + 7)) for n in range(3)]
    store = gt.ingest(together(*samples), tmp_path / "store")
    table = gt.characterize(store)
    store.prune(keep="1h")
    assert_same_table(gt.characterize(store), table)
    assert_same_table(gt.classify(store, job=7).to_frame(), table[0])

    records = [(n + 7, n * day - 2, n * day + 300, "n1", 1) for n in range(3)]
    gt.ingest([], store, jobs=sacct(tmp_path / "sacct.txt", *records))
    assert gt.characterize(store).select("job_id", "activity_mean").rows() == [("7", 0.5), ("8", 0.5), ("9", 0.5)]


def test_a_running_job_stays_whole_when_all_is_pruned(tmp_path):
    samples = gpu(step=60, gpu_util=[0.2] * 60 + [0.8] * 60, power_w=100)
    store = gt.ingest(samples[:60], tmp_path / "store", jobs=sacct(tmp_path / "sacct.txt", (1, 0, None, "n1", 1)))
    assert store.prune(keep="0h", force=True).until is None and store.prune(before=at(9000), force=True).until == at(
        3600
    )
    assert gt.characterize(store).select("duration_s", "activity_mean").row(0) == pytest.approx((3600, 0.2))
    gt.ingest(samples[60:], store)
    assert gt.characterize(store).select("duration_s", "activity_mean", "energy_j").row(0) == pytest.approx(
        (7200, 0.5, 100 * 7140)
    )


def test_the_commands_say_what_goes_and_a_dry_run_changes_nothing(store):
    before = load_manifest(store.path)
    said = run("prune", store.path, "--keep", "90min", "--dry-run").stdout
    assert said.startswith("Would prune 240 samples") and "from 2026-01-01 00:00 to before 2026-01-01 01:00 UTC" in said
    said = run("erase", store.path, "--since", at(0), "--until", at(600), "--node", "n[1]", "--dry-run").stdout
    assert said.startswith("Would erase 20 samples") and "00:00 to before 2026-01-01 00:10 UTC, on n[1]" in said
    assert store.prune(keep="30d").samples == store.erase(since=at(-600), until=at(0)).samples == 0
    assert load_manifest(store.path) == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: store.prune(), "one of --keep and --before"),
        (lambda store: store.prune(keep="1d", before="2026-01-01"), "one of --keep and --before"),
        (lambda store: store.prune(keep="30"), "with its unit"),
        (lambda store: store.prune(keep="-1d"), "with its unit"),
        (lambda store: store.prune(keep="6m"), "6mo for months, or 6min for minutes"),
        (lambda store: store.prune(keep="6 M"), "ambiguous"),
        (lambda store: store.prune(before="now-6m"), "now-6mo for months"),
        (lambda store: store.erase(since="6m", until="now"), "ambiguous"),
        (lambda store: store.prune(before="2062-03-01"), "in the future"),
        (lambda store: store.prune(before="2926030101"), "in the future: 2062"),
        (lambda store: store.prune(before="soon"), "--before is 'soon'"),
        (lambda store: store.erase(since=at(60), until=at(0)), "not after"),
        (lambda store: store.erase(since=at(0), until=at(60), nodes="n3"), "no node 'n3'"),
        (lambda store: store.erase(since=at(0), until=at(60), nodes="n[1"), "malformed"),
        (lambda store: store.erase(since=at(0), until=at(60), nodes=[]), "no node is named"),
    ],
)
def test_bad_arguments_remove_nothing(call, message, store):
    with pytest.raises(gt.TelemetryError, match=message):
        call(store)
    assert load_manifest(store.path).generation == 1


def test_samples_in_the_wrong_zone_can_be_erased_and_given_again(tmp_path):
    rows = [f"2026-01-01 01:{minute:02}:00,n1.example.org,0,0.5" for minute in range(30)]
    dump = write(tmp_path / "dump.csv", "time,node,gpu,gpu_util", *rows)
    store = gt.ingest(dump, tmp_path / "store", tz="UTC", jobs=sacct(tmp_path / "sacct.txt", (1, 0, 1800, "n1", 1)))
    assert store.erase(since=at(3600), until=at(7200)).samples == 30
    assert store.gpu_hours().collect().is_empty() and not any((store.path / "slices").iterdir())
    gt.ingest(dump, store, tz="Europe/Oslo")
    assert gt.characterize(store).select("coverage", "activity_mean").row(0) == (1, 0.5)


def test_erasing_part_of_a_node_gives_the_store_that_never_had_it(three_hours, store, tmp_path):
    assert store.erase(since=at(1200), until=at(7200), nodes="n2").samples == 200
    goes = pl.col("time").is_between(at(1200), at(7200), closed="left") & (pl.col("node") == "n2")
    other = gt.ingest(
        gt.read(three_hours / "dump.csv").filter(~goes), tmp_path / "other", jobs=three_hours / "sacct.txt"
    )
    assert_same_table(gt.characterize(store), gt.characterize(other))
    assert_frame_equal(*(each.gpu_hours().sort("node", "gpu", "start").collect() for each in (store, other)))


def test_a_store_that_is_one_job_stays_whole_under_another_name(tmp_path):
    samples = gpu(step=600, gpu_util=[0.2] * 12 + [0.8] * 12)
    gt.ingest(samples[:12], tmp_path / "first").prune(before=at(3600), force=True)
    store = gt.ingest(samples[12:], (tmp_path / "first").rename(tmp_path / "second"))
    assert gt.characterize(store).select("job_id", "activity_mean").rows() == [("first", pytest.approx(0.5))]


def test_samples_stay_while_the_history_made_of_them_is_damaged(store):
    hours = store.gpu_hours().collect()
    (store.path / load_manifest(store.path).history.gpu_hours[0].file).write_bytes(b"")
    with pytest.raises(gt.TelemetryError, match="rebuilds the history"):
        store.prune(before=at(7200))
    store.verify(drop_damaged=True)
    assert_frame_equal(store.gpu_hours().collect(), hours)


def test_a_file_that_may_not_be_read_is_not_dropped_as_damaged(pruned, monkeypatch):
    before, read_bytes = load_manifest(pruned.path), Path.read_bytes

    def as_another_user(path):
        if path.name.startswith("jobs"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", as_another_user)
    with pytest.raises(gt.TelemetryError, match=r"(?s)history/jobs.*Check the store's permissions"):
        pruned.verify(drop_damaged=True)
    assert load_manifest(pruned.path) == before


def test_a_pruned_census_that_lacks_a_later_table_keeps_the_others(tmp_path, monkeypatch):
    samples = gpu(step=60, gpu_util=[0.2] * 60 + [0.8] * 120, job_id=7)
    store = gt.ingest(samples[:120], tmp_path / "store")
    with monkeypatch.context() as older:
        older.setattr(prune, "pack_census", lambda census: pack_census(census).drop("work"))
        store.prune(before=at(3600))
    gt.ingest(samples[120:], store)
    assert gt.characterize(store).select("duration_s", "activity_mean").row(0) == pytest.approx((10800, 0.6))
