"""Test whether `gpu_health` finds real slow GPUs from clock, temperature and power alone, and how fast it is.

python benchmarks/sick_gpus.py longhorn_sgemm.csv.gz     rank the GPUs of TACC's Longhorn (hal-uw/blox-pal)
python benchmarks/sick_gpus.py                           time a simulated month of 7,168 GPUs
"""

import sys
import tempfile
import time
import warnings
from datetime import timedelta
from pathlib import Path

import polars as pl

import gputelemetry as gt
from gputelemetry.fleet.gpu_health import health_table
from gputelemetry.simulate import Machine

NODES, HOURS, REPEATS = 1792, 6, 120


def longhorn(path: Path, folder: Path) -> pl.DataFrame:
    """Give Longhorn's GPUs in our order, each with its measured `slowdown`, which the store is never told.

    Each run of its benchmark becomes one sample.
    """
    runs = pl.read_csv(path, infer_schema_length=None)
    samples = runs.select(
        time=1_591_000_000 + 240 * pl.int_range(pl.len()).over("uuid"),  # a run takes four minutes
        node="uuid",
        gpu=0,
        sm_clock_mhz="freq",
        gpu_temp_c="temp",
        power_w="pwr",
    )
    timed = runs.group_by(gpu=pl.col("uuid") + ":0").agg(pl.median("perf"))
    slowdowns = timed.select("gpu", slowdown=pl.col("perf") / pl.median("perf") - 1)
    health = gt.gpu_health(gt.ingest(samples, folder / "store"))
    return health.with_row_index("rank", 1).join(slowdowns, on="gpu", maintain_order="left")


def month(folder: Path) -> None:
    """Make a month of history by repeating six simulated hours as other jobs."""
    machine = Machine(nodes=NODES, hours=HOURS, job_hours=1.3, faults=False, sick_gpus=["gross", "subtle"] * 10)
    (folder / "sacct.txt").write_text(machine.sacct())
    store = gt.ingest(machine.frames(), folder / "store", jobs=folder / "sacct.txt")
    hours, jobs, planted = store.gpu_hours().collect(), gt.characterize(store), machine.gpu_truth()
    found = health_table(hours.lazy(), jobs).join(planted, on="gpu", how="left")
    print(found.group_by("sickness").agg(gpus=pl.len(), suspects=pl.sum("suspect")).sort("sickness"))

    def again(table: pl.DataFrame, turn: int) -> pl.DataFrame:
        return table.with_columns(pl.col("job_id") + f".{turn}", pl.col(pl.Datetime) + timedelta(hours=HOURS * turn))

    hours, jobs = (pl.concat(again(table, turn) for turn in range(REPEATS)) for table in (hours, jobs))
    hours.write_parquet(folder / "hours.parquet")
    started, cpu = time.perf_counter(), time.process_time()
    health_table(pl.scan_parquet(folder / "hours.parquet"), jobs)
    took = f"{time.perf_counter() - started:.1f} s, {time.process_time() - cpu:.1f} s of CPU"
    print(f"{hours.height:,} rows and {jobs.height:,} jobs: {took}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", gt.TelemetryWarning)
    with tempfile.TemporaryDirectory() as scratch, pl.Config(tbl_rows=20, float_precision=3):
        if sys.argv[1:]:
            gpus = longhorn(Path(sys.argv[1]), Path(scratch))
            print(gpus.select("rank", "suspect", "score", "clock_ratio", "temp_excess_c", "slowdown").head(15))
            print("The ranks of the four slowest:", gpus.top_k(4, by="slowdown")["rank"].to_list())
            correlation = gpus.select(pl.corr("score", "slowdown", method="spearman")).item()
            print(f"Rank correlation of score and slowdown over {gpus.height} GPUs: {correlation:.2f}")
        else:
            month(Path(scratch))
