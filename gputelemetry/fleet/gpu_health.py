"""Which GPUs are sick, what they cost, and whose jobs they held up. docs/reference/gpus.md gives the reasons for the limits."""

import polars as pl

from gputelemetry.core.schema import GPU_HOURS, JOB_KEY
from gputelemetry.diagnosis.time_shares import counted, only_if, percent, sentences
from gputelemetry.fleet.gpu_evidence import each_gpu, within_jobs
from gputelemetry.fleet.like_gpus import stints
from gputelemetry.fleet.workload import known_sum
from gputelemetry.metrics.definitions import ratio, whole

col = pl.col

_SUSPECT_SCORE, _LEAST_LOADED_HOURS = 5, 5 / 60
_LEAST_CLOCK_SPREAD, _LEAST_TEMP_SPREAD_C = 0.005, 2
_SLOW, _VERY_SLOW, _A_LITTLE_SLOW = 0.95, 0.9, 0.99
_HOT_C, _WARM_C = 10, 7

GPU_HEALTH = pl.Schema(
    {
        "gpu": pl.String(),
        "suspect": pl.Boolean(),
        "reason": pl.String(),
        "cost_gpu_hours": pl.Float64(),
        "gpu_model": pl.String(),
        **dict.fromkeys(
            (
                *("loaded_hours", "power_w", "clock_mhz", "clock_ratio", "temp_c", "temp_excess_c", "score"),
                *("slowed_share", "capped_share"),
            ),
            pl.Float64(),
        ),
        **dict.fromkeys(("jobs_held_up", "users_held_up", "jobs_with_faulty_counters", "jobs"), pl.UInt32()),
        "findings": pl.String(),
        "example_job": pl.String(),
    }
)
_OF_SUSPECTS = ("gpu", "jobs", "findings", "example_job", "reason", "cost_gpu_hours", "jobs_held_up", "users_held_up")


def health_table(gpu_hours: pl.LazyFrame, jobs: pl.DataFrame) -> pl.DataFrame:
    """A row for each GPU: the suspects by what they cost, then the others by their `score`."""
    return _examine(gpu_hours, jobs)[0]


def blame_gpus(jobs: pl.DataFrame, gpu_hours: pl.LazyFrame | None) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The jobs, with the imbalance that a sick GPU caused put down to the hardware; and the study's `suspect_gpus`.

    Without `gpu_hours`, a fault that recurs cannot be told from one that passed, so each GPU that is named is listed.
    """
    health, excused = _examine(pl.LazyFrame(schema=GPU_HOURS) if gpu_hours is None else gpu_hours, jobs)
    return _put_down_to_hardware(jobs, excused), health.filter("suspect").select(_OF_SUSPECTS)


def _examine(gpu_hours: pl.LazyFrame, jobs: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The table of GPUs; and the rows of `jobs` whose imbalance is explained, each with the GPUs that explain it."""
    jobs = jobs.select(
        *JOB_KEY, "start", "end", "user", "gpu_model", "finding_details", job_hours=ratio(col("gpu_hours"), col("gpus"))
    ).with_row_index("job")
    held = within_jobs(stints(gpu_hours, jobs), jobs)
    gpus = _with_symptoms(each_gpu(held))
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
        .with_columns(reason=_reason().replace("", None))
        .with_columns(suspect=col("reason").is_not_null())
        .select(col(name).cast(dtype) for name, dtype in GPU_HEALTH.items())
        .sort("suspect", "cost_gpu_hours", "score", "jobs", "gpu", descending=[True] * 4 + [False], nulls_last=True)
    )
    return health, held.filter("explains_imbalance").group_by("job").agg(slow_at=col("gpu").cast(pl.String).sort())


def _with_symptoms(gpus: pl.DataFrame) -> pl.DataFrame:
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
    return (
        gpus.with_columns(score=pl.when(clock.is_not_null() | excess_c.is_not_null()).then(score))
        .with_columns(
            is_slow=stands_out & (is_slow_alone | is_slow_with_heat),
            is_hot=stands_out & ((excess_c >= _HOT_C) | is_slow_with_heat),
            is_straggler=(straggling >= 0.5) & (col("straggling_jobs") >= 5) & (col("straggling_owners") >= 3),
            is_throttled=_recurs("slowed_share", "slowed_jobs", 0.05, alone=0.5),
            is_misread=_recurs("faulty_share", "jobs_with_faulty_counters", 0.2, alone=0.9),
        )
        .with_columns(col(pl.Boolean).fill_null(False))
    )


def _spreads_above(value: pl.Expr, least_spread: float) -> pl.Expr:
    """By how many standard deviations of its model's GPUs. Those come from the median, which the sick do not move."""
    deviation = value - value.median()
    return (deviation / (1.4826 * deviation.abs().median()).clip(least_spread)).over("gpu_model")


def _recurs(share: str, jobs: str, least_share: float, *, alone: float) -> pl.Expr:
    """Whether a fault came in several jobs, or else lasted for the share of time that suffices `alone`."""
    return (col(share) >= alone) | ((col(share) >= least_share) & (col(jobs) >= 3))


def _with_harm(held: pl.DataFrame) -> pl.DataFrame:
    """GPUs in step move at the pace of the slowest, so each loses the time that it does."""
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


def _reason() -> pl.Expr:
    """Empty for a GPU that is not suspect."""
    users = pl.when(col("users_held_up") > 0).then(pl.format(" of {}", counted("users_held_up", "user")))
    texts = {
        "Under load its clock was {} MHz, {} below that of like GPUs.": (
            col("is_slow"),
            whole(col("clock_mhz")),
            percent(1 - col("clock_ratio")),
        ),
        "It ran at {} °C, {} °C above like GPUs at the same power.": (
            col("is_hot"),
            whole(col("temp_c")),
            whole(col("temp_excess_c")),
        ),
        "Heat or a hardware fault held its clocks down {} of the time.": (
            col("is_throttled"),
            percent(col("slowed_share")),
        ),
        "The others waited for it in {} of its jobs on several GPUs.": (
            col("is_straggler") & ~col("is_slow"),
            percent(col("straggling_share")),
        ),
        "It held up {}{}{}.": (
            col("jobs_held_up") > 0,
            counted("jobs_held_up", "job"),
            users.fill_null(""),
            only_if(col("is_named_slow") & ~col("is_slow"), ", at a lower clock than their other GPUs").fill_null(""),
        ),
        "Its counters were faulty in {}, for {} of its time in jobs.": (
            col("is_misread"),
            counted("jobs_with_faulty_counters", "job"),
            percent(col("faulty_share")),
        ),
        "Findings name it in {}.": (
            col("gpu_hours").is_null() & (col("jobs") > col("jobs_held_up")),
            counted("jobs", "job"),
        ),
    }
    return sentences(*(pl.when(applies).then(pl.format(text, *figures)) for text, (applies, *figures) in texts.items()))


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
