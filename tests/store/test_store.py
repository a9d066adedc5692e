"""Adding to a store again and again, and reading it."""

import json
import shutil

import polars as pl
import pytest
from helpers import (
    LDMS_HEADER,
    PROJECT,
    T0,
    all_samples,
    assert_nearly_same_table,
    assert_same_table,
    gpu,
    ldms_rows,
    node,
    write,
)
from polars.testing import assert_frame_equal

import gputelemetry as gt
from gputelemetry.store.ingest import slice_merge, sorter


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "lock"}


def test_the_same_files_again_change_nothing(simulated, tmp_path):
    store = shutil.copytree(simulated / "store", tmp_path / "store")
    before = contents(store)
    summary = gt.ingest(simulated / "ldms", store, jobs=simulated / "sacct.txt").summary
    assert (summary.files_unchanged, summary.rows_read) == (4, 0)
    assert contents(store) == before


@pytest.mark.parametrize("slice_rows", [7, 30, 100])
def test_a_renamed_file_adds_nothing(slice_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(slice_merge, "SLICE_ROWS", slice_rows)
    dump = write(tmp_path / "dcgm", LDMS_HEADER, *ldms_rows(range(0, 100, 10)))
    before = contents(gt.ingest(dump, tmp_path / "store").path / "slices")
    summary = gt.ingest(dump.rename(tmp_path / "dcgm.1"), tmp_path / "store").summary
    assert (summary.rows_kept, summary.rows_merged, summary.conflicts) == (0, 20, 0)
    assert contents(tmp_path / "store/slices") == before


@pytest.mark.parametrize("form", ["csv", "json"])
def test_a_growing_file_adds_only_its_new_rows(form, tmp_path):
    other = [
        "#Time,Time_usec,ProducerName,gpu_id,sm_active",
        *(f"{T0 + t}.000000,0,n1,0,1.25e-05" for t in range(60, 120, 10)),
    ]
    lines = [LDMS_HEADER, *ldms_rows(range(0, 60, 10)), *other]
    if form == "json":
        lines = [json.dumps({"timestamp": T0 + t, "producer": "n1", "gpu_id": 0, "sm_active": 0.5}) for t in range(20)]
    whole, dump, read = "\n".join([*lines, ""]).encode(), tmp_path / "dcgm", 0
    sizes = [*range(200, len(whole), 131), len(whole) - 5, len(whole)]
    for size in sorted(sizes):
        dump.write_bytes(whole[:size])
        read += gt.ingest(dump, tmp_path / "store").summary.rows_read
    assert_frame_equal(all_samples(gt.Store(tmp_path / "store")), gt.read(dump))
    assert read <= len(lines) + len(sizes)  # only a cut line is read twice


def test_a_replaced_file_is_read_from_its_start(tmp_path):
    gt.ingest(write(tmp_path / "dcgm", LDMS_HEADER, *ldms_rows([0])), tmp_path / "store")
    store = gt.ingest(write(tmp_path / "dcgm", LDMS_HEADER, *ldms_rows([10, 20])), tmp_path / "store")
    assert all_samples(store).height == 6


@pytest.mark.parametrize("at_once", [True, False])
def test_a_file_per_node_does_not_pile_up_files(at_once, tmp_path, monkeypatch):
    monkeypatch.setattr(sorter, "BUFFER_ROWS", 2000)
    rows = (ldms_rows(range(0, 7200, 10), [f"n{n}"]) for n in range(10))
    dumps = [write(tmp_path / f"dumps/{n}", LDMS_HEADER, *own) for n, own in enumerate(rows)]
    for some in [dumps] if at_once else dumps:
        store = gt.ingest(some, tmp_path / "store")
    assert_frame_equal(all_samples(store), gt.read(dumps))
    # One for both hours, and the files that the last two commits replaced.
    assert len(list((store.path / "slices").iterdir())) == (1 if at_once else 3)
    assert not (store.path / "staging").exists()


def test_late_rows_reach_the_census_of_old_slices(tmp_path):
    store = gt.ingest(gpu(count=200, step=60, gpu_util=0.5), tmp_path / "store", slice_seconds=600)
    gt.ingest(gpu(count=5, start=12_000, step=60, gpu_util=0.5), store)
    gt.ingest(gpu(1, count=400, step=1, gpu_util=0.5), store)
    assert_same_table(gt.characterize(store).drop("job_id"), gt.classify(all_samples(store)).to_frame().drop("job_id"))


def test_a_bad_file_keeps_the_whole_ingest_out(tmp_path):
    store = gt.ingest(gpu(count=3, power_w=100), tmp_path / "store")
    before = contents(store.path)
    with pytest.raises(gt.TelemetryError, match="notes"):
        gt.ingest([write(tmp_path / "dcgm", LDMS_HEADER, *ldms_rows([50])), write(tmp_path / "notes", "hello")], store)
    assert contents(store.path) == before


def test_a_store_and_its_records_may_lie_among_the_dumps(simulated, tmp_path):
    shutil.copy(simulated / "sacct.txt", tmp_path)
    write(tmp_path / "dcgm", LDMS_HEADER, *ldms_rows([0]))
    for _ in range(2):
        summary = gt.ingest(tmp_path, tmp_path / "store", jobs=tmp_path / "sacct.txt").summary
        assert (summary.files_read + summary.files_unchanged, summary.files_skipped) == (1, 0)


def test_trace_scan_and_sql_agree(simulated):
    store = gt.Store(simulated / "store")
    job = store.jobs().filter(pl.col("nodes") > 1, pl.col("job_id").is_unique()).row(0, named=True)
    in_job = pl.col("node").is_in(job["hosts"]) & pl.col("time").is_between(job["start"], job["end"], closed="left")
    trace = store.trace(job["job_id"])
    assert trace.height > 0
    assert_frame_equal(trace, all_samples(store).filter(in_job))
    query = """select samples.* from samples join jobs on list_contains(hosts, node) and time >= start and time < "end"
               where jobs.job_id = ? order by node, gpu, time"""
    assert_frame_equal(store.sql(query, [job["job_id"]]).select(trace.columns), trace)


def test_slices_with_other_columns_and_an_odd_path(tmp_path):
    folder = tmp_path / "it's [a] *store/day=1"
    store = gt.ingest([gpu(count=1, power_w=100), gpu(count=1, start=3600, gpu_temp_c=50)], folder)
    assert all_samples(store).select("power_w", "gpu_temp_c").rows() == [(100, None), (None, 50)]
    assert store.sql("select sum(power_w), sum(gpu_temp_c), sum(sm_active) from samples").row(0) == (100, 50, None)
    assert store.sql("from jobs").is_empty()


def test_a_scan_outlives_an_ingest(tmp_path):
    store = gt.ingest(node(count=3, power_w=100), tmp_path / "store")
    scan = store.scan()
    gt.ingest(node("n2", count=3, power_w=100), store)
    assert (scan.collect().height, store.scan().collect().height) == (12, 24)


def test_what_is_not_a_store(tmp_path):
    mine = write(tmp_path / "papers/slices/draft.parquet", "mine")
    for call in (gt.Store, gt.characterize, lambda path: gt.ingest(gpu(count=1, power_w=1), path)):
        with pytest.raises(gt.TelemetryError, match="not a store"):
            call(tmp_path / "papers")
    assert list(contents(tmp_path)) == [mine]
    with pytest.raises(gt.TelemetryError, match="no such store"):
        gt.Store(tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace('format": 3', 'format": 4'), "(?s)format 4.*Upgrade"),
        (lambda text: text[:40], "damaged"),
        (lambda text: text.replace('"slices/', '"../'), "outside the store"),
    ],
)
def test_a_manifest_that_cannot_be_used(edit, message, tmp_path):
    manifest = gt.ingest(gpu(count=3, power_w=100), tmp_path / "store").path / "manifest.json"
    manifest.write_text(edit(manifest.read_text()))
    before = contents(tmp_path)
    for call in (gt.Store, gt.characterize, gt.classify, lambda path: gt.ingest(gpu(count=1, power_w=1), path)):
        with pytest.raises(gt.TelemetryError, match=message):
            call(tmp_path / "store")
    assert contents(tmp_path) == before


def test_a_store_of_format_1_opens_whole_and_takes_more(tmp_path):
    """The fixture is simulated, and must never be written again: later versions have to open these very files."""
    fixture = PROJECT / "tests/stores/format-1"
    store = gt.Store(shutil.copytree(fixture / "store", tmp_path / "store"))
    expected = pl.read_parquet(fixture / "samples.parquet")
    assert_frame_equal(all_samples(store).select(expected.columns), expected)
    assert store.sql("select count(*) from samples").item() == expected.height
    table = pl.read_parquet(fixture / "jobs.parquet").drop("bound_reason")
    assert_nearly_same_table(gt.characterize(store).select(table.columns), table)
    assert store.verify() == []

    gt.ingest(expected.head(5).with_columns(node=pl.lit("late")), store)
    assert all_samples(store).height == expected.height + 5
