"""Time `ingest` on untidy forms of the same two simulated hours, and `classify` on one large file.

python benchmarks/awkward.py [--seed S] [--nodes N]    a few minutes, and 5 GB of TMPDIR
"""

import shutil
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl
from measure import Result, size_of, time_command, time_function
from shapes import Shape, draw, seeded_parser

from gputelemetry import TelemetryWarning, ingest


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
    ingest(dumps, target.parent / "store")
    shutil.copytree(dumps, target, dirs_exist_ok=True)


# Each writes the tidy dumps again, into a folder.
CASES = (a_file_for_each_node, shuffled_rows, a_cut_line_in_every_100_000, json_lines, rows_that_the_store_has)


def ingest_dumps(folder: Path) -> None:
    ingest(folder / "ldms", folder / "store", progress=False)


def show(name: str, ours: Result, rival_name: str, rival: Result) -> None:
    ratio = f"{ours.seconds / rival.seconds:6.1f} times as long as {rival_name}"
    print(f"  {name:<32}{ours.seconds:7.2f} s{ours.peak_gb:6.2f} GB{ratio}", flush=True)


def parse(files: Path) -> None:
    pl.scan_csv(files, infer_schema_length=1000).select(pl.all().null_count()).collect(engine="streaming")


def measure_forms(shape: Shape, scratch: Path) -> None:
    shape.machine(hours=2).write(scratch / "tidy")
    dumps = scratch / "tidy/ldms"
    tidy = time_function(partial(ingest_dumps, dumps.parent))
    show("tidy dumps", tidy, "only parsing", time_function(partial(parse, dumps / "*")))
    for write in CASES:
        (target := scratch / write.__name__ / "ldms").mkdir(parents=True)
        write(dumps, target)
        show(write.__name__.replace("_", " "), time_function(partial(ingest_dumps, target.parent)), "tidy dumps", tidy)
        shutil.rmtree(target.parent)


def measure_large_trace(shape: Shape, path: Path) -> None:
    """Classify one job of 64 nodes, in twice as many rows as the dumps have."""
    with path.open("wb") as file:
        for rows in shape.machine(nodes=64, hours=max(shape.nodes / 16, 0.1)).frames():
            rows.drop("job_id").write_csv(file, include_header=not file.tell())
    ours = time_command("classify", path, "--html", path.with_suffix(".html"))
    show(f"classify --html of {size_of(path) / 1e9:.2f} GB", ours, "only parsing", time_function(partial(parse, path)))


if __name__ == "__main__":
    parser = seeded_parser(__doc__)
    parser.add_argument("--nodes", type=int, help="by default, drawn from the seed")
    options = parser.parse_args()
    shape = draw("large", options.seed)
    shape = replace(shape, nodes=options.nodes or shape.nodes)
    print(f"Simulated data, from seed {shape.seed}: {shape.nodes:,} nodes; {shape.samplers}", flush=True)
    warnings.simplefilter("ignore", TelemetryWarning)  # the simulator plants sentinels
    with tempfile.TemporaryDirectory() as folder:
        measure_forms(shape, Path(folder))
        measure_large_trace(shape, Path(folder, "large.csv"))
