"""Where a machine's GPU-hours and energy went, and whom to talk to. These keep every job."""

from typing import Any

import polars as pl

from gputelemetry.core.schema import HOUR, HOURS
from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure, printable
from gputelemetry.insight.rules import BY_ID
from gputelemetry.insight.workload import by_class, having, share_of, totals, with_shares

HOUR_MEANINGS = {
    "busy": "GPUs at work",
    "imbalance": "waiting for the job's busiest GPU",
    "stalled": "even the busiest GPU was waiting",
    "startup": "before the job's first work",
    "tail": "after the job's last work",
    "unused": "GPUs that the job never used",
    "unobserved": "no samples, or none that can be trusted",
}
_SUMMARIES = {name: rule.summary for name, rule in BY_ID.items()}
_DAY = 24 * HOUR
JOULES_PER_KWH = 3.6e6
_HARDWARE_FINDINGS = ("dead_counters", "stale_counters", "energy_mismatch", "throttled")


def kwh() -> pl.Expr:
    return pl.when(pl.col("energy_j").count() > 0).then(pl.col("energy_j").sum() / JOULES_PER_KWH).alias("kwh")


def hours(jobs: pl.DataFrame) -> pl.DataFrame:
    spent = [(part, meaning, float(jobs[f"hours_{part}"].sum())) for part, meaning in HOUR_MEANINGS.items()]
    return pl.DataFrame(spent, ["part", "meaning", "gpu_hours"], orient="row").with_columns(share=share_of("gpu_hours"))


def allocation(jobs: pl.DataFrame) -> pl.DataFrame:
    table = by_class(jobs, kwh(), pl.col("energy_j").null_count().alias("jobs_without_energy"))
    return table.with_columns(kwh_share=share_of("kwh"))


def each_finding(jobs: pl.DataFrame) -> pl.DataFrame:
    """A row for each finding of each job."""
    rows = jobs.select("job_id", "attempt", "name", "user", "account", "finding_details").with_row_index("row")
    return rows.explode("finding_details").unnest("finding_details")


def findings(jobs: pl.DataFrame) -> pl.DataFrame:
    at_stake = pl.when(pl.col("gpu_hours").count() > 0).then(pl.col("gpu_hours").sum())
    table = each_finding(jobs).group_by("id", "about").agg(at_stake, jobs=pl.len())
    table = table.select("id", "about", pl.col("id").replace(_SUMMARIES).alias("meaning"), "jobs", "gpu_hours")
    return table.sort("about", "gpu_hours", "jobs", "id", descending=True, nulls_last=True)


def recoverable() -> pl.Expr:
    """The GPU-hours at stake in a job's advice. Faults of the data are never held against anyone."""
    finding = pl.element().struct
    at_stake = pl.col("finding_details").list.eval(finding["gpu_hours"].filter(finding["about"] == "job")).list.sum()
    return pl.min_horizontal(at_stake, "gpu_hours").alias("recoverable_gpu_hours")


def ranking(jobs: pl.DataFrame, who: str) -> pl.DataFrame:
    """Users or accounts by recoverable GPU-hours, each with a message that can be pasted into a ticket."""
    jobs = having(jobs, who, f"a record that names its {who}").with_columns(recoverable())
    table = (
        jobs.group_by(who)
        .agg(*totals(), pl.col("recoverable_gpu_hours").sum())
        .filter(pl.col("recoverable_gpu_hours") > 0)
    )
    advice = each_finding(jobs).filter(pl.col("about") == "job", pl.col("gpu_hours") > 0)
    causes = (
        advice.sort("gpu_hours", "job_id", descending=True)
        .group_by(who, "id")
        .agg(pl.col("gpu_hours").sum(), pl.col("job_id", "name", "evidence", "advice").first(), jobs=pl.len())
        .sort("gpu_hours", "id", descending=True)
        .group_by(who)
        .agg(causes=pl.struct(pl.exclude(who)).head(3))
    )
    table = table.join(causes, on=who).sort("recoverable_gpu_hours", who, descending=[True, False])
    rows = table.to_dicts()
    return table.drop("causes").with_columns(
        recoverable_share=pl.col("recoverable_gpu_hours") / pl.col("gpu_hours"),
        main_finding=pl.Series([row["causes"][0]["id"] for row in rows], dtype=pl.String),
        evidence=pl.Series([_example(row["causes"][0]) for row in rows], dtype=pl.String),
        ticket=pl.Series([_ticket(row, who) for row in rows], dtype=pl.String),
    )


def _example(cause: dict[str, object]) -> str:
    name = f" ({cause['name']})" if cause["name"] else ""
    return printable(f"Job {cause['job_id']}{name}: {cause['evidence']}")


def _ticket(row: dict[str, Any], who: str) -> str:
    paragraphs = [
        f"{who.capitalize()}: {printable(row[who])}",
        f"Your {counted(row['jobs'], 'GPU job')} held {figure(row['gpu_hours'])} GPU-hours. The telemetry suggests"
        f" that up to {figure(row['recoverable_gpu_hours'])} of them could be put to better use.",
    ]
    for cause in row["causes"]:
        others = f", and so did {counted(cause['jobs'] - 1, 'other')}" if cause["jobs"] > 1 else ""
        paragraphs.append(
            f"One job {_SUMMARIES.get(cause['id'], cause['id'])}{others} ({figure(cause['gpu_hours'])} GPU-hours).\n"
            f"  {_example(cause)}\n  To try: {cause['advice']}"
        )
    closing = "This comes from sampled counters. If there is a good reason for it, just tell us."
    return "\n\n".join([*paragraphs, closing])


def daily(jobs: pl.DataFrame) -> pl.DataFrame:
    """By day in UTC. A job that spans days is spread evenly over its time."""
    start, end = (pl.col(name).cast(pl.Int64) for name in ("start", "end"))
    spread = (
        having(jobs, "start", "clock times")
        .select("start", "end", "gpu_hours", *HOURS, "energy_j", recoverable())
        .with_columns(day=pl.int_ranges(start // _DAY, pl.max_horizontal(end - 1, start) // _DAY + 1))
        .explode("day")
    )
    midnight = pl.col("day") * _DAY
    share = ((pl.min_horizontal(end, midnight + _DAY) - pl.max_horizontal(start, midnight)) / (end - start)).fill_nan(1)
    amounts = pl.col("gpu_hours", *HOURS, "recoverable_gpu_hours")
    spread = spread.with_columns(amounts * share, pl.col("energy_j") * share)
    return spread.group_by(pl.col("day").cast(pl.Date)).agg(pl.len().alias("jobs"), amounts.sum(), kwh()).sort("day")


def coverage(jobs: pl.DataFrame) -> pl.DataFrame:
    bands = {"95% or more": 0.95, "80 to 95%": 0.8, "50 to 80%": 0.5, "under 50%": 1e-12, "no activity readings": 0}
    names = [*bands, "GPUs not known"]
    band = pl.coalesce(
        *(pl.when(pl.col("coverage") >= least).then(pl.lit(name)) for name, least in bands.items()), pl.lit(names[-1])
    )
    table = jobs.group_by(band.cast(pl.Enum(names)).alias("coverage")).agg(totals())
    return with_shares(table.sort("coverage").cast({"coverage": pl.String}))


def suspect_gpus(jobs: pl.DataFrame) -> pl.DataFrame:
    """GPUs named by findings that point at hardware or samplers, those named in most jobs first."""
    named = each_finding(jobs).filter(pl.col("id").is_in(_HARDWARE_FINDINGS)).explode("where").drop_nulls("where")
    table = named.group_by(gpu="where").agg(
        jobs=pl.col("row").n_unique(),
        findings=pl.col("id").unique().sort().str.join(", "),
        example_job=pl.col("job_id").min(),
    )
    return table.sort("jobs", "gpu", descending=[True, False])
