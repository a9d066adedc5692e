"""Made-up jobs, and a way to judge many of them in one call."""

import numpy as np
import polars as pl
from helpers import T0, node, together

import gputelemetry as gt

PIPES = {"fp64_active": 0.2, "fp32_active": 0, "fp16_active": 0, "tensor_active": 0}
HEALTHY = {"gpu_util": 0.9, **PIPES, "dram_active": 0.5, "power_w": 300}
QUIET = {"gpu_util": 0, **PIPES, "fp64_active": 0, "dram_active": 0, "power_w": 55}
SPINNING = QUIET | {"gpu_util": 1, "sm_active": 0.05, "power_w": 70}


def phases(*minutes_and_counters, gpus=4):
    frames, start = [], 0
    for minutes, counters in minutes_and_counters:
        frames.append(node(gpus=gpus, start=start, count=round(6 * minutes), **counters))
        start += 60 * minutes
    return together(*frames)


def levels(activity, sms=None, work=None, **others):
    """Give steady counters of a GPU with all pipes, whose work is in DRAM."""
    counters = {"gpu_util": activity, "sm_active": sms, **dict.fromkeys(PIPES, 0), "dram_active": work, **others}
    return {name: value for name, value in counters.items() if value is not None}


def from_array(activity, step=10):
    """Make samples from an array that has a row of activities for each GPU."""
    gpus, count = activity.shape
    time = pl.from_epoch(pl.Series(np.tile(T0 + step * np.arange(count), gpus))).dt.replace_time_zone("UTC")
    columns = {"gpu": np.repeat(np.arange(gpus), count), "gpu_util": activity.ravel().astype(float)}
    return pl.DataFrame({"time": time, "node": "n1", **columns})


def judged(cases, **options):
    """Give each case's row, as a job on nodes of its own. Its findings name the nodes as the case does."""
    frames = [
        samples.with_columns(pl.format(f"case{number}-{{}}", "node").alias("node"), job_id=pl.lit(name))
        for number, (name, samples) in enumerate(cases.items())
    ]
    rows = gt.characterize(pl.concat(frames, how="diagonal_relaxed"), **options).to_dicts()
    for finding in (finding for row in rows for finding in row["finding_details"] if finding["where"]):
        finding["where"] = [name.partition("-")[2] for name in finding["where"]]
    return {row["job_id"]: row for row in rows}
