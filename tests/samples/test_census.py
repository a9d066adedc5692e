"""The spans of a census do not depend on where the samples are cut."""

import random
from itertools import pairwise

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from gputelemetry.core.schema import HOUR, SAMPLES, SECOND
from gputelemetry.samples.census import merge_censuses, take_census


def census_of(rows):
    frame = pl.DataFrame(rows, infer_schema_length=None)
    frame = frame.select(pl.col(name).cast(SAMPLES[name]) for name in frame.columns if frame[name].count())
    return take_census(frame.sort("node", "gpu", "time"))


def changing_rows(rng):
    """Labels, models and UUIDs that change and come back, among rows of other sources, lone rows and long silences."""
    rows = []
    for index, (node, gpu) in enumerate([("a", 0), ("a", 1), ("b", 0)]):
        time, now = index, {}
        for _ in range(60):
            time += rng.choice([10 * SECOND] * 12 + [5 * HOUR, 13 * HOUR])
            for name in ("job_id", "gpu_model", "gpu_uuid"):
                if rng.random() < 0.2:
                    now[name] = rng.choice(["1", "2", None])
            other = {rng.choice(["power_w", "dram_active"]): 0.5}
            own = {"gpu_util": 0.5, "gpu_minor": rng.choice([None] * 9 + ["0"]), **now}
            rows.append({"time": time, "node": node, "gpu": gpu, **(other if rng.random() < 0.3 else own)})
    return sorted(rows, key=lambda row: row["time"])


@pytest.mark.parametrize("seed", range(4))
def test_the_stretches_of_slices_merge_into_those_of_the_whole(seed):
    rng = random.Random(seed)
    rows = changing_rows(rng)
    cuts = [0, *sorted(rng.sample(range(1, len(rows)), 20)), len(rows)]
    parts, whole = [census_of(rows[first:end]) for first, end in pairwise(cuts)], census_of(rows)
    merged = merge_censuses([merge_censuses(parts[:9]), *parts[9:]])
    for table in ("presence", "models", "identities", "labels"):
        assert_frame_equal(getattr(merged, table), getattr(whole, table), check_row_order=False)


def test_only_a_like_row_without_the_label_ends_it():
    counters = ["gpu_util", "power_w", "dram_active", "gpu_util", "gpu_util", "gpu_util"]
    labels = ["7", None, None, "7", None, "7"]
    rows = [{"time": n * 10**6, "node": "a", "gpu": 0, counters[n]: 0.5, "job_id": labels[n]} for n in range(6)]
    assert census_of(rows).labels.select(pl.col("before", "first", "last", "after") // 10**6).rows() == [
        (None, 0, 3, 4),
        (4, 5, 5, None),
    ]
