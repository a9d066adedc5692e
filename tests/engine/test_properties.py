"""On seeded, messy machines: results match the slow reference, and do not depend on how the rows arrive."""

import random
from itertools import pairwise

import polars as pl
import pytest
import reference
from helpers import SEEDS, all_samples, assert_same_table, close_to
from messy import messy_machine
from polars.testing import assert_frame_equal

import gputelemetry as gt
from gputelemetry.engine import job_pass as engine
from gputelemetry.files import source
from gputelemetry.store.ingest import slice_merge, sorter
from gputelemetry.store.state import slices


@pytest.mark.parametrize("seed", sorted({*SEEDS, *range(12), 27}))
def test_agrees_with_the_slow_reference(seed, tmp_path):
    samples, records = messy_machine(seed, tmp_path)
    store = gt.ingest(samples, tmp_path / "store", jobs=records, slice_seconds=200)
    jobs = store.jobs().with_columns(pl.col("start", "end").dt.epoch("us")).to_dicts()
    for method in ("default", "paper"):  # the one comes from the history, and the other from the samples
        expected = reference.job_table(samples.to_dicts(), jobs, paper=method == "paper")
        table = gt.characterize(store, method=method)
        assert table.height == len(expected)
        for row in table.to_dicts():
            wanted = expected[row["job_id"]]
            assert {name: row[name] for name in wanted} == close_to(wanted, rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_slice_borders_do_not_matter(seed, tmp_path, monkeypatch):
    samples, records = messy_machine(seed, tmp_path)
    whole = gt.characterize(gt.ingest(samples, tmp_path / "whole", jobs=records, slice_seconds=86_400))

    rng = random.Random(seed)
    monkeypatch.setattr(engine, "_FOLD_AT_ROWS", rng.choice([1, 400]))
    monkeypatch.setattr(engine, "_SLICES_PER_LOOKUP", 3)
    monkeypatch.setattr(slices, "_ROW_GROUP_ROWS", 10)
    cut = gt.ingest(samples, tmp_path / "cut", jobs=records, slice_seconds=rng.choice([29, 60, 137, 500]))
    assert_same_table(gt.characterize(cut), whole)
    assert_same_table(gt.characterize(cut, recompute=True), whole)


@pytest.mark.parametrize("seed", SEEDS)
def test_order_files_and_ingests_do_not_matter(seed, tmp_path, monkeypatch):
    samples, records = messy_machine(seed, tmp_path)
    at_once = gt.ingest(samples, tmp_path / "at_once", jobs=records)

    # Some rows come twice, and some have their counters in two files.
    rng = random.Random(seed)
    rows = pl.concat([samples, samples.sample(fraction=0.2, seed=seed)]).sample(fraction=1, shuffle=True, seed=seed)
    cuts = [0, *sorted(rng.sample(range(1, rows.height), 4)), rows.height]
    parts = [rows[first:end] for first, end in pairwise(cuts)]
    parts[:1] = [
        parts[0].drop("power_w", "dram_active"),
        parts[0].select("time", "node", "gpu", "power_w", "dram_active"),
    ]
    rng.shuffle(parts)
    files = [tmp_path / f"part{number}.{rng.choice(['csv', 'parquet'])}" for number in range(len(parts))]
    for part, file in zip(parts, files, strict=True):
        part.write_csv(file) if file.suffix == ".csv" else part.write_parquet(file)

    monkeypatch.setattr(source, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr(sorter, "BUFFER_ROWS", 900)
    monkeypatch.setattr(slice_merge, "SLICE_ROWS", 300)
    monkeypatch.setattr(sorter, "FULL_ROWS", 1)
    summaries = [
        gt.ingest(some, tmp_path / "piecemeal", jobs=jobs, slice_seconds=150).summary
        for some, jobs in ((files[:1], None), (files[1:4], records), (files[4:], None))
    ]
    piecemeal = gt.Store(tmp_path / "piecemeal")
    assert sum(summary.rows_kept for summary in summaries) == samples.height
    assert_frame_equal(all_samples(piecemeal), all_samples(at_once))
    assert_same_table(gt.characterize(piecemeal), gt.characterize(at_once))


@pytest.mark.parametrize("seed", SEEDS)
def test_one_job_equals_its_row(seed, tmp_path):
    samples, records = messy_machine(seed, tmp_path)
    store = gt.ingest(samples, tmp_path / "store", jobs=records, slice_seconds=300)
    for row in gt.characterize(store).iter_slices(1):
        assert_same_table(gt.classify(store, job=row["job_id"][0]).to_frame(), row)
        assert_same_table(gt.classify(samples, jobs=records, job=row["job_id"][0]).to_frame(), row)


@pytest.mark.parametrize("slice_seconds", [200, 3600])
def test_a_counter_that_is_stale_by_a_jobs_end_is_so_across_slices(slice_seconds, tmp_path):
    """The counter stands still from 190 s on, and the job ends at 520 s, inside a slice and that standstill."""
    start, seconds = 1_700_000_000, pl.int_range(0, 900, 5, eager=True)
    samples = pl.DataFrame({"time": start + seconds, "energy_j": 100.0 * seconds.clip(0, 190)})
    samples = samples.with_columns(node=pl.lit("n1"), gpu=0, gpu_util=0.5, power_w=100)
    records = pl.DataFrame({"job_id": "1", "start": start, "end": start + 520, "nodelist": "n1", "gpus": 1})
    store = gt.ingest(samples, tmp_path / "store", jobs=records, slice_seconds=slice_seconds)
    assert gt.characterize(store)["energy_j"].to_list() == [19_000]
