"""Score how well the findings and the limiter recover what the simulator planted, and show its default mix.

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


def troubled(seed: int, folder: Path) -> pl.DataFrame:
    """Give the job table of a machine with many problems, beside its truth."""
    machine = Machine(nodes=14, hours=400, job_hours=0.4, seed=seed, trouble=8, sick_gpus=["gross"])
    truth = machine.truth().join(machine.diagnosis_truth(), on=["job_id", "attempt"])
    return job_table(machine, folder).join(truth, on=["job_id", "attempt"], suffix="_planted")


def scores(jobs: pl.DataFrame) -> pl.DataFrame:
    """Give how often each finding was planted, and its precision and recall, in the jobs with all counters."""
    jobs = jobs.filter(counters="all")
    planted, found = (
        jobs.select("job_id", "attempt", id=column).explode("id").drop_nulls().with_columns(pl.lit(True).alias(name))
        for name, column in (("planted", "findings_planted"), ("found", "findings"))
    )
    both = planted.join(found, on=["job_id", "attempt", "id"], how="full", coalesce=True)
    hits = (pl.col("planted") & pl.col("found")).sum()
    return (
        both.group_by("id")
        .agg(cases=pl.sum("planted"), precision=hits / pl.sum("found"), recall=hits / pl.sum("planted"))
        .sort("id")
    )


def limiter_scores(jobs: pl.DataFrame) -> pl.DataFrame:
    """Count, for each planted limiter, how often we gave it, gave none, and gave another, with all counters."""
    jobs = jobs.filter(counters="all")
    is_right, is_unknown = pl.col("limiter") == pl.col("limiter_planted"), pl.col("limiter") == "unknown"
    shares = {"right": is_right, "unknown": is_unknown & ~is_right, "wrong": ~is_unknown & ~is_right}
    by_limiter = jobs.drop_nulls("limiter_planted").group_by(planted="limiter_planted")
    return by_limiter.agg(cases=pl.len(), **{name: share.mean() for name, share in shares.items()}).sort("planted")


def candidate_scores(jobs: pl.DataFrame) -> pl.DataFrame:
    """Give, for each choice of counters, how often the planted limiter is the first candidate, and is one at all.

    `wrong` is how often another was stated as proven.
    """
    planted, candidates = pl.col("limiter_planted"), pl.col("limiter_candidates")
    by_counters = jobs.filter(planted != "unknown").group_by("counters")
    return by_counters.agg(
        cases=pl.len(),
        first=candidates.list.first().eq_missing(planted).mean(),
        among=candidates.list.contains(planted).mean(),
        wrong=((pl.col("limiter") != "unknown") & (pl.col("limiter") != planted)).mean(),
    ).sort("counters")


def waiting_scores(jobs: pl.DataFrame) -> pl.DataFrame:
    """Score the jobs whose GPUs spin, for each cause and choice of counters.

    `found` is how often they are `bursty` for checkpoints, or `imbalanced` for a straggler, and `where` how often that
    finding names just the planted GPU. The hours are sums over the planted sums. `stalled_error` is the worst job's
    error in `hours_stalled`, as a share of its GPU-hours.
    """
    is_checkpoint = pl.col("wait") == "checkpoint"
    bursty, imbalanced = (
        pl.col("finding_details").list.filter(pl.element().struct["id"] == name).list.first()
        for name in ("bursty", "imbalanced")
    )
    finding, is_found = pl.col("finding").struct, pl.col("finding").struct["id"].is_not_null()
    waiting = jobs.drop_nulls("wait").with_columns(finding=pl.when(is_checkpoint).then(bursty).otherwise(imbalanced))
    return (
        waiting.group_by("wait", "counters")
        .agg(
            cases=pl.len(),
            found=is_found.mean(),
            where=finding["where"].list.join(" ").eq_missing(pl.col("waited_for")).filter(is_found).mean(),
            **{name: pl.sum(f"hours_{name}") / pl.sum(f"hours_{name}_planted") for name in ("stalled", "imbalance")},
            stalled_error=(
                (pl.col("hours_stalled") - pl.col("hours_stalled_planted")).abs() / pl.col("gpu_hours")
            ).max(),
        )
        .sort("wait", "counters")
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", gt.TelemetryWarning)
    seed = int(sys.argv[1]) if sys.argv[1:] else 0
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second, pl.Config(tbl_rows=30):
        jobs = troubled(seed, Path(first))
        print(f"{jobs.height:,} simulated jobs", scores(jobs), limiter_scores(jobs), sep="\n")
        print(candidate_scores(jobs), waiting_scores(jobs), sep="\n")
        study = gt.study(job_table(Machine(nodes=128, hours=96, seed=seed), Path(second)))
        print(study.classes, study.pipes, study.sizes, study.memory_requests, study.unused.filter(gpus="4"), sep="\n")
        print(study.correlations.filter(first="gpu_util"))
