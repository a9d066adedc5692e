"""The same results on other executors, and on a real Dask cluster on this machine's loopback."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import polars as pl
import pytest
from distributed import Client
from helpers import all_samples, assert_same_table, gpu, run, write
from polars.testing import assert_frame_equal

import gputelemetry as gt


def assert_like_local(store, simulated, **options):
    assert all_samples(store).equals(all_samples(gt.Store(simulated / "store")))
    assert_same_table(gt.characterize(store, recompute=bool(options), **options), gt.characterize(simulated / "store"))
    assert_same_table(gt.characterize(store), gt.characterize(simulated / "store"))
    hours = (
        each.gpu_hours().group_by("node", "gpu", "job_id").agg(pl.sum("gpu_hours"))
        for each in (store, gt.Store(simulated / "store"))
    )
    assert_frame_equal(*hours, check_row_order=False, abs_tol=0.01)


@pytest.mark.parametrize("make", [lambda: ThreadPoolExecutor(3), lambda: ProcessPoolExecutor(2, get_context("spawn"))])
def test_standard_executors(make, simulated, tmp_path):
    with make() as executor:
        store = gt.ingest(simulated / "ldms", tmp_path / "store", jobs=simulated / "sacct.txt", executor=executor)
        assert_like_local(store, simulated, executor=executor)
        assert store.summary.rows_kept == all_samples(store).height
        assert gt.ingest(simulated / "ldms", store, executor=executor).summary.files_unchanged == 4
        assert gt.ingest(gpu(count=2, power_w=1), store, executor=executor).summary.rows_kept == 2
        with pytest.raises(gt.TelemetryError, match="notes:1: no header"):
            gt.ingest(write(tmp_path / "notes", "hello"), store, executor=executor)


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, "the cluster did not get there"
        time.sleep(0.005)


@pytest.fixture
def cluster(tmp_path):
    """A client, and its two worker processes by name."""
    contact, processes = tmp_path / "scheduler.json", []

    def start(*arguments):
        common = [
            "--host",
            "127.0.0.1",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
            "--scheduler-file",
            contact,
        ]
        processes.append(
            subprocess.Popen(
                [sys.executable, "-m", "dask", *arguments, *common], stderr=subprocess.DEVNULL, cwd=tmp_path
            )
        )
        return processes[-1]

    try:
        start("scheduler", "--port", "0")
        wait_for(lambda: contact.exists() and contact.read_text().rstrip().endswith("}"))
        workers = {name: start("worker", "--name", name, "--nthreads", "1", "--no-nanny") for name in ("a", "b")}
        with Client(json.loads(contact.read_text())["address"], set_as_default=False) as client:
            client.wait_for_workers(2, timeout=90)
            yield client, workers
    finally:
        for process in processes:
            process.kill()
            process.wait()


def tasks_done(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def test_the_commands_on_dask(cluster, simulated, tmp_path):
    remote = ["--scheduler", cluster[0].scheduler.address]
    # The command keeps a store's length of slice. Hourly ones would share a file, which is too little to hand out.
    gt.ingest(min((simulated / "ldms").glob("*[0-9]")), tmp_path / "store", slice_seconds=900)
    ingested = run("ingest", "ldms", "--jobs", "sacct.txt", "--store", tmp_path / "store", *remote, cwd=simulated)
    assert ingested.returncode == 0, ingested.stderr
    ingest_tasks = tasks_done(cluster[0])
    assert ingest_tasks >= 12
    assert (
        run("characterize", tmp_path / "store", "--recompute", "-o", tmp_path / "jobs.parquet", *remote).returncode == 0
    )
    assert_like_local(gt.Store(tmp_path / "store"), simulated)
    assert_same_table(pl.read_parquet(tmp_path / "jobs.parquet"), gt.characterize(simulated / "store"))
    assert tasks_done(cluster[0]) >= ingest_tasks + 12


@pytest.mark.parametrize("victim", ["ingest", "characterize"])
def test_a_worker_killed_midway(victim, cluster, simulated, tmp_path):
    client, workers = cluster
    killed_with_work = threading.Event()

    def kill_when_busy():
        def is_busy(dask_scheduler):
            return any(worker.name == "a" and worker.processing for worker in dask_scheduler.workers.values())

        wait_for(lambda: client.run_on_scheduler(is_busy))
        workers["a"].kill()
        killed_with_work.set()

    killer = threading.Thread(target=kill_when_busy)
    if victim == "ingest":
        killer.start()
    store = gt.ingest(
        simulated / "ldms", tmp_path / "store", jobs=simulated / "sacct.txt", slice_seconds=900, executor=client
    )
    if victim == "characterize":
        killer.start()
    assert_like_local(store, simulated, executor=client)
    assert killed_with_work.is_set()
    assert store.summary.rows_kept == store.summary.rows_read == all_samples(store).height
    killer.join()
