"""How fast `ingest` is on input that is off its fast path: python benchmarks/awkward.py

Each case is the same simulated two hours of 1,792 nodes, and is shown beside the tidy dumps.
"""

import math
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import polars as pl
from measure import Scores

import gputelemetry as gt
from gputelemetry.simulate import Machine

Case = Callable[[Path, Path], None]  # writes the tidy dumps again, into a folder


def rows_of(dumps: Path) -> pl.DataFrame:
    return pl.read_csv(dumps / "*", infer_schema=False)


def a_file_for_each_node(dumps: Path, target: Path) -> None:
    for (node,), rows in rows_of(dumps).group_by("ProducerName"):
        rows.write_csv(target / node)


def shuffled_rows(dumps: Path, target: Path) -> None:
    rows_of(dumps).sample(fraction=1, shuffle=True, seed=0).write_csv(target / "dcgm")


def a_cut_line_in_every_100_000(dumps: Path, target: Path) -> None:
    for dump in dumps.iterdir():
        lines = dump.read_bytes().splitlines(keepends=True)
        lines[5::100_000] = [line[:40] + b"\n" for line in lines[5::100_000]]
        (target / dump.name).write_bytes(b"".join(lines))


def json_lines(dumps: Path, target: Path) -> None:
    rows = rows_of(dumps).rename({"#Time": "timestamp", "ProducerName": "producer"}).drop("Time_usec")
    rows.with_columns(pl.exclude("producer").cast(pl.Float64)).write_ndjson(target / "dcgm.jsonl")


def rows_that_the_store_has(dumps: Path, target: Path) -> None:
    gt.ingest(dumps, target.parent / "store-before")
    shutil.copytree(dumps, target, dirs_exist_ok=True)


CASES = (a_file_for_each_node, shuffled_rows, a_cut_line_in_every_100_000, json_lines, rows_that_the_store_has)


def measure_cases(scores: Scores, scratch: Path, nodes: int, cases: Mapping[Case, float], repeats: int) -> None:
    """Each case comes with how many times as long as tidy dumps it may take."""
    print("Two hours in awkward forms", flush=True)
    Machine(nodes=nodes, hours=2).write(scratch / "tidy")
    folders = {"tidy dumps": scratch / "tidy"}
    for write in cases:
        (dumps := scratch / write.__name__ / "ldms").mkdir(parents=True)
        write(scratch / "tidy/ldms", dumps)
        folders[write.__name__.replace("_", " ")] = dumps.parent
    results = scores.race({name: ("ingest", data) for name, data in folders.items()}, repeats)
    tidy = results.pop("tidy dumps")
    for (name, result), most in zip(results.items(), cases.values(), strict=True):
        scores.judge(f"ingest: {name} / tidy dumps", result.seconds / tidy.seconds, most=most)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    warnings.simplefilter("ignore", gt.TelemetryWarning)  # the simulator plants sentinels
    with tempfile.TemporaryDirectory() as folder:
        measure_cases(Scores(), Path(folder) / "awkward", 1792, dict.fromkeys(CASES, math.inf), repeats=3)
