"""Many small traces go through the engine together, and a large one in parts. Neither may change a result."""

import gc
import json
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from helpers import REAL, assert_same_table, close_to, gpu, needs_real, node, together, write

import gputelemetry as gt
from gputelemetry.datasets import folder
from gputelemetry.engine import chunk
from gputelemetry.files import source
from gputelemetry.readers import cards, trace
from gputelemetry.samples import spill
from gputelemetry.samples import trace_slices as parts
from gputelemetry.simulate import Machine


def with_notes(function, *arguments, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return function(*arguments, **keywords), [str(each.message) for each in caught]


def assert_same_as_alone(path, monkeypatch, **keywords):
    table, notes = with_notes(gt.characterize, path, **keywords)
    monkeypatch.setattr(folder, "kind_of", lambda trace: None)
    alone, notes_alone = with_notes(gt.characterize, path, **keywords)
    assert_same_table(table, alone)
    assert notes == notes_alone
    return table, notes


def test_traces_that_share_nodes_times_and_ids_give_the_rows_that_they_give_alone(tmp_path, monkeypatch):
    uneven = together(node(gpus=3, count=70, gpu_util=0.9), gpu(3, count=70, gpu_util=0.0))
    late = pl.int_range(pl.len()).over("gpu") >= 30
    traces = {
        "a": uneven,
        "b": node(gpus=2, count=40, step=30, gpu_util=0.4),
        "c": together(gpu(count=40, gpu_util=0.7), gpu(count=9, start=400, step=60, node="n0", gpu_util=0.2)),
        "d": gpu(count=1, gpu_util=0.5),
        "e": uneven.with_columns(job_id=7),
        "f": uneven.with_columns(job_id=pl.when(late).then(8)),
        "g": uneven.with_columns(job_id=7, node=pl.lit("n2")),
        "h": gpu(count=5, gpu_util=[0.5, None, 0.5, 0.5, 0.5], power_w=[90, 95, 99, 2147483632, 90]),
        "i": uneven.with_columns(time=pl.col("time").dt.epoch("s") % 3600, gpu_util=0.9 * late),
        "j": uneven.with_columns(time=pl.col("time").dt.epoch("s") % 3600 + 500),
    }
    for name, samples in traces.items():
        samples.write_csv(tmp_path / f"{name}.csv")
    for job, user in ((11, "user1"), (12, "user2")):
        rows = [{"timestamp": "2026-01-01 00:00:00", "hostname": "n1", "gpu_id": 0, "gpu_power": job}]
        write(tmp_path / f"k{job}.json", json.dumps({"job_id": job, "userid": user, "data": rows}))
    write(tmp_path / "empty.csv")
    write(tmp_path / "notes.txt", "Nothing about GPUs.")

    extra = {"on_n0": pl.col("node") == "n0"}
    table, notes = assert_same_as_alone(tmp_path, monkeypatch, extra=extra)
    assert table["job_id"].to_list() == ["a", "b", "c", "d", "7", "8", "h", "i", "j", "11", "12"]
    assert table["gpus"].to_list() == [4, 2, 2, 1, 8, 4, 1, 4, 4, 1, 1]
    assert table["user"].to_list()[-3:] == [None, "user1", "user2"]
    assert table["on_n0_mean"].to_list()[:3] == [0, 0, 0.5]
    assert ["n1:3"] in [finding["where"] for finding in table["finding_details"][0]]
    assert sum("passed over" in note for note in notes) == 2


def test_the_rows_do_not_depend_on_how_the_files_are_shared_out(tmp_path, monkeypatch):
    for number in range(7):
        gpu(count=5 + number, gpu_util=number / 10, job_id=number % 6 + 1).write_csv(tmp_path / f"{number}.csv")
    whole = gt.characterize(tmp_path, findings=False)
    assert whole["duration_s"].to_list() == [110, 60, 70, 80, 90, 100]
    monkeypatch.setattr(folder, "_JOBS_PER_TASK", 4)
    monkeypatch.setattr(folder, "PART_ROWS", 15)
    with ThreadPoolExecutor(2) as executor:
        assert_same_table(gt.characterize(tmp_path, findings=False, executor=executor), whole)


def test_a_file_of_two_jobs_is_refused_among_others_as_it_is_alone(tmp_path):
    gpu(count=2, gpu_util=0.5).write_csv(tmp_path / "a.csv")
    gpu(gpu_util=0.5, job_id=[1, 2]).write_csv(tmp_path / "b.csv")
    with pytest.raises(gt.TelemetryError, match="b holds 2 jobs"):
        gt.characterize(tmp_path)


@needs_real
def test_real_exports_give_the_rows_that_they_give_alone(monkeypatch):
    assert assert_same_as_alone(REAL / "nersc/[jr]*", monkeypatch)[0].height == 7


@pytest.fixture
def little_memory(monkeypatch, tmp_path):
    def shrink():
        monkeypatch.setattr(source, "BLOCK_BYTES", 30_000)
        monkeypatch.setattr(trace, "ROWS_IN_MEMORY", 500)
        monkeypatch.setattr(spill, "_ROWS_PER_SPILL", 300)
        for module in (parts, cards):
            monkeypatch.setattr(module, "PART_ROWS", 700)
        monkeypatch.setattr(chunk, "CHUNK_ROWS", 700)
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
        (tmp_path / "scratch").mkdir()
        return tmp_path / "scratch"

    return shrink


def test_a_trace_too_large_for_memory_gives_the_same_job(tmp_path, little_memory):
    machine = Machine(nodes=2, hours=0.5, quirks=["offset_counters", "rate_change"])
    rows = pl.concat(machine.frames(), how="diagonal").drop("job_id")
    rows = rows.with_columns(uuid=pl.format("GPU-{}-{}", "ProducerName", "gpu_id"))
    conflicting = rows.head(3).with_columns(dcgm_gpu_temp=99)
    pl.concat([rows, conflicting], how="vertical_relaxed").sample(fraction=1, shuffle=True, seed=0).write_csv(
        path := tmp_path / "large.csv"
    )
    whole, notes = with_notes(gt.classify, path)
    scratch = little_memory()
    job, notes_in_parts = with_notes(gt.classify, path)

    assert len(job._origin.trace.parts) > 2
    assert job.to_dict() == close_to(whole.to_dict(), rel=1e-9)
    assert notes_in_parts == notes
    assert job.samples.equals(whole.samples)
    assert_same_table(job.by("node"), whole.by("node"))
    assert job._picture.cells.height == whole._picture.cells.height

    copy = pickle.loads(pickle.dumps(job))
    assert any(scratch.iterdir())
    del job, copy.samples
    gc.collect()
    assert not any(scratch.iterdir())
    assert copy.samples.equals(whole.samples)


def test_a_long_unsteady_job_is_the_same_in_parts(tmp_path, little_memory, monkeypatch):
    legs = [("n1", 0, 1), ("n1", 1, 5), ("n2", 0, 5), ("n2", 5, 1)]
    rates = [node(name, 2, count=400, start=400 * start, step=step, gpu_util=step / 10) for name, start, step in legs]
    together(*rates).write_csv(tmp_path / "long.csv")
    whole = gt.classify(tmp_path / "long.csv")
    little_memory()
    assert gt.classify(tmp_path / "long.csv").to_dict() == close_to(whole.to_dict(), rel=1e-9)


def test_large_namesakes_are_told_apart(tmp_path, little_memory):
    for host, busy in (("n1", 0.25), ("n2", 0.75)):
        (tmp_path / "run" / host).mkdir(parents=True)
        gpu(count=600, gpu_util=busy).drop("node").write_csv(tmp_path / "run" / host / "gpu.csv")
    little_memory()
    job = gt.classify(tmp_path / "run")
    assert (job.nodes, job.activity_mean) == (2, 0.5)


def test_no_room_for_a_large_trace_is_a_clear_error(tmp_path, little_memory):
    gpu(count=600, gpu_util=0.5).write_csv(tmp_path / "large.csv")
    little_memory().rmdir()
    with pytest.raises(gt.TelemetryError, match=r"(?s)do not fit in memory.*Set TMPDIR"):
        gt.classify(tmp_path / "large.csv")
