"""Simulated traces of a few minutes, a file for each job, laid out as NERSC exports them or as plain CSV."""

import json
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from gputelemetry.simulate import Machine

_MINUTES = 5
_NERSC_COUNTERS = ("gpu_utilization", "dram_active", "fp64_active", "tensor_active", "fb_used", "power_usage")


def _traces(count: int) -> Iterator[tuple[int, pl.DataFrame]]:
    """One or two nodes each. Like real jobs, they share nodes and times."""
    rows = pl.concat(Machine(nodes=count // 8 + 2, hours=2).frames()).select(
        timestamp=pl.from_epoch("time_us", "us").dt.to_string("%Y-%m-%d %H:%M:%S%.6f"),
        hostname=pl.col("ProducerName").cast(pl.String),
        gpu_id="gpu_id",
        **{f"nersc_ldms_dcgm_{name}": f"dcgm_{name}" for name in _NERSC_COUNTERS},
        stretch=pl.col("time_us") // (_MINUTES * 60 * 10**6),
    )
    node = pl.col("hostname").rank("dense")
    traces = rows.with_columns(nodes=node - (node % 4 == 0)).partition_by("stretch", "nodes", include_key=False)
    yield from enumerate(traces[:count], 50_000_000)


def write_json(folder: Path, count: int) -> None:
    folder.mkdir(parents=True)
    for job, rows in _traces(count):
        export = {"job_id": str(job), "userid": f"user{job % 50}", "num_rows": rows.height}
        data = rows.with_row_index().to_dicts()
        (folder / f"job_{job}.json").write_text(json.dumps(export | {"data": data}, indent=2))


def write_csv(folder: Path, count: int) -> None:
    folder.mkdir(parents=True)
    for job, rows in _traces(count):
        rows.rename(lambda name: name.removeprefix("nersc_ldms_")).write_csv(folder / f"job_{job}.csv")
