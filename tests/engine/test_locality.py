"""Appending later data, of any rate, hardware or label, never changes a finished job's row."""

import random

import polars as pl
import pytest
from helpers import T0, assert_same_table, gpu, sacct, together, write

import gputelemetry as gt

MODELS = ("NVIDIA A100-SXM4-40GB", "NVIDIA H100 80GB HBM3", "Tesla T4", None)
STEP_S, JOB_S = 10, 300
JOBS = 4
END_S = JOBS * JOB_S


def node_samples(rng, name, indices, start, count, step, label_of, **more):
    """Make one node's samples, with a card and a level of work of each GPU's own."""
    return together(
        *(
            gpu(
                index,
                node=name,
                start=start,
                step=step,
                gpu_util=[round(rng.random(), 2) for _ in range(count)],
                power_w=rng.uniform(20, 60),
                hbm_used_mib=rng.randrange(15_000),
                gpu_model=rng.choice(MODELS),
                gpu_uuid=f"GPU-{name}{rng.choice([index, (index + 1) % 4]) if start else index}",
                job_id=[label_of(index, start + n * step) for n in range(count)],
                **more,
            ).cast({"gpu_model": pl.String, "job_id": pl.String})
            for index in indices
        )
    )


def past(rng, folder):
    """Make jobs in turn on whole nodes, parts of nodes and a silent node, some named in a log.

    Labels are the node's.
    """
    sizes = {"n1": rng.randint(1, 4), "n2": rng.randint(2, 4)}
    samples, jobs, log = [], [], []
    for number, (name, size) in enumerate(sizes.items()):
        first_id = 10 * (number + 1)
        label_of = lambda _, time, first_id=first_id: str(first_id + time // JOB_S)  # noqa: E731
        samples.append(node_samples(rng, name, range(size), 0, END_S // STEP_S, STEP_S, label_of))
        for turn in range(JOBS):
            gpus = rng.choice([size, size, 1])
            jobs.append((first_id + turn, turn * JOB_S, (turn + 1) * JOB_S, name, gpus))
            if gpus == 1 and rng.random() < 0.5:
                log.append(f"time={T0 + turn * JOB_S} job={first_id + turn} node={name} uuids=GPU-{name}0")
    jobs.append((30, 0, END_S, "silent", 2))
    records = [sacct(folder / "sacct", *jobs), *([write(folder / "log", *log)] if log else [])]
    return together(*samples), records


def later(rng, steps, labels):
    """Make later samples with other cards, more or fewer GPUs, a stray index and labels of single GPUs.

    They come at once or days afterwards.
    """
    parts = []
    for name in ("n1", "n2", "silent", "a-new-one"):
        start = END_S + rng.choice([0, 0, 600, 86_400, 30 * 86_400])
        indices = [*range(rng.choice([1, 2, 8])), *rng.choice([[], [97]])]
        minor = {"gpu_minor": "0"} if rng.random() < 0.5 else {}
        own = {index: rng.choice(labels) for index in indices}
        label_of = lambda index, _, own=own: own[index]  # noqa: E731
        parts.append(node_samples(rng, name, indices, start, 200, rng.choice(steps), label_of, **minor))
    return together(*parts)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("has_records", [True, False], ids=["records", "labels"])
@pytest.mark.parametrize("steps", [[STEP_S], [1, 2, 60]], ids=["same rate", "other rates"])
def test_later_data_leaves_finished_jobs_alone(steps, has_records, seed, tmp_path):
    rng = random.Random(seed)
    samples, records = past(rng, tmp_path)
    store = gt.ingest(samples, tmp_path / "store", jobs=records if has_records else None, slice_seconds=1000)
    before = gt.characterize(store)

    # Without records, a job whose label comes back has not finished.
    labels = ["50", "51", None, *(["10", "13", "23"] if has_records else [])]
    gt.ingest(later(rng, steps, labels), store, interval=rng.choice(steps))
    assert_same_table(gt.characterize(store).head(before.height), before)
    row = before[rng.randrange(before.height)]
    assert_same_table(gt.classify(store, job=row["job_id"][0]).to_frame(), row)
