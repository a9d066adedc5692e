"""Measure gputelemetry beside its rivals, on simulated data. docs/performance.md has the method and results.

python benchmarks/run.py                     duckdb, release, traces, awkward and large
python benchmarks/run.py traces large        only these
python benchmarks/run.py all --nodes 128     every measure, on a smaller machine
python benchmarks/run.py --month             history, for 30 days: it needs 70 GB of scratch space

history    from the history against --recompute; one more hour; pruning
duckdb     from CSV to the job table, and --recompute, against DuckDB
release    reading samples, against the release
traces     a folder of small traces, against the release
awkward    a file for each node, and JSON lines, against tidy dumps
large      the memory of classify on a file of 1.4 GB
others     pandas, bare parsing and decoding, the store's size, start-up, and fetching one job
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import awkward
import contestants
import polars as pl
import small_traces
from history import measure_history, write_records
from measure import MOST_GB, Scores, size_of

import gputelemetry as gt
from gputelemetry.simulate import Machine

PROJECT = Path(__file__).resolve().parents[1]
RELEASE = "469e592"
NODES, MONTH_HOURS, TRACES, LARGE_BYTES = 1792, 720, 2000, 1.4e9
USUAL = ["duckdb", "release", "traces", "awkward", "large"]
EVERY = ["history", *USUAL, "others"]
COMPARED = ("activity_mean", "unused_gpus", "temporal_imbalance", "spatial_imbalance", "hbm_peak_mib", "energy_j")


def prepare(data: Path, machine: Machine) -> Path:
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
    return data


def check_agreement(data: Path, rival: str) -> None:
    ours = contestants.recompute(data)().filter(pl.col("coverage") > 0)
    ours = ours.with_columns(job_id=pl.format("{}#{}", "job_id", "attempt"))
    theirs = pl.DataFrame(getattr(contestants, rival)(data)())
    both = ours.join(theirs, on="job_id", validate="1:1")
    assert both.height == ours.height == theirs.height, f"{rival} has other jobs"
    # The rivals give a compute share even where we call the class unknown, and 0 J for a single sample.
    for name in (*COMPARED, "compute_share"):
        rows = both if name in COMPARED[:-1] else both.drop_nulls(name)
        mine, other = rows[name].cast(pl.Float64), rows[f"{name}_right"].cast(pl.Float64)
        agrees = mine.is_close(other, rel_tol=1e-4, abs_tol=1e-5).fill_null(mine.is_null() & other.is_null())
        assert agrees.all(), f"{rival} disagrees on {name}: {rows.filter(~agrees)['job_id'].to_list()}"
    print(f"  {rival} agrees with us on {both.height:,} jobs of clean data", flush=True)


@dataclass
class Benchmark:
    """A method for each measure. The number of traces and the large file's size go with the number of nodes."""

    scratch: Path
    nodes: int
    hours: int
    repeats: int | None
    scores: Scores

    @cached_property
    def _clean(self) -> Path:
        return prepare(self.scratch / "clean", Machine(nodes=min(self.nodes, 128), hours=4, faults=False))

    @cached_property
    def _machine(self) -> Machine:
        return Machine(nodes=self.nodes, hours=MONTH_HOURS, sampled_hours=self.hours)

    @cached_property
    def _dumps(self) -> Path:
        print(f"  {self.hours} hours with gaps, sentinels and resets, and a month's job records", flush=True)
        return prepare(self.scratch / "timed", self._machine)

    @cached_property
    def _release(self) -> Path:
        archive = self.scratch / "release.tar"
        subprocess.run(["git", "archive", "-o", archive, RELEASE, "gputelemetry"], cwd=PROJECT, check=True)
        shutil.unpack_archive(archive, self.scratch / "release")
        for root in (PROJECT, self.scratch / "release"):  # as an install does: some imports are on the clock
            compileall.compile_dir(root / "gputelemetry", quiet=1)
        return self.scratch / "release"

    def _seconds(self, ours: dict[str, tuple], rivals: dict[str, tuple], repeats: int) -> list[float]:
        results = self.scores.race(ours | rivals, self.repeats or repeats, rivals=list(rivals))
        return [result.seconds for result in results.values()]

    def history(self) -> None:
        measure_history(self.scores, self.scratch, self.nodes, self.hours)

    def duckdb(self) -> None:
        print("Against DuckDB", flush=True)
        check_agreement(self._clean, "duckdb_statement")
        data = self._dumps
        whole_way, recomputed, copy, statement = self._seconds(
            {"ingest, then the job table": ("csv_to_job_table", data), "--recompute, in full": ("recompute", data)},
            {"DuckDB's COPY": ("duckdb_copy", data, "snappy"), "DuckDB's statement": ("duckdb_statement", data)},
            repeats=2,
        )
        self.scores.judge("CSV to job table: DuckDB / ours", (copy + statement) / whole_way, least=1.5)
        self.scores.judge("DuckDB's statement / --recompute", statement / recomputed, least=3.5)

    def release(self) -> None:
        print("Reading samples, against the release. Each writes its own store.", flush=True)
        release, own = self._release, self.scratch / "own-records"
        own.mkdir()
        (own / "ldms").symlink_to(self._dumps / "ldms")
        last = gt.Store(self._dumps / "store").scan().select(pl.max("time").dt.epoch("s")).collect().item()
        write_records(self._machine, own, last + 1)
        gt.ingest(own / "ldms", own / "store", jobs=own / "sacct.txt")
        # The first has much to do for jobs without samples. The second shows what the samples alone cost.
        for data, records in ((self._dumps, "a month's records"), (own, "those hours' records")):
            self._seconds({}, {"the release's ingest": ("release_ingest", release, data)}, repeats=1)
            kept, ours, theirs = self._seconds(
                {"from the history": ("characterize", data / "store"), "--recompute, in full": ("recompute", data)},
                {"the release's characterize": ("release_characterize", release, data / "release-store")},
                repeats=9,
            )
            self.scores.judge(f"characterize / the release, {records}", kept / theirs, most=1.15)
            self.scores.judge(f"--recompute / the release, {records}", ours / theirs, most=1.15)

    def traces(self) -> None:
        count = max(TRACES * self.nodes // NODES, 10)
        print(f"{count:,} small traces. The release takes them one by one, and gets a tenth of them.", flush=True)
        for kind, write in (("JSON", small_traces.write_json), ("CSV", small_traces.write_csv)):
            write(every := self.scratch / f"{kind}-traces", count)
            (some := self.scratch / f"some-{kind}-traces").mkdir()
            tenth = [shutil.copy(path, some) for path in sorted(every.iterdir())[::10]]
            ours, theirs = self._seconds(
                {f"{count:,} {kind} traces": ("characterize", every)},
                {f"the release, {len(tenth):,} of them": ("release_characterize", self._release, some)},
                repeats=1,
            )
            self.scores.judge(
                f"a small {kind} trace: the release / ours", theirs / len(tenth) / (ours / count), least=8
            )

    def awkward(self) -> None:
        cases = {awkward.a_file_for_each_node: 2.5, awkward.json_lines: 4}
        awkward.measure_cases(self.scores, self.scratch / "awkward", self.nodes, cases, self.repeats or 1)

    def large(self) -> None:
        path, size = self.scratch / "large.csv", LARGE_BYTES * self.nodes / NODES
        with path.open("wb") as file:
            for rows in Machine(nodes=64, hours=MONTH_HOURS).frames():
                rows.drop("job_id").write_csv(file, include_header=not file.tell())
                if file.tell() >= size:
                    break
        print(f"One job of 64 nodes in a file of {size_of(path) / 1e9:.2f} GB", flush=True)
        result = self.scores.once("classify, with its page", "command", "classify", path, "--html", f"{path}.html")
        self.scores.judge("classify of the large file: peak GB", result.peak_gb, most=MOST_GB)
        path.unlink()

    def others(self) -> None:
        print("Against pandas, and against doing the least", flush=True)
        check_agreement(self._clean, "pandas_loop")
        data, judge = self._dumps, self.scores.judge
        recomputed, ingest, pandas, decode, parse, _ = self._seconds(
            {"--recompute, in full": ("recompute", data), "ingest": ("ingest", data)},
            {name: (name, data) for name in ("pandas_loop", "decode_only", "parse_only")}
            | {"DuckDB's COPY with zstd": ("duckdb_copy", data, "zstd")},
            repeats=1,
        )
        judge("pandas / --recompute", pandas / recomputed)
        judge("--recompute / only decoding", recomputed / decode)
        judge("ingest / only parsing", ingest / parse)
        judge("the store's size / DuckDB's zstd copy", size_of(data / "store") / size_of(data / "copy-zstd.parquet"))
        trace = ("command", "classify", PROJECT / "data/sample/one_job.csv")
        usage, small, _, polars = self._seconds(
            {"--help": ("command", "--help"), "classify of a small trace": trace, "Store.trace": ("one_trace", data)},
            {"import polars": ("import_polars",)},
            repeats=9,
        )
        judge("--help / import polars", usage / polars)
        judge("classify of a small trace / import polars", small / polars)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measures", nargs="*", metavar="MEASURE")
    parser.add_argument("--month", action="store_true", help=f"history, with --hours {MONTH_HOURS}")
    parser.add_argument("--nodes", type=int, default=NODES)
    parser.add_argument("--hours", type=int, default=8, help="of samples, for history, duckdb, release and others")
    parser.add_argument("--repeats", type=int, help="rounds of each race (default: 1 to 9, by how long it takes)")
    parser.add_argument("--scratch", type=Path, help="where to put the data (default: the temporary folder)")
    options = parser.parse_args()
    if options.month:
        options.measures, options.hours = ["history"], MONTH_HOURS
    measures = EVERY if options.measures == ["all"] else options.measures or USUAL
    if unknown := set(measures) - set(EVERY):
        sys.exit(f"there is no measure {min(unknown)}. Choose from: all, {', '.join(EVERY)}.")

    warnings.simplefilter("ignore", gt.TelemetryWarning)  # the simulator plants sentinels
    packages = ("polars", "pyarrow", "numpy", "duckdb", "pandas")
    print(f"{os.cpu_count()} cores; " + ", ".join(f"{name} {version(name)}" for name in packages))
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        benchmark = Benchmark(Path(folder).absolute(), options.nodes, options.hours, options.repeats, Scores())
        for name in measures:
            getattr(benchmark, name)()
    benchmark.scores.sum_up()


if __name__ == "__main__":
    main()
