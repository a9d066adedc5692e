"""Measure gputelemetry beside its rivals, on simulated data. docs/performance.md has the method and results.

python benchmarks/run.py              about 15 minutes, and 12 GB of scratch space
python benchmarks/run.py --month      also a whole month: 40 minutes and 55 GB more
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import contestants
import polars as pl
from measure import Result, race, race_commands

import gputelemetry as gt
from gputelemetry.simulate import Machine

PROJECT = Path(__file__).resolve().parents[1]
MONTH_HOURS = 720
# Each rival, and how many times faster than it we aim to be.
RIVALS = {"duckdb_statement": 4, "pandas_loop": 30}
COMPARED = (
    "activity_mean",
    "unused_gpus",
    "temporal_imbalance",
    "spatial_imbalance",
    "hbm_peak_mib",
    "energy_j",
)

Verdicts = list[tuple[str, float, str, float]]


def prepare(data: Path, machine: Machine) -> None:
    """Write the dumps and the store, and give the rivals their allocations ready-made."""
    machine.write(data)
    store = gt.ingest(data / "ldms", data / "store", jobs=data / "sacct.txt")
    last = store.scan().select(pl.col("time").max()).collect().item()
    store.jobs().filter(pl.col("gpus") >= 4, pl.col("start") <= last).select(
        job_id=pl.format("{}#{}", "job_id", "attempt"),
        node="hosts",
        start_t=pl.col("start").dt.epoch("ms"),
        end_t=pl.min_horizontal(pl.col("end").dt.epoch("ms"), int(last.timestamp() * 1000) + 1),
    ).explode("node").write_parquet(data / "allocations.parquet")
    print(f"  {store.summary.rows_kept:,} rows, {store.jobs().height:,} job records", flush=True)


def check_agreement(data: Path) -> None:
    ours = contestants.characterize(data)().filter(pl.col("coverage") > 0)
    ours = ours.with_columns(job_id=pl.format("{}#{}", "job_id", "attempt"))
    for rival in RIVALS:
        theirs = pl.DataFrame(getattr(contestants, rival)(data)())
        both = ours.join(theirs, on="job_id", validate="1:1")
        assert both.height == ours.height == theirs.height, f"{rival} has other jobs"
        # The rivals give a compute share even where we call the class unknown, and 0 J for a single sample.
        for name in (*COMPARED, "compute_share"):
            rows = both if name in COMPARED[:-1] else both.drop_nulls(name)
            mine, other = rows[name].cast(pl.Float64), rows[f"{name}_right"].cast(pl.Float64)
            agrees = mine.is_close(other, rel_tol=1e-4, abs_tol=1e-5).fill_null(mine.is_null() & other.is_null())
            assert agrees.all(), f"{rival} disagrees on {name}: {rows.filter(~agrees)['job_id'].to_list()}"
        print(f"  {rival} agrees on {both.height:,} jobs", flush=True)


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file()) or path.stat().st_size


def against_rivals(data: Path, repeats: int) -> Verdicts:
    times = {
        name: run.seconds
        for name, run in race(["characterize", "with_findings", "decode_only", *RIVALS], data, repeats).items()
    }
    writers = ["ingest", "parse_only", "duckdb_copy", "duckdb_copy_zstd"]
    times |= {name: run.seconds for name, run in race(writers, data, repeats).items()}
    sizes = {name: size_of(data / name) for name in ("ldms", "store", "copy-zstd.parquet")}
    print("  " + ", ".join(f"{name} {size / 1e6:,.0f} MB" for name, size in sizes.items()))
    return [
        *((f"{rival} / characterize", times[rival] / times["characterize"], ">=", RIVALS[rival]) for rival in RIVALS),
        ("characterize / decode_only", times["characterize"] / times["decode_only"], "<=", 2.5),
        ("with_findings / characterize", times["with_findings"] / times["characterize"], "<=", 1.5),
        ("ingest / parse_only", times["ingest"] / times["parse_only"], "<=", 2.5),
        ("ingest / duckdb_copy", times["ingest"] / times["duckdb_copy"], "<=", 1),
        ("store size / DuckDB's zstd copy", sizes["store"] / sizes["copy-zstd.parquet"], "<=", 1),
    ]


def at_scale(data: Path, nodes: int, hours: float, repeats: int) -> dict[str, Result]:
    print(f"{hours:g} hours, straight from the simulator", flush=True)
    data.mkdir()
    machine = {"nodes": nodes, "hours": max(hours, MONTH_HOURS), "sampled_hours": hours}
    (data / "machine.json").write_text(json.dumps(machine))
    results = race(["ingest_simulator"], data, 1) | race(
        ["characterize", "with_findings", "decode_only"], data, repeats
    )
    results |= race(["first_trace", "later_trace"], data, 9)
    rows = gt.Store(data / "store").sql("select count(*) from samples").item()
    print(f"  {rows:,} rows in {size_of(data / 'store') / 1e9:.1f} GB", flush=True)
    shutil.rmtree(data)
    return results


def scaling(scratch: Path, nodes: int, hours: float, repeats: int) -> Verdicts:
    small, large = (at_scale(scratch / "scale", nodes, span, repeats) for span in (hours / 10, hours))
    steps = ("ingest_simulator", "characterize", "with_findings")
    return [
        *(
            (f"{step}: {hours:g} h / {hours / 10:g} h", large[step].seconds / small[step].seconds, "<=", 11)
            for step in steps
        ),
        *((f"{step}: peak GB at {hours:g} h", large[step].peak_gb, "<=", 2) for step in steps),
        (
            f"characterize / decode_only at {hours:g} h",
            large["characterize"].seconds / large["decode_only"].seconds,
            "<=",
            2.5,
        ),
        *(
            (f"{call}: ms at {hours:g} h", 1000 * large[call].seconds, "<=", 100)
            for call in ("first_trace", "later_trace")
        ),
    ]


def start_up() -> Verdicts:
    print("Start-up", flush=True)
    command = str(Path(sys.executable).with_name("gputelemetry"))
    times = race_commands(
        {
            "import polars": [sys.executable, "-c", "import polars"],
            "--help": [command, "--help"],
            "classify": [command, "classify", str(PROJECT / "data/sample/one_job.csv")],
        },
        repeats=21,
    )
    targets = {"--help": 1.5, "classify": 3}
    return [(f"{name} / import polars", times[name] / times["import polars"], "<=", targets[name]) for name in targets]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--month", action="store_true", help="also scale from 3 days to 30")
    parser.add_argument("--nodes", type=int, default=1792)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scratch", type=Path, help="where to put the data (default: the temporary folder)")
    options = parser.parse_args()

    packages = ("polars", "pyarrow", "numpy", "duckdb", "pandas")
    print(f"{os.cpu_count()} cores; " + ", ".join(f"{name} {version(name)}" for name in packages))
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        scratch = Path(folder)
        print("Agreement, on clean data", flush=True)
        prepare(scratch / "clean", Machine(nodes=min(options.nodes, 256), hours=6, faults=False))
        check_agreement(scratch / "clean")
        print("8 hours with gaps, sentinels and resets, and a month's job records", flush=True)
        prepare(scratch / "timed", Machine(nodes=options.nodes, hours=MONTH_HOURS, sampled_hours=8))
        verdicts = against_rivals(scratch / "timed", options.repeats)
        shutil.rmtree(scratch / "timed")
        for hours in (80, MONTH_HOURS) if options.month else (80,):
            verdicts += scaling(scratch, options.nodes, hours, min(options.repeats, 3))
    verdicts += start_up()

    print()
    for measure, value, relation, target in verdicts:
        is_met = value >= target if relation == ">=" else value <= target
        print(f"{measure:<42} {value:7.2f}   target {relation} {target:<4g} {'met' if is_met else 'MISSED'}")


if __name__ == "__main__":
    main()
