"""Follow a store's life, for `run.py --month`: ingest, ask, add an hour, recompute, prune, and ask again."""

import math
import shutil
from datetime import timedelta
from functools import partial
from itertools import chain
from pathlib import Path

import polars as pl
from measure import Result, size_of, time_command, time_function, time_program
from polars.testing import assert_frame_equal
from shapes import HOUR, Shape, write_records

import gputelemetry as gt

PLAIN_MEAN = """import sys, polars as pl, gputelemetry as gt
gt.Store(sys.argv[1]).scan().group_by("node", "gpu").agg(pl.mean("gpu_util")).collect(engine="streaming")"""


def ingest_simulator(shape: Shape, hours: int, folder: Path) -> None:
    """Feed `ingest` straight from the simulator, since a month's CSV would take hundreds of gigabytes.

    The hour after is left in `next.csv`.
    """
    folder.mkdir()
    machine = shape.machine_with_an_hour_more(hours)
    first = next(frames := machine.frames())
    now = (first["time_us"][0] // 10**6 // HOUR + hours) * HOUR
    write_records(machine, folder, now)

    def until_now():
        with (folder / "next.csv").open("wb") as later:
            for rows in chain([first], frames):
                if rows["time_us"][0] < now * 10**6:
                    yield rows
                else:
                    rows.write_csv(later, include_header=not later.tell())

    gt.ingest(until_now(), folder / "store", jobs=folder / "sacct.txt", progress=False)


def follow_month(shape: Shape, hours: int, scratch: Path) -> bool:
    """Run each step once, printing its figures at once, and tell whether all went well."""
    print(f"{shape.nodes:,} nodes for {hours} hours; {shape.samplers}", flush=True)
    long, short, short_hours = scratch / "long", scratch / "short", max(hours // 30, 1)
    store, seconds = long / "store", {}

    def step(name: str, *arguments, against: str | None = None, timer=time_command) -> None:
        try:
            result = timer(*arguments)
        except Exception as error:  # it must not throw away the time that went into the store
            print(f"FAILED: {error}")
            result = Result(math.nan, math.nan)
        seconds[name] = result.seconds
        ratio = f"{result.seconds / seconds[against]:8.3f} times as long as {against}" if against else ""
        print(f"  {name:<40}{result.seconds:9.2f} s{result.peak_gb:6.2f} GB{ratio}", flush=True)

    def first_ingest(hours: int, folder: Path) -> None:
        work = partial(ingest_simulator, shape, hours, folder)
        step(f"ingest of {hours} h, with the simulator", work, timer=time_function)

    def one_more_hour(folder: Path) -> tuple:
        return "ingest", folder / "next.csv", "--store", folder / "store", "--jobs", folder / "next-sacct.txt"

    into_short, mean, recompute = f"an hour into {short_hours} h", "a plain mean of one counter", "--recompute"
    first_ingest(short_hours, short)
    step(into_short, *one_more_hour(short))
    shutil.rmtree(short)
    first_ingest(hours, long)
    step("an hour into that", *one_more_hour(long), against=into_short)
    print("  " + ", ".join(f"{part.name} {size_of(part) / 1e6:,.1f} MB" for part in sorted(store.glob("*/"))))

    step(mean, PLAIN_MEAN, store, timer=time_program)
    step(recompute, "characterize", store, "--recompute", "-o", long / "recomputed.parquet", against=mean)
    step("job table from the history", "characterize", store, "-o", long / "history.parquet", against=recompute)
    step("HTML report", "report", store, "-o", long / "report.html", against=recompute)
    step("gpus", "gpus", store, against=recompute)

    whole = size_of(store)
    last = gt.Store(store).scan().select(pl.max("time")).collect(engine="streaming").item()
    step("prune", "prune", store, "--before", (last + timedelta(days=1)).isoformat(), against=recompute)
    print(f"  pruning left {size_of(store) / 1e6:,.1f} MB, or {size_of(store) / whole:.2%} of the store")
    step("job table after pruning", "characterize", store, "-o", long / "pruned.parquet", against=recompute)
    step("HTML report after pruning", "report", store, "-o", long / "report.html", against=recompute)

    pruned = pl.read_parquet(long / "pruned.parquet")
    assert_frame_equal(pruned, pl.read_parquet(long / "recomputed.parquet"), rel_tol=1e-6)
    print(f"  the pruned store agrees with --recompute on {pruned.height:,} jobs")
    return not any(map(math.isnan, seconds.values()))
