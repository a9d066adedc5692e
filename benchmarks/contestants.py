"""The product and its rivals. Each runs in a process of its own, and does its imports before the clock starts.

A contestant takes its arguments as text, most often the data folder, and returns the function to time.
"""

import json
import runpy
import shutil
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

Timed = Callable[[], Any]
warnings.simplefilter("ignore")


def _slices(data: str | Path) -> list[str]:
    manifest = json.loads(Path(data, "store/manifest.json").read_text())
    return [str(Path(data, "store") / entry["file"]) for entry in manifest["slices"]]


def _dump_types(data: str | Path) -> dict[str, bool]:
    """Whether each column of the dump is a float. The rivals are told, so that they need not guess."""
    with min(Path(data, "ldms").iterdir()).open() as dump:
        names, cells = (dump.readline().strip("#\n").split(",") for _ in range(2))
    return {name: "." in cell for name, cell in zip(names, cells, strict=True)}


def command(*arguments: str) -> Timed:
    """A whole command, with its imports on the clock."""

    def run() -> None:
        sys.argv[1:] = arguments
        try:
            runpy.run_module("gputelemetry", run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise

    return run


def import_polars() -> Timed:
    return lambda: __import__("polars")


def characterize(source: str | Path, **options: bool) -> Timed:
    import pyarrow.parquet  # noqa: F401 - imported on first use otherwise

    from gputelemetry import characterize

    return lambda: characterize(source, progress=False, **options)


def recompute(data: str | Path) -> Timed:
    return characterize(Path(data, "store"), recompute=True)


def release_characterize(release: str, source: str) -> Timed:
    sys.path.insert(0, release)
    return characterize(source)


def release_ingest(release: str, data: str) -> Timed:
    sys.path.insert(0, release)
    return _ingest(Path(data), "release-store", Path(data, "sacct.txt"))


def duckdb_statement(data: str | Path) -> Timed:
    import duckdb

    def run() -> Any:
        with duckdb.connect() as connection:
            connection.execute("set preserve_insertion_order = false; set enable_progress_bar = false")
            connection.read_parquet(_slices(data)).create_view("stored")
            connection.execute(
                "create view samples as select * exclude (time, job_id), epoch_us(time) // 1000 as t from stored"
            )
            connection.read_parquet(str(Path(data, "allocations.parquet"))).create("allocations")
            return connection.sql(Path(__file__).with_name("job_table.sql").read_text()).pl()

    import polars  # noqa: F401

    return run


def pandas_loop(data: str | Path) -> Timed:
    """What a careful pandas user writes: index by node and time once, then slice out each job and group it."""
    import pandas as pd
    import pyarrow.parquet as pq

    pipes = ["fp64_active", "fp32_active", "fp16_active", "tensor_active"]

    def one_job(job: pd.DataFrame, start: pd.Timestamp, counters: list[str]) -> dict[str, float]:
        by_gpu = job.groupby("series", sort=False)
        means, peaks = by_gpu[counters].mean(), by_gpu[["gpu_util", "hbm_used_mib"]].max()
        used = means["gpu_util"] > 0.005
        window = (job.index - start) // pd.Timedelta(seconds=60)
        windows = job.groupby([window, "series"], sort=False)["gpu_util"].mean().groupby(level=0)
        mean, peak = windows.mean(), windows.max()
        work = job["work"].astype("float64").sum()
        return {
            **means.mean().add_suffix("_mean"),
            "activity_mean": means["gpu_util"].mean(),
            "unused_gpus": (~used).sum(),
            "temporal_imbalance": (1 - means["gpu_util"] / peaks["gpu_util"])[used].max(),
            "spatial_imbalance": (1 - mean / peak)[peak > 0.005].mean(),
            "hbm_peak_mib": peaks["hbm_used_mib"].max(),
            "compute_share": job["compute"].astype("float64").sum() / work if work else None,
            "energy_j": by_gpu["energy_j"].diff().clip(lower=0).sum(),
        }

    def run() -> Any:
        import numpy as np

        names = [
            name
            for name in pq.read_schema(_slices(data)[0]).names
            if name not in ("job_id", "hbm_total_mib", "throttle_reasons")
        ]
        samples = pq.read_table(_slices(data), columns=names, read_dictionary=["node"]).to_pandas()
        counters = [name for name in names if name not in ("time", "node", "gpu", "energy_j")]
        pipe = np.fmax.reduce([samples[name].to_numpy() for name in pipes])
        samples["work"] = np.fmax(pipe, samples["dram_active"])
        samples["compute"] = np.where(pipe > samples["dram_active"], pipe, 0)
        samples["series"] = samples["node"].cat.codes.astype("int32") * 8 + samples.pop("gpu")
        nodes = samples.pop("node")
        by_node = {
            node: rows.sort_index(kind="stable") for node, rows in samples.set_index("time").groupby(nodes.array)
        }
        rows = []
        for job_id, held in pd.read_parquet(Path(data, "allocations.parquet")).groupby("job_id"):
            start, end = (pd.Timestamp(held[name].iloc[0], unit="ms", tz="UTC") for name in ("start_t", "end_t"))
            frames = [by_node[node] for node in held["node"]]
            job = pd.concat([frame.iloc[slice(*frame.index.searchsorted([start, end]))] for frame in frames])
            if len(job):
                rows.append({"job_id": job_id, **one_job(job, start, counters)})
        return pd.DataFrame(rows)

    return run


def decode_only(data: str | Path) -> Timed:
    """Decode the columns that `characterize` reads, a row group at a time on every core, and keep nothing."""
    import os

    import pyarrow.parquet as pq

    def decode(path: str) -> None:
        with pq.ParquetFile(path, read_dictionary=["node"], pre_buffer=False) as file:
            names = [name for name in file.schema_arrow.names if name != "job_id"]
            for group in range(file.num_row_groups):
                file.read_row_group(group, names, use_threads=False)

    def run() -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(decode, _slices(data)))

    return run


def _ingest(data: Path, store: str, jobs: Path | None) -> Timed:
    from gputelemetry import ingest

    shutil.rmtree(data / store, ignore_errors=True)
    if (data / "store-before").exists():
        shutil.copytree(data / "store-before", data / store)
    return lambda: ingest(data / "ldms", data / store, jobs=jobs, progress=False)


def ingest(data: str) -> Timed:
    return _ingest(Path(data), "timed-store", None)


def csv_to_job_table(data: str) -> Timed:
    steps = _ingest(Path(data), "timed-store", Path(data, "sacct.txt")), characterize(Path(data, "timed-store"))
    return lambda: [step() for step in steps]


def parse_only(data: str | Path) -> Timed:
    import polars as pl

    schema = {name: pl.Float64 if is_float else pl.Int64 for name, is_float in _dump_types(data).items()}
    schema = pl.Schema(schema | {"ProducerName": pl.String})

    def run() -> None:
        for path in sorted(Path(data, "ldms").iterdir()):
            pl.read_csv(path, has_header=False, skip_lines=1, schema=schema, quote_char=None)

    return run


def duckdb_copy(data: str, compression: str) -> Timed:
    import duckdb

    types = {name: "DOUBLE" if is_float else "BIGINT" for name, is_float in _dump_types(data).items()}
    types["ProducerName"] = "VARCHAR"
    (target := Path(data, f"copy-{compression}.parquet")).unlink(missing_ok=True)

    def run() -> None:
        with duckdb.connect() as connection:
            connection.execute("set preserve_insertion_order = false; set enable_progress_bar = false")
            connection.execute(
                "copy (from read_csv($dumps, header = true, auto_detect = false, quote = '', columns = $types))"
                f" to $target (format parquet, compression {compression})",
                {"dumps": str(Path(data, "ldms/*")), "types": types, "target": str(target)},
            )

    return run


def ingest_simulator(folder: str, nodes: str, hours: str) -> Timed:
    """Feed `ingest` straight from the simulator, whose own time and memory are part of the result.

    The hour after is left in `next.csv`, with `next-sacct.txt`.
    """
    from history import HOUR, write_records

    from gputelemetry import ingest
    from gputelemetry.simulate import Machine

    (data := Path(folder)).mkdir()
    machine = Machine(nodes=int(nodes), hours=int(hours) + 2, sampled_hours=int(hours) + 1)
    first = next(frames := machine.frames())
    now = (first["time_us"][0] // 10**6 // HOUR + int(hours)) * HOUR
    (data / "now").write_text(str(now))
    write_records(machine, data, now)

    def until_now() -> Any:
        with (data / "next.csv").open("wb") as later:
            for rows in chain([first], frames):
                if rows["time_us"][0] < now * 10**6:
                    yield rows
                else:
                    rows.write_csv(later, include_header=not later.tell())

    return lambda: ingest(until_now(), data / "store", jobs=data / "sacct.txt", progress=False)


def one_trace(data: str) -> Timed:
    """Fetch the one-node job in the middle of the store that lasted nearest to an hour."""
    import polars as pl

    from gputelemetry import Store

    store = Store(Path(data, "store"))
    slices = json.loads(Path(data, "store/manifest.json").read_text())["slices"]
    seconds = (pl.col("end") - pl.col("start")).dt.total_seconds()
    jobs = store.jobs().filter(
        pl.col("gpus") == 4,
        pl.col("job_id").is_unique(),
        pl.col("start").dt.epoch("us").is_between(slices[len(slices) // 3]["start"], slices[-2]["start"]),
        seconds >= 3600,
    )
    job_id = jobs.sort(seconds)["job_id"][0]

    def run() -> None:
        assert store.trace(job_id).height > 1300

    return run
