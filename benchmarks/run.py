"""Race gputelemetry against DuckDB on simulated machines of four shapes, or follow a store through a month.

python benchmarks/run.py [--seed S] [--rows 10e6] [--only KIND]    a few minutes, and 3 GB of TMPDIR
python benchmarks/run.py --month [--days 30] [--nodes 1792]        over half an hour, and 70 GB of TMPDIR

In the race, each contestant runs in a fresh process, in turns, with its imports outside the clock. Both import
the same modules, so their peaks of memory start from the same floor.
"""

import shutil
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl
import rival
from measure import Result, time_function, time_in_turns
from month import follow_month
from shapes import HOUR, KINDS, Shape, draw, seeded_parser

from gputelemetry import characterize, ingest

COMPARED = ("activity_mean", "spatial_imbalance", "temporal_imbalance", "energy_j")
# The statement weighs samples equally and leaves out the energy at a job's edges, so it is near and not equal.
TOLERANCE, TOLERATED_SHARE_OF_JOBS = 0.02, 0.01


def from_dumps(folder: Path) -> None:
    store = ingest(folder / "dumps", folder / "store", jobs=folder / "sacct.txt", progress=False)
    characterize(store, progress=False).write_parquet(folder / "from-history.parquet")


def from_samples(folder: Path) -> None:
    characterize(folder / "store", recompute=True, progress=False).write_parquet(folder / "recomputed.parquet")


def share_disagreeing(ours: Path, theirs: Path) -> float:
    """Give the share of DuckDB's active jobs that our table lacks, or has other figures for."""
    jobs = pl.read_parquet(theirs).cast({"job_id": pl.String}).filter(pl.col("activity_mean") > 0.05)
    is_near = ((pl.col(name) - pl.col(f"{name}_right")).abs() <= TOLERANCE * pl.col(name).clip(1) for name in COMPARED)
    both = jobs.join(pl.read_parquet(ours), on="job_id", how="left")
    return both.select(1 - pl.all_horizontal(is_near).fill_null(False).mean()).item()


def race(kind: str, shape: Shape, rows: float, turns: int, folder: Path) -> bool:
    """Print one shape's figures, and tell whether the job tables agree."""
    sweeps = max(int(rows) // (shape.nodes * shape.gpus_per_node), 600 // shape.interval_s)
    print(
        f"{kind}: {shape.nodes} x {shape.gpus_per_node} GPUs every {shape.interval_s} s"
        f" for {sweeps * shape.interval_s / HOUR:.1f} h; {shape.samplers};"
        f" a file for each {shape.roll_over_s // HOUR} h",
        flush=True,
    )
    rival.write_inputs(folder, shape, sweeps)

    def into_new_store() -> Result:
        shutil.rmtree(folder / "store", ignore_errors=True)
        return time_function(partial(from_dumps, folder))

    def timer(work):
        return partial(time_function, partial(work, folder))

    agrees = True
    for name, our_turn, their_turn, table in (
        ("dumps to job table", into_new_store, timer(rival.from_dumps), "from-history.parquet"),
        ("--recompute", timer(from_samples), timer(rival.from_samples), "recomputed.parquet"),
    ):
        ours, theirs = time_in_turns({"ours": our_turn, "DuckDB": their_turn}, turns).values()
        disagreeing = share_disagreeing(folder / table, folder / "rival.parquet")
        agrees &= disagreeing <= TOLERATED_SHARE_OF_JOBS
        print(
            f"  {name:<19}{theirs.seconds / ours.seconds:5.2f} times DuckDB's speed:"
            f" {ours.seconds:.2f} s and {ours.peak_gb:.2f} GB,"
            f" against {theirs.seconds:.2f} s and {theirs.peak_gb:.2f} GB; {disagreeing:.1%} of jobs disagree",
            flush=True,
        )
    return agrees


def main() -> None:
    parser = seeded_parser(__doc__)
    parser.add_argument("--rows", type=float, default=10e6, help="of each shape in the race")
    parser.add_argument("--only", choices=KINDS, help="race on this shape alone")
    parser.add_argument("--turns", type=int, default=2, help="of each contestant in the race")
    parser.add_argument("--month", action="store_true", help="follow a store through its life, instead of racing")
    parser.add_argument("--days", type=float, default=30, help="of the month")
    parser.add_argument("--nodes", type=int, default=1792, help="of the month's machine")
    options = parser.parse_args()
    print(f"Simulated data, from seed {options.seed}", flush=True)
    if options.month:
        shape = replace(draw("large", options.seed), nodes=options.nodes)
        with tempfile.TemporaryDirectory() as folder:
            is_sound = follow_month(shape, max(round(options.days * 24), 1), Path(folder))
        sys.exit(0 if is_sound else "A step failed.")
    agreements = []
    for kind in [options.only] if options.only else KINDS:
        with tempfile.TemporaryDirectory() as folder:
            agreements.append(race(kind, draw(kind, options.seed), options.rows, options.turns, Path(folder)))
    sys.exit(0 if all(agreements) else "Our job table and DuckDB's disagree.")


if __name__ == "__main__":
    main()
