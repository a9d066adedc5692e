"""On seeded, messy machines: results match the slow reference, and do not depend on how the rows arrive."""

import random
from itertools import pairwise

import polars as pl
import pytest
import reference
from helpers import T0, all_samples, assert_same_table, close_to, sacct
from polars.testing import assert_frame_equal

import gputelemetry as gt
from gputelemetry.engine import run as engine
from gputelemetry.files import source
from gputelemetry.store import period, slices, sorter

SPAN_S = 1500
COUNTERS = (*reference.AVERAGED, "energy_j")
SEEDS = range(12)


def messy_series(rng, node, index, step_s, counters):
    """Phases of work, idling and frozen counters, with jitter, gaps, nulls and resets."""
    energy, null_share = rng.uniform(1e6, 1e9), rng.choice([0, 0.03, 0.4])
    rows, time, phase_end = [], rng.uniform(0, step_s), 0
    while time < SPAN_S:
        if time >= phase_end:
            phase_end, level = time + rng.uniform(30, 900), rng.choice([0, 0, 0.004, rng.random(), rng.random()])
            is_frozen, roof, idle_w = rng.random() < 0.2, rng.choice([0.004, 1, 1]), rng.choice([50, 50, 260])
        power = idle_w + 200 * level * rng.random()
        energy = rng.uniform(0, 100) if rng.random() < 0.01 else energy + (0 if is_frozen else power * step_s)
        energy += 1e6 * (rng.random() < 0.005)
        values = {name: level * rng.random() * (1 if name in reference.DIRECT else roof) for name in counters}
        values |= {"power_w": power, "energy_j": energy, "hbm_used_mib": float(rng.randrange(40000))}
        row = {name: values[name] for name in counters if rng.random() >= null_share}
        rows.append({"time": T0 * 10**6 + round(time * 10**6), "node": node, "gpu": index, **row})
        time += step_s * rng.uniform(0.99, 1.01) * (rng.choice([2, 5, 30]) if rng.random() < 0.02 else 1)
    return rows


def messy_machine(seed, folder):
    """Samples, and jobs that overlap, share nodes and outlast the samples."""
    rng = random.Random(seed)
    sizes = {f"n{number}": rng.randint(1, 3) for number in range(4)}
    rows = []
    for node, size in sizes.items():
        counters = [name for name in COUNTERS if rng.random() < 0.75] if rng.random() < 0.85 else ["power_w"]
        step_s = rng.choice([5, 10, 10, 45])
        for index in range(size):
            rows += messy_series(rng, node, index, step_s, counters)
    jobs = []
    for number in range(9):
        hosts, start = rng.sample(sorted(sizes), rng.randint(1, 3)), rng.randrange(-100, SPAN_S)
        gpus = max(sum(sizes[host] for host in hosts) - (rng.random() < 0.15), 1)
        jobs.append((str(number + 1), start, start + rng.choice([7, 90, 400, 1400]), ",".join(hosts), gpus))
    schema = {"time": pl.Int64, "node": pl.String, "gpu": pl.Int16}
    schema |= {name: pl.Float64 if name == "energy_j" else pl.Float32 for name in COUNTERS}
    return pl.DataFrame(rows, schema), sacct(folder / "sacct.txt", *jobs)


@pytest.mark.parametrize("method", ["default", "paper"])
@pytest.mark.parametrize("seed", SEEDS)
def test_agrees_with_the_slow_reference(seed, method, tmp_path):
    samples, records = messy_machine(seed, tmp_path)
    store = gt.ingest(samples, tmp_path / "store", jobs=records, slice_seconds=200)
    jobs = store.jobs().with_columns(pl.col("start", "end").dt.epoch("us")).to_dicts()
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
    monkeypatch.setattr(period, "SLICE_ROWS", 300)
    monkeypatch.setattr(sorter, "_WORTH_WRITING_ROWS", 1)
    summaries = [
        gt.ingest(some, tmp_path / "piecemeal", jobs=jobs, slice_seconds=150).summary
        for some, jobs in ((files[:1], None), (files[1:4], records), (files[4:], None))
    ]
    piecemeal = gt.Store(tmp_path / "piecemeal")
    assert sum(summary.rows_kept for summary in summaries) == samples.height
    assert_frame_equal(all_samples(piecemeal), all_samples(at_once))
    assert_same_table(gt.characterize(piecemeal), gt.characterize(at_once))


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_one_job_equals_its_row(seed, tmp_path):
    samples, records = messy_machine(seed, tmp_path)
    store = gt.ingest(samples, tmp_path / "store", jobs=records, slice_seconds=300)
    for row in gt.characterize(store).iter_slices(1):
        assert_same_table(gt.classify(store, job=row["job_id"][0]).to_frame(), row)
        assert_same_table(gt.classify(samples, jobs=records, job=row["job_id"][0]).to_frame(), row)
