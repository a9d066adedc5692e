"""A GPU that falls silent for good, while others of its node go on, is named with the time."""

import warnings

import pytest
from helpers import gpu, sacct, together, write

import gputelemetry as gt


def notes_of(call, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*arguments, **options)
    return [str(note.message) for note in caught if "lost," in str(note.message)]


@pytest.mark.parametrize(("header", "cell"), [("utilization.gpu [%]", "90 %"), ("power.draw [W]", "250.00 W")])
def test_a_gpu_that_nvidia_smi_calls_lost(header, cell, tmp_path):
    rows = [
        f"2026/03/01 00:0{minute}:{tens}0.000, {index}, {'[GPU is lost]' if index and minute >= 5 else cell}"
        for minute in range(10)
        for tens in range(6)
        for index in range(2)
    ]
    (note,) = notes_of(gt.classify, write(tmp_path / "n1.csv", f"timestamp, index, {header}", *rows))
    assert "1 GPU was lost" in note and "GPU 1 of 'n1' after 2026-03-01 00:04:50 UTC" in note


def test_a_store_tells_of_it_to_the_jobs_that_it_concerns(tmp_path):
    samples = together(gpu(0, count=90, gpu_util=0.9), gpu(1, count=45, gpu_util=0.9))
    jobs = sacct(tmp_path / "sacct", *((n + 1, 300 * n, 300 * n + 300, "n1", 2) for n in range(3)))
    store = gt.ingest(samples, tmp_path / "store", jobs=jobs, slice_seconds=200)
    (note,) = notes_of(gt.characterize, store)
    assert "GPU 1 of 'n1' after 2026-01-01 00:07:20 UTC" in note
    assert [notes_of(gt.classify, store, job=job) for job in (1, 2, 3)] == [[], [note], [note]]


ORDINARY = {
    "a cut sweep": [gpu(0, count=9, step=300, gpu_util=0.9), gpu(1, count=8, step=300, gpu_util=0.9)],
    "a gap": [gpu(0, count=60, gpu_util=0.9), gpu(1, gpu_util=[0.9] * 9 + [None] * 50 + [0.9])],
    "a whole node stops": [gpu(count=60, gpu_util=0.9), gpu(node="n2", count=9, gpu_util=0.9)],
    "a trace for each job": [gpu(0, count=60, gpu_util=0.9, job_id=1), gpu(1, count=9, gpu_util=0.9, job_id=2)],
    "a stray row": [gpu(0, count=60, gpu_util=0.9), gpu(97, count=1, gpu_util=0.9)],
}


@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_silences_are_not_losses(case):
    assert notes_of(gt.characterize, together(*ORDINARY[case])) == []
