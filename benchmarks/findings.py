"""How well the findings recover the simulator's planted problems, and how its default mix comes out.

python benchmarks/findings.py [SEED]
"""

import sys
import tempfile
import warnings
from pathlib import Path

import polars as pl

import gputelemetry as gt
from gputelemetry.simulate import Machine


def job_table(machine: Machine, folder: Path) -> pl.DataFrame:
    (folder / "sacct.txt").write_text(machine.sacct())
    return gt.characterize(
        gt.ingest(machine.frames(), folder / "store", jobs=folder / "sacct.txt", slice_seconds=86_400)
    )


def scores(seed: int, folder: Path) -> pl.DataFrame:
    """For each finding: how often it was planted, and the precision and recall."""
    machine = Machine(nodes=14, hours=860, seed=seed, trouble=5)
    planted, found = (
        table.select("job_id", "attempt", id="findings").explode("id").with_columns(pl.lit(True).alias(name))
        for name, table in (("planted", machine.truth()), ("found", job_table(machine, folder)))
    )
    both = planted.join(found, on=["job_id", "attempt", "id"], how="full", coalesce=True)
    hits = (pl.col("planted") & pl.col("found")).sum()
    return (
        both.group_by("id")
        .agg(cases=pl.sum("planted"), precision=hits / pl.sum("found"), recall=hits / pl.sum("planted"))
        .sort("id")
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", gt.TelemetryWarning)
    seed = int(sys.argv[1]) if sys.argv[1:] else 0
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second, pl.Config(tbl_rows=30):
        print(scores(seed, Path(first)))
        study = gt.study(job_table(Machine(nodes=128, hours=96, seed=seed), Path(second)))
        print(study.classes, study.pipes, study.sizes, study.memory_requests, study.unused.filter(gpus="4"), sep="\n")
        print(study.correlations.filter(first="gpu_util"))
