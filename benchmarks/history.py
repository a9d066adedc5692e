"""A store's life: ingest, ask, add an hour, recompute, prune, and ask again. Each step is a command, run once."""

import shutil
from datetime import UTC, datetime
from pathlib import Path

import polars as pl
from measure import Scores, size_of
from polars.testing import assert_frame_equal

from gputelemetry.simulate import Machine

HOUR = 3600


def write_records(machine: Machine, folder: Path, now: int) -> None:
    """Export the jobs as a scheduler would: all of them as they stand `now`, and an hour later those of that hour."""
    records = pl.read_csv(machine.sacct().encode(), separator="|", infer_schema=False)
    start, end = pl.col("Start").cast(pl.Int64), pl.col("End").cast(pl.Int64, strict=False).fill_null(2**40)
    for name, since, until in (("sacct.txt", 0, now), ("next-sacct.txt", now, now + HOUR)):
        running = {"End": pl.lit("Unknown"), "State": pl.lit("RUNNING"), "ElapsedRaw": (until - start).cast(pl.String)}
        export = records.filter(start < until, end >= since).with_columns(
            pl.when(end > until).then(value).otherwise(field).alias(field) for field, value in running.items()
        )
        export.write_csv(folder / name, separator="|")


def measure_history(scores: Scores, scratch: Path, nodes: int, hours: int) -> None:
    print(f"A store of {hours} hours, straight from the simulator", flush=True)
    long, short, short_hours = scratch / "long", scratch / "short", max(hours // 30, 1)
    store = long / "store"

    def job_table(name: str, file: str, *flags: str) -> float:
        return scores.once(name, "command", "characterize", store, "-o", long / file, *flags).seconds

    def report(name: str) -> float:
        return scores.once(name, "command", "report", store, "-o", long / "report.html").seconds

    def one_more_hour(data: Path, span: int) -> float:
        arguments = (data / "next.csv", "--store", data / "store", "--jobs", data / "next-sacct.txt")
        return scores.once(f"one more hour into {span} h", "command", "ingest", *arguments).seconds

    scores.once(f"ingest of {hours} h, with the simulator", "ingest_simulator", long, nodes, hours)
    print(f"  the store has {size_of(store) / 1e9:.2f} GB", flush=True)
    from_history, page = job_table("job table from the history", "history.parquet"), report("HTML report")
    scores.once("gpus", "command", "gpus", store)

    into_long = one_more_hour(long, hours)
    scores.once(f"ingest of {short_hours} h, with the simulator", "ingest_simulator", short, nodes, short_hours)
    ratio = into_long / one_more_hour(short, short_hours)
    scores.judge(f"one more hour: into {hours} h / into {short_hours} h", ratio, most=1.5)
    shutil.rmtree(short)

    recomputed = job_table("job table with --recompute", "recomputed.parquet", "--recompute")
    scores.judge(f"{hours} h: --recompute / job table from the history", recomputed / from_history, least=40)
    scores.judge(f"{hours} h: --recompute / HTML report", recomputed / page, least=12)

    samples, end = size_of(store / "slices"), datetime.fromtimestamp(int((long / "now").read_text()) + HOUR, UTC)
    scores.once("prune", "command", "prune", store, "--before", end.isoformat())
    print(f"  {samples / 1e6:,.0f} MB of samples became a store of {size_of(store) / 1e6:,.1f} MB", flush=True)
    scores.judge(f"{hours} h: pruned store, in % of its samples' bytes", 100 * size_of(store) / samples, most=2)
    job_table("job table after pruning", "pruned.parquet")
    report("HTML report after pruning")
    try:
        pruned = pl.read_parquet(long / "pruned.parquet")
        assert_frame_equal(pruned, pl.read_parquet(long / "recomputed.parquet"), rel_tol=1e-6)
        print(f"  the pruned store agrees with --recompute on {pruned.height:,} jobs", flush=True)
    except (AssertionError, OSError) as error:
        print(f"FAILED: the pruned store differs from --recompute: {error}", flush=True)
    shutil.rmtree(long)
