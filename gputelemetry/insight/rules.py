"""The findings, as data. Each rule's conditions and evidence are polars expressions over a job's row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import polars as pl

from gputelemetry.core.schema import HOUR, PIPES, SECOND
from gputelemetry.metrics.definitions import ratio, whole

Limits = Mapping[str, float]
col = pl.col


@dataclass(frozen=True, kw_only=True)
class Rule:
    """`about` is "job" for advice to the user, and "data" for faults of the telemetry.

    `applies` gets the `limits`, after a site has changed them. `summary` completes "The job ...".
    """

    id: str
    about: str = "job"
    summary: str
    limits: Limits = field(default_factory=dict)
    applies: Callable[[Limits], pl.Expr]
    unless: tuple[str, ...] = ()
    evidence: pl.Expr
    advice: str
    where: str | None = None
    since: pl.Expr | None = None
    gpu_hours: pl.Expr | None = None


def _percent(fraction: pl.Expr) -> pl.Expr:
    return pl.format("{}%", whole(100 * fraction))


def _minutes(microseconds: pl.Expr) -> pl.Expr:
    return pl.format("{} min", whole(microseconds / (60 * SECOND)))


def _gib(mib: pl.Expr) -> pl.Expr:
    return pl.format("{} GiB", (mib / 1024).round(1))


_START, _DURATION = col("start").cast(pl.Int64), col("elapsed_us")
_WORKING_HOURS = col("hours_busy") + col("hours_imbalance") + col("hours_stalled")
_USED_HOURS = _WORKING_HOURS + col("hours_startup") + col("hours_tail")
_WAITING = ratio(col("hours_imbalance"), col("hours_busy") + col("hours_imbalance"))
_BURSTINESS = 1 - ratio(col("used_activity") * _USED_HOURS, col("running_level") * _WORKING_HOURS)
_HAS_ALL_PIPES = pl.all_horizontal(col(f"{pipe}_mean").is_not_null() for pipe in PIPES)
_MISSING_PIPES = pl.concat_str(
    [pl.when(col(f"{pipe}_mean").is_null()).then(pl.lit(pipe)) for pipe in PIPES], separator=", ", ignore_nulls=True
)
_SPIN_FROM = col("last_work").cast(pl.Int64) + col("interval")
_SPIN_TIME = col("last_sample") + col("interval") - _SPIN_FROM
_ENDS_SPINNING = col("spinning_us") >= 0.45 * _SPIN_TIME * col("used_gpus")
_SPINS_HOT = (col("spinning_w") >= col("idle_below_w")).fill_null(False)
_DIED_MIDWAY = _ENDS_SPINNING & _SPINS_HOT & (_SPIN_TIME >= 600 * SECOND)
# Only the time that was sampled counts: a gap at the start is not a slow start.
_STARTUP, _TAIL = (ratio(col(name) * HOUR, col("used_gpus")) for name in ("hours_startup", "hours_tail"))


def _lasts(time: pl.Expr, limits: Limits) -> pl.Expr:
    return (time >= limits["min_seconds"] * SECOND) & (time >= limits["min_share"] * _DURATION)


RULES = (
    Rule(
        id="idle",
        summary="never used its GPUs",
        applies=lambda limits: col("bound") == "idle",
        evidence=pl.format(
            "Mean activity was {} on its {} observed GPU(s).", _percent(col("activity_mean")), col("unused_gpus")
        ),
        advice="Check that the program is built for GPUs and can see them. If it needs none, run it on CPU nodes.",
        since=_START,
        gpu_hours=col("hours_unused"),
    ),
    Rule(
        id="probable_hang",
        summary="probably hung",
        limits={"min_seconds": 600, "min_share": 0.05},
        applies=lambda limits: _ENDS_SPINNING & ~_SPINS_HOT & _lasts(_SPIN_TIME, limits),
        evidence=pl.format(
            "For the last {} the GPUs ran kernels nonstop, but with no memory traffic or arithmetic{}.",
            _minutes(_SPIN_TIME),
            pl.format(", at {} W", whole(col("spinning_w"))).fill_null(""),
        ),
        advice=(
            "Look in the logs at that time for a rank that failed, and set a timeout on collectives so"
            " that the job ends."
        ),
        since=_SPIN_FROM,
        gpu_hours=pl.min_horizontal(_SPIN_TIME * col("used_gpus") / HOUR, _WORKING_HOURS),
    ),
    Rule(
        id="unused_gpus",
        summary="left GPUs unused",
        limits={"min_gpus": 1},
        applies=lambda limits: (col("used_gpus") > 0) & (col("unused_gpus") >= max(limits["min_gpus"], 1)),
        evidence=pl.format("{} of its {} GPUs did no work.", col("unused_gpus"), col("gpus")),
        advice="Start one rank for each GPU and bind it (srun --gpus-per-task=1), or ask for fewer GPUs."
        " If this is a trace of a whole shared node, the others may not have been yours.",
        where="unused_at",
        since=_START,
        gpu_hours=col("hours_unused"),
    ),
    Rule(
        id="imbalanced",
        summary="loaded its GPUs unevenly",
        limits={"min_imbalance": 0.2, "min_seconds": 120},
        applies=lambda limits: (_WAITING >= limits["min_imbalance"]) & (_DURATION >= limits["min_seconds"] * SECOND),
        unless=("probable_hang",),
        evidence=pl.format(
            "At any time, the GPUs in use did on average {} less than the busiest. Their mean"
            " activities run from {} to {}.",
            _percent(_WAITING),
            _percent(col("least_activity")),
            _percent(col("most_activity")),
        ),
        advice="Split the work more evenly. If the same GPU holds up different jobs, report it to the centre.",
        where="uneven_at",
        since=col("work_from"),
        gpu_hours=col("hours_imbalance"),
    ),
    Rule(
        id="slow_start",
        summary="was slow to start",
        limits={"min_seconds": 300, "min_share": 0.1},
        applies=lambda limits: _lasts(_STARTUP, limits),
        evidence=pl.format(
            "The GPUs waited {} before any work, {} of the job.",
            _minutes(_STARTUP),
            _percent(_STARTUP / _DURATION),
        ),
        advice="Move downloads, compilation and preprocessing to a CPU job that this one depends on.",
        since=_START,
        gpu_hours=col("hours_startup"),
    ),
    Rule(
        id="idle_tail",
        summary="held its GPUs after its work ended",
        limits={"min_seconds": 300, "min_share": 0.1},
        applies=lambda limits: _lasts(_TAIL, limits),
        evidence=pl.format(
            "The GPUs sat idle for the last {}, {} of the job.", _minutes(_TAIL), _percent(_TAIL / _DURATION)
        ),
        advice="End the job when the GPU work ends, and move post-processing to a CPU job.",
        since=col("work_until"),
        gpu_hours=col("hours_tail"),
    ),
    Rule(
        id="bursty",
        summary="worked in bursts",
        limits={"min_burstiness": 0.25, "min_seconds": 300},
        applies=lambda limits: (
            (_BURSTINESS >= limits["min_burstiness"])
            & (col("work_until") - col("work_from") >= limits["min_seconds"] * SECOND)
        ),
        unless=("probable_hang",),
        evidence=pl.format(
            "The GPUs reach {} activity when they run, but pauses cost {} of that.",
            _percent(col("running_level") / col("used_gpus")),
            _percent(_BURSTINESS),
        ),
        advice=(
            "Find what the GPUs wait for (input, output, CPU work or communication), and overlap it with their work."
        ),
        since=col("work_from"),
        gpu_hours=pl.min_horizontal(_BURSTINESS * _WORKING_HOURS, "hours_stalled"),
    ),
    Rule(
        id="far_from_roofs",
        summary="ran far below both roofs",
        limits={"max_roof_fraction": 0.1},
        applies=lambda limits: _HAS_ALL_PIPES & (col("roof_fraction") < limits["max_roof_fraction"]),
        unless=("probable_hang",),
        evidence=pl.format(
            "While busy, it reached {}% of the nearer roof, arithmetic or bandwidth.",
            (100 * col("roof_fraction")).round(6).round(1),
        ),
        advice=(
            "The kernels are probably too small, or wait on latency. Try larger batches, fused kernels or fewer GPUs."
        ),
    ),
    Rule(
        id="throttled",
        summary="was throttled",
        limits={"min_slowed_share": 0.05, "min_capped_share": 0.5},
        applies=lambda limits: (
            (col("used_gpus") > 0)
            & (
                (col("slowed_share") >= limits["min_slowed_share"])
                | (col("capped_share") >= limits["min_capped_share"])
            )
        ),
        evidence=pl.format(
            "On the worst GPU, clocks were held down {} of samples.",
            pl.concat_str(
                pl.when(col("slowed_share") > 0).then(
                    pl.format("by heat or a hardware fault in {}", _percent(col("slowed_share")))
                ),
                pl.when(col("capped_share") > 0).then(
                    pl.format("by the power cap in {}", _percent(col("capped_share")))
                ),
                separator=" and ",
                ignore_nulls=True,
            ),
        ),
        advice=(
            "Report heat or a hardware fault to the centre. A power cap needs nothing from you: heavy work reaches it."
        ),
        where="slowed_at",
        since=col("slowed_from"),
    ),
    Rule(
        id="hbm_near_full",
        summary="nearly ran out of HBM",
        limits={"min_peak_fraction": 0.95},
        applies=lambda limits: (col("used_gpus") > 0) & (col("hbm_peak_fraction") >= limits["min_peak_fraction"]),
        evidence=pl.format(
            "HBM use peaked at {}, {} of capacity.", _gib(col("hbm_peak_mib")), _percent(col("hbm_peak_fraction"))
        ),
        advice="Unless your framework reserves memory up front, use smaller batches or larger GPUs."
        " Samples can miss a peak, so the true one may be higher.",
        where="fullest_at",
    ),
    Rule(
        id="hbm_oversized",
        summary="asked for more HBM than it used",
        limits={"smaller_hbm_mib": 40960, "max_fill": 0.9},
        applies=lambda limits: (
            (col("used_gpus") > 0)
            & (col("hbm_requested_mib") > limits["smaller_hbm_mib"])
            & (col("hbm_peak_mib") <= limits["max_fill"] * limits["smaller_hbm_mib"])
        ),
        evidence=pl.format(
            "It asked for GPUs of {} and peaked at {}.", _gib(col("hbm_requested_mib")), _gib(col("hbm_peak_mib"))
        ),
        advice=(
            "Try it without the constraint, on the smaller GPUs. Samples can miss a peak, so test with a"
            " short run first."
        ),
    ),
    Rule(
        id="ambiguous_gpus",
        about="data",
        summary="cannot be told from its neighbours",
        applies=lambda limits: col("attribution") == "ambiguous",
        evidence=pl.format(
            "It held {} of the GPUs on its {} node(s), and nothing tells its samples from other jobs'.",
            col("gpus"),
            col("nodes"),
        ),
        advice=(
            "If it held whole cards, add a prolog log to the job records, or scontrol -d output from while it ran."
            " Or classify a trace of just its GPUs."
        ),
        gpu_hours=col("gpu_hours"),
    ),
    Rule(
        id="low_coverage",
        about="data",
        summary="was only partly observed",
        limits={"max_coverage": 0.8},
        applies=lambda limits: col("coverage") < limits["max_coverage"],
        evidence=pl.format("{} of the allocated GPU time has an activity reading.", _percent(col("coverage"))),
        advice="Check that the sampler ran on all of the job's nodes, and that it collects gpu_util.",
        gpu_hours=col("gpu_hours") * (1 - col("coverage")),
    ),
    Rule(
        id="dead_counters",
        about="data",
        summary="has counters that read zero while it drew power",
        applies=lambda limits: (col("dead_gpus") > 0) | _DIED_MIDWAY,
        evidence=pl.format(
            "On {} GPU(s), counters stayed at zero although utilization or power shows work.",
            pl.when(col("dead_gpus") > 0).then("dead_gpus").otherwise("used_gpus"),
        ),
        advice="Restart DCGM's host engine on those nodes, and check that no profiler holds the counters.",
        where="dead_at",
        since=pl.when(col("dead_gpus") > 0).then(_START).otherwise(_SPIN_FROM),
    ),
    Rule(
        id="stale_counters",
        about="data",
        summary="has frozen counters",
        applies=lambda limits: col("stale_us") > 0,
        evidence=pl.format("The energy counter stood still under power for {} of GPU time.", _minutes(col("stale_us"))),
        advice="The sampler is repeating old values. Restart it, and DCGM's host engine, on those nodes.",
        where="stale_at",
        since=col("stale_from"),
        gpu_hours=col("stale_us") / HOUR,
    ),
    Rule(
        id="partial_counters",
        about="data",
        summary="lacks counters that could change its class",
        limits={"max_dram_active": 0.5},
        applies=lambda limits: (
            (col("doubtful_gpus") > col("dead_gpus"))
            | (
                ~_HAS_ALL_PIPES
                & (col("bound") != "compute")
                & (col("used_gpus") > 0)
                & (col("placed_samples") > 0)
                & (col("dram_active_mean") < limits["max_dram_active"])
            )
        ),
        unless=("dead_counters",),
        evidence=pl.when(col("doubtful_gpus") > col("dead_gpus"))
        .then(pl.format("{} GPU(s) show no work, but have no utilization counter to confirm it.", col("doubtful_gpus")))
        .otherwise(
            pl.format(
                "DRAM activity averaged {}, and an unwatched pipe could have been busier: {}.",
                _percent(col("dram_active_mean")),
                _MISSING_PIPES,
            )
        ),
        advice="Collect DCGM fields 203 and 1004 to 1008.",
    ),
    Rule(
        id="impossible_power",
        about="data",
        summary="has power readings that cannot be right",
        applies=lambda limits: col("impossible_power_us") > 0,
        evidence=pl.format(
            "In {} s of GPU time, power read over twice the card's limit, or 0 W on a GPU that was on.",
            whole(col("impossible_power_us") / SECOND).clip(1),
        ),
        advice="Those readings were left out. Check the sensor; on a card of two dies, one reports the power of both.",
        where="impossible_power_at",
    ),
    Rule(
        id="energy_mismatch",
        about="data",
        summary="has an energy counter that disagrees with its power",
        limits={"min_difference": 0.25},
        applies=lambda limits: col("energy_misfit") >= limits["min_difference"],
        evidence=pl.format(
            "On the worst GPU, the counter and the power readings differ by {}.", _percent(col("energy_misfit"))
        ),
        advice="Check the sensors, and the unit of the energy column. The counter's figure is the one reported,"
        " unless it keeps falling or is under a quarter of the power's.",
        where="misfit_at",
    ),
)
BY_ID = {rule.id: rule for rule in RULES}
