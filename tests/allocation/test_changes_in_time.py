"""Hardware and labels change, and records lack their ends. Each job goes by what held at its own time."""

import json
import shutil
from unittest.mock import Mock

import polars as pl
import pytest
from helpers import PROJECT, T0, assert_same_table, at, gpu, node, sacct, together, write
from pytest import approx

import gputelemetry as gt
from gputelemetry.store import transaction
from gputelemetry.store.state import censuses, slices
from gputelemetry.store.state.tables import pack_census

DAY = 86_400
A100, H100 = "NVIDIA A100-SXM4-40GB", "NVIDIA H100 80GB HBM3"


def table_of(folder, samples, *jobs, more=()):
    records = [sacct(folder / "sacct", *jobs), *more] if jobs else None
    return gt.characterize(gt.ingest(samples, folder / "store", jobs=records))


def test_each_job_has_the_card_of_its_time(tmp_path):
    cards = [
        gpu(start=n * 600, count=60, hbm_used_mib=40_000, gpu_model=name) for n, name in enumerate([A100, H100] * 2)
    ]
    table = table_of(tmp_path, together(*cards), *((n + 1, n * 600, n * 600 + 600, "n1", 1) for n in range(4)))
    assert table["gpu_model"].to_list() == [A100, H100] * 2
    assert table["hbm_peak_fraction"].to_list() == approx([0.977, 0.49] * 2, abs=1e-3)
    by_job = gt.metrics.summarize(gt.read(together(*cards)), by=pl.col("time").dt.minute() // 10)
    assert by_job["hbm_peak_fraction"].to_list() == table["hbm_peak_fraction"].to_list()


def test_each_job_has_the_node_size_of_its_time(tmp_path):
    sizes = {0: 2, 600: 4, 1200: 2, DAY: 2, DAY + 600: 2}
    samples = [node(gpus=size, start=start, count=60, gpu_util=0.5) for start, size in sizes.items()]
    stray = gpu(97, start=DAY - 60, count=1, gpu_util=0.5)
    table = table_of(tmp_path, together(*samples, stray), *((n + 1, t, t + 600, "n1", 2) for n, t in enumerate(sizes)))
    # The third job's other two GPUs have only just fallen silent, and are still counted.
    assert table["attribution"].to_list() == ["exact", "ambiguous", "ambiguous", "exact", "exact"]


def test_a_silent_node_is_as_it_last_was(tmp_path):
    samples = together(node(count=9, gpu_util=0.5), node(gpus=2, start=9 * DAY, count=9, gpu_util=0.5))
    with pytest.warns(gt.TelemetryWarning, match="had no samples"):
        table = table_of(tmp_path, samples, *((day, day * DAY, day * DAY + 90, "n1", 2) for day in (5, 9, 15)))
    assert table["attribution"].to_list() == ["ambiguous", "exact", "exact"]


def test_a_label_that_comes_back_has_only_its_own_time(tmp_path):
    labels = [label for label in (7, 8, 7, 0, 8, 7) for _ in range(60)]
    samples = node(gpus=2, job_id=labels, gpu_util=[label / 10 for label in labels], power_w=100)
    table = table_of(tmp_path, together(samples, node(gpus=2, start=3, count=360, gpu_temp_c=50)))
    rows = table.select("duration_s", pl.col("gpu_hours") * 3600, "coverage", "activity_mean").rows()
    assert rows == [approx((1800, 3600, 1, 0.7)), approx((1200, 2400, 1, 0.8))]
    assert gt.metrics.summarize(gt.read(samples), by="job_id").drop_nulls("job_id")["duration_s"].to_list() == [
        1800,
        1200,
    ]
    part = gt.classify(tmp_path / "store", job=7, start=300, end=1500, only_gpus=1)
    assert (part.duration_s, part.gpu_hours * 3600, part.coverage) == approx((600, 600, 1))


def test_a_share_of_a_job_is_one_of_the_time_that_it_held():
    first = gpu(gpu_util=[0.0] * 60 + [0.9] * 60 + [0.0], job_id=[7] * 120 + [0])
    job = gt.classify(together(first, gpu(start=DAY, count=60, gpu_util=0.9, job_id=7)), job=7)
    assert job.findings == ["slow_start"] and "10 min before any work, 33%" in job.finding_details[0]["evidence"]


def test_a_label_job_keeps_silent_time_but_not_the_wait_for_another_node(tmp_path):
    with_a_gap = together(*(gpu(start=start, count=20, gpu_util=0.9, job_id=7) for start in (0, 400)))
    falls_silent, given_up = gpu(1, count=30, gpu_util=0.9, job_id=7), gpu(2, gpu_util=0.9, job_id=[7] * 30 + [0] * 30)
    requeued = gpu(node="n2", start=DAY, count=60, gpu_util=0.9, job_id=7)
    table = table_of(tmp_path, together(with_a_gap, falls_silent, given_up, requeued))
    assert table.select("duration_s", pl.col("gpu_hours") * 3600).row(0) == approx((1200, 600 + 600 + 300 + 600))


@pytest.mark.parametrize(
    ("gpus", "named", "end"),
    [
        ((4, 4), (), 200),
        ((4, 1), (), 200),
        ((2, 4), (), 200),
        ((2, 2), (), 600),
        ((1, 1), "00", 200),
        ((1, 1), "01", 600),
    ],
)
@pytest.mark.filterwarnings("ignore:.*had no end on record")
def test_a_record_without_an_end_ends_when_its_gpus_are_taken(gpus, named, end, tmp_path):
    lines = [f"time={T0 + 200 * n} job={n + 1} node=n1 gpu_ids={index}" for n, index in enumerate(named)]
    jobs = [(1, 0, None, "n1", gpus[0]), (2, 200, 400, "n1", gpus[1])]
    table = table_of(
        tmp_path, node(count=60, gpu_util=0.5), *jobs, more=[write(tmp_path / "log", *lines)] * bool(named)
    )
    assert (table["end"][0], table["gpu_hours"][0] * 3600) == (at(end), approx(end * gpus[0]))
    assert_same_table(gt.classify(tmp_path / "store", job=1).to_frame(), table[0])


@pytest.mark.parametrize("later_node", ["n1", "n2"])
def test_a_record_without_an_end_ends_with_its_own_samples(later_node, tmp_path):
    samples = together(gpu(count=360, gpu_util=0.5), gpu(node=later_node, start=365 * DAY, count=1, gpu_util=0.5))
    with pytest.warns(gt.TelemetryWarning, match="1 job, such as '1', had no end on record"):
        assert table_of(tmp_path, samples, (1, 0, None, "n1", 1)).select("end", "gpu_hours").row(0) == (at(3600), 1)
    with pytest.warns(gt.TelemetryWarning, match="had no end on record"):
        assert gt.classify(tmp_path / "store", job=1).gpu_hours == 1


def test_a_later_default_interval_leaves_a_job_of_one_sample_alone(tmp_path):
    before = gt.characterize(gt.ingest(gpu(count=1, gpu_util=0.5, job_id=1), tmp_path / "store"))
    store = gt.ingest(gpu(node="n2", start=DAY, count=1, gpu_util=0.5, job_id=2), tmp_path / "store", interval=60)
    assert_same_table(gt.characterize(store)[0], before)


def census_file(store):
    return json.loads((store / "manifest.json").read_text())["tables"]["census"]


def test_a_store_of_the_release_gets_its_census_on_any_ingest(tmp_path, monkeypatch):
    store = shutil.copytree(PROJECT / "tests/stores/format-1/store", tmp_path / "store")
    monkeypatch.setattr(censuses, "_SLOW_TO_READ_SLICES", 1)
    with pytest.warns(gt.TelemetryWarning, match="an older version wrote this store"):
        old, table = census_file(store), gt.characterize(store)
    with monkeypatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(transaction, "save_manifest", Mock(side_effect=KeyboardInterrupt))
        gt.ingest([], store)
    assert census_file(store) == old

    gt.ingest([], store, jobs=gt.Store(store).jobs())
    assert census_file(store) != old
    censuses._taken_again.cache_clear()
    monkeypatch.delattr(slices, "take_census")
    assert_same_table(gt.characterize(store), table)


@pytest.mark.parametrize("lacking", ["models", "labels"])
def test_a_census_that_lacks_a_table_is_taken_again(lacking, tmp_path, monkeypatch):
    samples = gpu(gpu_util=0.5, job_id=[7] * 30 + [8] * 30 + [7] * 30, gpu_model=[A100] * 60 + [H100] * 30)
    with monkeypatch.context() as older:
        for writer in (slices, censuses):
            older.setattr(writer, "pack_census", lambda census: pack_census(census).drop(lacking))
        store = gt.ingest(samples, tmp_path / "store", slice_seconds=100)
    expected = [(600, H100), (300, A100)]
    assert gt.characterize(store).select("duration_s", "gpu_model").rows() == expected
    gt.ingest(gpu(node="n2", start=900, count=9, gpu_util=0.5), store)
    assert gt.characterize(store).select("duration_s", "gpu_model").rows() == expected
