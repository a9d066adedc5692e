"""Which GPUs are sick, what they cost, and whose jobs they held up.

docs/reference/gpus.md gives the reasons for the limits.
"""

import polars as pl

from gputelemetry.core.schema import GPU_HOURS, JOB_KEY
from gputelemetry.fleet.gpu_evidence import each_gpu, within_jobs
from gputelemetry.fleet.like_gpus import by_gpu_and_job
from gputelemetry.fleet.workload import known_sum
from gputelemetry.metrics.definitions import ratio

col = pl.col

_SUSPECT_SCORE, _LEAST_LOADED_HOURS = 5, 5 / 60
_LEAST_CLOCK_SPREAD, _LEAST_TEMP_SPREAD_C = 0.005, 2
_SLOW, _VERY_SLOW, _A_LITTLE_SLOW = 0.95, 0.9, 0.99
_HOT_C, _WARM_C = 10, 7
_SEVERAL = 3  # jobs or users, so that no one program is the cause
_STRAGGLING_SHARE, _STRAGGLING_JOBS = (
    0.5,
    5,
)  # of its jobs on several GPUs; chance makes any GPU the busiest now and then
# The share of its time that a fault must last: if it came in several jobs, and if it came in one.
_THROTTLED_SHARES, _MISREAD_SHARES = (0.05, 0.5), (0.2, 0.9)
_MAD_TO_SIGMA = 1.4826  # for a normal distribution

# What makes a GPU suspect. `is_named` is for a table without a history, in which a finding is all there is to go by.
_SIGNS = ("is_slow", "is_hot", "is_throttled", "is_straggler", "has_held_up", "is_misread", "is_named")


def health_table(gpu_hours: pl.LazyFrame, jobs: pl.DataFrame) -> pl.DataFrame:
    """Give a row for each GPU, with what speaks against it: the suspects by their cost, then the rest by `score`."""
    return _examine(gpu_hours, jobs)[0]


def blame_gpus(jobs: pl.DataFrame, gpu_hours: pl.LazyFrame | None) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Put the imbalance that a sick GPU caused down to the hardware. Returns the jobs, and the suspect GPUs.

    Without `gpu_hours`, a fault that recurs cannot be told from one that passed, so each GPU that is named is listed.
    """
    health, excused = _examine(pl.LazyFrame(schema=GPU_HOURS) if gpu_hours is None else gpu_hours, jobs)
    return _put_down_to_hardware(jobs, excused), health.filter("suspect")


def _examine(gpu_hours: pl.LazyFrame, jobs: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Make the table of GPUs, and list the jobs whose imbalance is explained, each with the GPUs that explain it."""
    jobs = jobs.select(
        *JOB_KEY, "start", "end", "user", "gpu_model", "finding_details", job_hours=ratio(col("gpu_hours"), col("gpus"))
    ).with_row_index("job")
    held = within_jobs(by_gpu_and_job(gpu_hours, jobs), jobs)
    gpus = _with_signs_of_faults(each_gpu(held))
    held = _with_harm(held.join(gpus.select("gpu", "is_slow", "is_straggler", usual_clock="clock_ratio"), on="gpu"))
    is_held_up, is_concerned = col("is_held_up"), col("is_held_up") | col("findings").is_not_null()
    harm = held.group_by("gpu").agg(
        cost_gpu_hours=known_sum("cost_gpu_hours"),
        jobs_held_up=is_held_up.sum(),
        users_held_up=col("user").filter(is_held_up).drop_nulls().n_unique(),
        jobs=is_concerned.sum(),
        findings=col("findings").explode().drop_nulls().unique().sort().str.join(", "),
        example_job=col("job_id").filter(is_concerned).min(),
    )
    health = (
        gpus.join(harm, on="gpu")
        .with_columns(col("gpu").cast(pl.String), has_held_up=col("jobs_held_up") > 0)
        .with_columns(is_named=col("gpu_hours").is_null() & (col("jobs") > col("jobs_held_up")))
        .with_columns(suspect=pl.any_horizontal(_SIGNS).fill_null(False))
        .sort("suspect", "cost_gpu_hours", "score", "jobs", "gpu", descending=[True] * 4 + [False], nulls_last=True)
    )
    return health, held.filter("explains_imbalance").group_by("job").agg(slow_at=col("gpu").cast(pl.String).sort())


def _with_signs_of_faults(gpus: pl.DataFrame) -> pl.DataFrame:
    # A job may lower its own clocks, by locking them or by heavy work. It is the GPU's doing if the job's other
    # GPUs were faster, or if it was so for most users.
    own_clock = pl.min_horizontal("clock_in_job", "clock_for_most")
    clock, excess_c = col("clock_ratio"), col("temp_excess_c")
    score = pl.sum_horizontal(
        _spreads_above(-clock, _LEAST_CLOCK_SPREAD), _spreads_above(excess_c, _LEAST_TEMP_SPREAD_C)
    )
    stands_out = (col("score") >= _SUSPECT_SCORE) & (col("loaded_hours") >= _LEAST_LOADED_HOURS)
    is_slow_alone = (pl.max_horizontal(clock, own_clock.fill_null(1)) <= _SLOW) & (
        col("surely_loaded_hours") >= col("loaded_hours") / 2
    )
    is_slow_with_heat = (clock <= _A_LITTLE_SLOW) & (excess_c >= _WARM_C)
    # Many programs give rank 0 more to do, so a GPU is compared with those at its index in other nodes.
    index = col("gpu").cast(pl.String).str.extract(r":(\d+)$")
    straggling = col("straggling_share") - col("straggling_share").median().over(index)
    is_straggler = (straggling >= _STRAGGLING_SHARE) & (col("straggling_jobs") >= _STRAGGLING_JOBS)
    is_straggler &= col("straggling_owners") >= _SEVERAL
    return (
        gpus.with_columns(score=pl.when(clock.is_not_null() | excess_c.is_not_null()).then(score))
        .with_columns(
            is_slow=stands_out & (is_slow_alone | is_slow_with_heat),
            is_hot=stands_out & ((excess_c >= _HOT_C) | is_slow_with_heat),
            is_straggler=is_straggler,
            is_throttled=_recurs("slowed_share", "slowed_jobs", *_THROTTLED_SHARES),
            is_misread=_recurs("faulty_share", "jobs_with_faulty_counters", *_MISREAD_SHARES),
        )
        .with_columns(col(pl.Boolean).fill_null(False))
    )


def _spreads_above(value: pl.Expr, least_spread: float) -> pl.Expr:
    """Count by how many standard deviations a value lies above its model's median, which sick GPUs do not move."""
    deviation = value - value.median()
    return (deviation / (_MAD_TO_SIGMA * deviation.abs().median()).clip(least_spread)).over("gpu_model")


def _recurs(share: str, jobs: str, least_share: float, alone: float) -> pl.Expr:
    """Tell whether a fault came in several jobs, or else lasted for the share of time that suffices `alone`."""
    return (col(share) >= alone) | ((col(share) >= least_share) & (col(jobs) >= _SEVERAL))


def _with_harm(held: pl.DataFrame) -> pl.DataFrame:
    """Add what each GPU cost each job. GPUs in step move at the pace of the slowest, so each loses what that does."""
    lost_share = pl.when("is_slow").then((1 - col("clock_ratio")).clip(0))
    is_slowest = (lost_share > 0) & (pl.coalesce("clock_in_job", "clock_ratio") <= _A_LITTLE_SLOW)
    sets_pace = col("has_peers") & col("is_busiest") & is_slowest.fill_null(False)
    # A job too light to load a GPU has no clock of its own to show.
    is_very_slow = col("is_slow") & (pl.coalesce("clock_ratio", "usual_clock") <= _VERY_SLOW).fill_null(False)
    straggles = (col("is_straggler") | is_very_slow) & col("straggles")
    others = col("used_gpus") - 1
    waiting_hours = pl.coalesce(
        col("waiting_hours") * ratio(col("gpu_hours"), col("job_hours")).fill_null(1),  # the part within the period
        pl.when(sets_pace).then(others * lost_share * col("loaded_hours")),
        pl.when(straggles).then(others * (col("busy_hours") - col("typical_activity") * col("observed_hours"))),
    )
    own_hours = lost_share * col("loaded_hours")
    return held.with_columns(
        is_held_up=col("is_named_slow") | sets_pace | straggles,
        explains_imbalance=straggles | (sets_pace & is_very_slow),
        cost_gpu_hours=pl.coalesce(own_hours + waiting_hours, own_hours, waiting_hours),
    )


def _put_down_to_hardware(jobs: pl.DataFrame, excused: pl.DataFrame) -> pl.DataFrame:
    """Turn the `imbalanced` of those jobs into `slow_gpu`. The hours at stake stay the same."""
    is_turned = pl.field("id") == "imbalanced"
    changes = {
        "about": pl.lit("hardware"),
        "where": col("slow_at"),
        "evidence": pl.format(
            "Its other GPUs waited for {}, which is slow in other jobs too.", col("slow_at").list.join(", ")
        ),
        "advice": pl.lit("The program is not at fault. The centre should check that GPU."),
        "id": pl.lit("slow_gpu"),
    }
    numbered = jobs.with_row_index("job")
    turned = (
        numbered.select("job", "finding_details")
        .join(excused, on="job")
        .explode("finding_details")
        .drop_nulls("finding_details")
        .with_columns(
            col("finding_details").struct.with_fields(
                pl.when(is_turned).then(new).otherwise(pl.field(name)).alias(name) for name, new in changes.items()
            )
        )
        .group_by("job")
        .agg("finding_details", findings=col("finding_details").struct["id"])
    )
    return numbered.update(turned, on="job").drop("job")
