"""Does a store cost the same in its fifth year? Compares 3 million simulated job records with 70,000.

    python benchmarks/years.py [--records N] [--scratch DIR]

Both stores have the same machine, the same last month of jobs, and samples of the last two days. Each command runs in
a process of its own. It takes about 10 minutes and 3 GB of disk.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from measure import Result, time_command

NOW, HOUR, DAY = 1_772_323_200, 3600, 86_400  # 2026-03-01
NODES, MONTH_RECORDS, SAMPLED = 128, 70_000, 2 * DAY


def jobs(count: int) -> pl.DataFrame:
    """Jobs that follow one another on each node, the newest first. A few last for days, and a few lost their end."""
    each = count // NODES + 30
    lengths = np.random.default_rng(0).lognormal(7.1, 1.5, (each, NODES)).clip(30, 5 * DAY).astype(int)
    lengths[500:] = lengths[500:] * 1.75
    starts = NOW + 4 * HOUR - np.cumsum(lengths + 60, axis=0)
    table = pl.DataFrame({"start": starts.ravel(), "length": lengths.ravel(), "node": np.tile(np.arange(NODES), each)})
    table = table.sort("start", descending=True).with_columns(id=9_000_000 - pl.row_index())
    return table.head(count).sort("start")


def export(table: pl.DataFrame, now: int, path: Path) -> Path:
    end, job = pl.col("start") + pl.col("length"), pl.col("id")
    is_running = (end > now) | (job % 5000 == 0)
    table.filter(pl.col("start") < now).select(
        JobID=job,
        JobIDRaw=job,
        Cluster=pl.lit("simulated"),
        User=pl.format("user{}", job % 397),
        Account=pl.format("m{}", job % 61),
        Partition=pl.lit("gpu"),
        QOS=pl.lit("regular"),
        State=pl.when(is_running).then(pl.lit("RUNNING")).otherwise(pl.lit("COMPLETED")),
        Start="start",
        End=pl.when(is_running).then(pl.lit("Unknown")).otherwise(end.cast(pl.String)),
        ElapsedRaw=end.clip(None, now) - pl.col("start"),
        NodeList=pl.format("nid{}", pl.col("node") + 1000),
        AllocTRES=pl.lit("billing=128,cpu=128,gres/gpu=4,mem=229902M,node=1"),
        Constraints=pl.lit("gpu"),
        JobName=pl.format("run_{}", job),
    ).write_csv(path, separator="|")
    return path


def dump(since: int, until: int, path: Path) -> Path:
    ticks, gpus = pl.DataFrame({"#Time": range(since, until, 60)}), pl.DataFrame({"gpu": range(4 * NODES)})
    noise = pl.row_index().hash() % 100
    ticks.join(gpus, how="cross").select(
        "#Time",
        Time_usec=0,
        ProducerName=pl.format("nid{}", pl.col("gpu") // 4 + 1000),
        gpu_id=pl.col("gpu") % 4,
        gpu_utilization=noise,
        dram_active=noise / 300,
        fp64_active=noise / 200,
        power_usage=80 + 3 * noise,
    ).write_csv(path)
    return path


def costs(count: int, folder: Path) -> dict[str, Result]:
    table, store, found = jobs(count), folder / f"store-{count}", {}
    print(f"{count:,} records over {(NOW - table['start'][0]) / DAY:,.0f} days", file=sys.stderr)
    records, samples = export(table, NOW, folder / "sacct.txt"), dump(NOW - SAMPLED, NOW, folder / "dump.csv")
    found["loading the records"] = time_command("ingest", samples, "--jobs", records, "--store", store)
    hours = []
    for now in range(NOW + HOUR, NOW + 4 * HOUR, HOUR):
        recent = export(table.filter(pl.col("start") + pl.col("length") > now - 2 * DAY), now, folder / "sacct.txt")
        hours.append(
            time_command("ingest", dump(now - HOUR, now, folder / f"{now}.csv"), "--jobs", recent, "--store", store)
        )
    found["an hour's ingest"] = min(hours)
    day = ("--since", "2026-02-28", "--until", "2026-03-01")
    found["one day's report"] = min(time_command("report", store, *day, "-o", folder / "report.html") for _ in range(3))
    found["classify --job"] = min(time_command("classify", store, "--job", table["id"][-2000]) for _ in range(3))
    found["characterize to a file"] = time_command("characterize", store, "-o", folder / "jobs.parquet")
    found["a first prune"] = time_command("prune", store, "--keep", "1d", "--force")
    found["a first backup"] = time_command("backup", store, folder / f"backup-{count}")
    found["the next backup"] = time_command("backup", store, folder / f"backup-{count}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=3_000_000)
    parser.add_argument("--scratch", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        month, years = (costs(count, Path(scratch)) for count in (MONTH_RECORDS, options.records))
    print(f"| | {MONTH_RECORDS:,} records | {options.records:,} records | Time | Memory |\n|---|---|---|---|---|")
    for name, (seconds, memory) in month.items():
        later_seconds, later_memory = years[name]
        cells = (f"{seconds:.2f} s, {memory:.2f} GB", f"{later_seconds:.2f} s, {later_memory:.2f} GB")
        print(f"| {name} | {' | '.join(cells)} | {later_seconds / seconds:.2f} × | {later_memory / memory:.2f} × |")


if __name__ == "__main__":
    main()
