import shutil

import pytest
from helpers import node, sacct, together

import gputelemetry as gt


@pytest.fixture(scope="session")
def three_hours(tmp_path_factory):
    """Job 1 lies in the first hour, job 2 crosses all three, and job 3 lies in the last. Do not change it."""
    folder = tmp_path_factory.mktemp("three_hours")
    counters = {"count": 180, "step": 60, "power_w": 200, "gpu_temp_c": 50, "fp32_active": 0.6, "dram_active": 0.1}
    together(
        node("n1", 2, gpu_util=[0.9] * 30 + [0] * 100 + [0.3] * 50, **counters),
        node("n2", 2, gpu_util=[0.8, 0.7] * 90, **counters),
    ).write_csv(folder / "dump.csv")
    sacct(folder / "sacct.txt", (1, 0, 1800, "n1", 2), (2, 600, 9000, "n2", 2), (3, 7800, 10800, "n1", 2))
    gt.ingest(folder / "dump.csv", folder / "store", jobs=folder / "sacct.txt")
    return folder


@pytest.fixture
def store(three_hours, tmp_path):
    return gt.Store(shutil.copytree(three_hours / "store", tmp_path / "store"))


@pytest.fixture(scope="session")
def whole_table(three_hours):
    return gt.characterize(three_hours / "store", recompute=True)


@pytest.fixture(scope="session")
def pruned_once(three_hours):
    store = gt.Store(shutil.copytree(three_hours / "store", three_hours / "pruned"))
    store.prune(before="2026-01-01T02:00")
    return store.path


@pytest.fixture
def pruned(pruned_once, tmp_path):
    """Without its first two hours."""
    return gt.Store(shutil.copytree(pruned_once, tmp_path / "pruned"))
