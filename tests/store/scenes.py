"""Small machines, written as a centre has them, for the tests of what can go wrong with a store."""

import polars as pl
from helpers import T0, node, together, write

import gputelemetry as gt

H, D = 3600, 86_400
HEADER = "JobID|Cluster|User|State|Start|End|ElapsedRaw|NodeList|AllocTRES"


def work(since, until, name="n1", util=0.9, step=60, gpus=2, **more):
    """One node's samples, with times in seconds from T0."""
    counters = {"gpu_util": util, "dram_active": util / 5, "fp32_active": util / 1.5, "power_w": 50 + 250 * util}
    return node(name, gpus, start=since, count=(until - since) // step, step=step, **counters, **more)


def record(job, start, end, nodes="n1", user="ada", gpus=2, running_at=None):
    """A line of sacct's. A job without an `end` was seen at `running_at`, or else its elapsed time is unknown."""
    elapsed = "" if (end or running_at) is None else (end or running_at) - start
    state, end = ("RUNNING", "Unknown") if end is None else ("COMPLETED", T0 + end)
    return f"{job}|c|{user}|{state}|{T0 + start}|{end}|{elapsed}|{nodes}|gres/gpu={gpus}"


def give(store, samples=(), records=(), **options):
    jobs = write(store.parent / "export.txt", HEADER, *records) if records else None
    return gt.ingest(together(*samples) if samples else [], store, jobs=jobs, **options)


def column(store, name):
    table = gt.characterize(store)
    return dict(
        zip(table["job_id"], table[name].round(4) if table[name].dtype.is_float() else table[name], strict=True)
    )


def hours_by_job(store, amount="gpu_hours"):
    """What `gpu_hours` has for each job, and under None for nobody."""
    sums = gt.Store(store).gpu_hours().group_by("job_id").agg(pl.sum(amount).round(4)).collect()
    return {job: total for job, total in sums.iter_rows() if total}
