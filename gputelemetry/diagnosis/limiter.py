"""Find a job's limiter: the roof that it runs at, or else the largest loss of its working time."""

from functools import lru_cache
from typing import NamedTuple

import polars as pl

from gputelemetry.core.schema import ANY_PIPES
from gputelemetry.core.settings import Settings
from gputelemetry.diagnosis.time_shares import (
    FEW_SAMPLES,
    HAS_ALL_PIPES,
    LEAST_COVERAGE,
    MISSING_PIPES,
    SAMPLES,
    USED_HOURS,
    WORKING_HOURS,
    counted,
    has_faulty_counters,
    occupancy,
    only_if,
    percent,
    sentences,
    tenths,
)
from gputelemetry.metrics.definitions import ratio, whole
from gputelemetry.metrics.plan import collected
from gputelemetry.metrics.roofline import counts_all_pipes

col = pl.col

# Each completes "limited by ...". The other limiters are `idle` and `unknown`.
LIMITED_BY = {
    "compute": "compute",
    "bandwidth": "memory bandwidth",
    "imbalance": "imbalance",
    "host": "the host",
    "transfer": "transfers over PCIe",
    "communication": "communication",
    "small_kernels": "small kernels",
    "latency": "latency",
}
_LEAST_SAMPLES = 3  # of each GPU at work: fewer give no usable standard deviation
_ROUNDING_SAMPLES = 0.01  # the count of samples is a quotient of sums, and can fall just short of a whole number
_STANDARD_ERRORS = 2  # about 95% confidence
_NEGLIGIBLE_SHARE = 0.01  # of the working time: an error this small changes nobody's decision
_SURELY_IDLE_SAMPLES = 30  # so many idle samples are unlikely to have missed work between them
_UNSEEN_WORK_ABOVE = 1.1  # the energy counter's watts over the sampled ones: the two sensors agree to within a tenth
_NEAR_PEAK_BANDWIDTH = 0.6  # above this DRAM activity, a pipe that was not collected is unlikely to be busier
_HUNG_HIDES_LIMITER = 0.25  # of the working time: that much spinning can pass for the job's largest loss


class _Case(NamedTuple):
    when: pl.Expr
    limiter: str
    reason: pl.Expr | str


def with_limiter(shares: pl.LazyFrame, settings: Settings) -> pl.DataFrame:
    """Add `limiter`, `limiter_reason`, the largest `loss` and its `loss_share` to the result of `with_time_shares`."""
    for stage in _stages(settings):
        shares = shares.with_columns_seq(stage)
    jobs, cases = collected(shares), _cases(settings)
    # Only a job's own reason is put into words: making every sentence for every job would take most of the time.
    reasons = [
        jobs.lazy()
        .filter(case=number)
        .select("job", limiter=pl.lit(cases[number].limiter), limiter_reason=sentences(cases[number].reason))
        for number in jobs["case"].unique()
    ]
    none = pl.LazyFrame(schema={"job": pl.UInt32, "limiter": pl.String, "limiter_reason": pl.String})
    return jobs.join(collected(pl.concat([none, *reasons])), on="job", maintain_order="left")


@lru_cache(maxsize=8)
def _stages(settings: Settings) -> list[list[pl.Expr]]:
    """Build the stages of columns that lead to a job's `case`.

    They are cached, since building takes longer than running.
    """
    losses, cases = _losses(), _cases(settings)
    shares = {name: col(f"{name}_loss") for name in losses}
    others = (pl.when(col("loss") != name).then(share) for name, share in shares.items())
    return [
        [share.alias(f"{name}_loss") for name, share in losses.items()],
        [pl.max_horizontal(0, *shares.values()).alias("loss_share")],
        [pl.coalesce(only_if(share == col("loss_share"), name) for name, share in shares.items()).alias("loss")],
        [pl.max_horizontal(0, *others).alias("next_loss_share")],
        [pl.coalesce(pl.when(case.when).then(number) for number, case in enumerate(cases)).alias("case")],
    ]


@lru_cache(maxsize=8)
def _cases(settings: Settings) -> list[_Case]:
    """List the cases of the limiter in order. The first that applies to a job decides."""
    return [*_without_a_verdict(), *_at_a_roof(settings), *_by_largest_loss(settings)]


def _losses() -> dict[str, pl.Expr]:
    """Give each loss as a share of the working time. Of equal losses, the first counts.

    `untold` is the busy time that the counters cannot take apart.
    """
    told = {name: col(f"{name}_share") for name in ("imbalance", "stalled", "sms_idle", "below_roof")}
    parts = pl.sum_horizontal("sms_idle_share", "below_roof_share", "at_roof_share")
    return {name: share.round(6) for name, share in {"untold": col("busy_share") - parts, **told}.items()}


def _without_a_verdict() -> list[_Case]:
    in_use = col("used_gpus") + col("copying_gpus")
    few_samples = only_if(SAMPLES < FEW_SAMPLES, "But a handful of samples is too little to go by.")
    return [
        _Case(
            (col("bound") == "idle")
            & (SAMPLES < _SURELY_IDLE_SAMPLES)
            & (col("energy_wh_per_gpu_hour") > _UNSEEN_WORK_ABOVE * col("power_w_mean")),
            "unknown",
            "None of its few samples shows work, but the energy counter says that there was some between them."
            " Sample more often.",
        ),
        _Case(col("bound") == "idle", "idle", sentences(col("bound_reason"), few_samples)),
        _Case(
            (col("attribution") == "label") & (col("nodes") > 1) & (SAMPLES <= 1) & (col("coverage") > LEAST_COVERAGE),
            "unknown",
            pl.format(
                "This is one snapshot of {} nodes, and no record says that they ran one job. To judge a cluster's jobs,"
                " ingest its samples over time, with job records (--jobs).",
                col("nodes"),
            ),
        ),
        _Case(
            col("activity_mean").is_null(),
            "unknown",
            "No counter says whether the GPUs were busy. Collect gpu_util, sm_active, dram_active and the pipes"
            " (DCGM fields 203, 1002 and 1004 to 1008).",
        ),
        _Case(has_faulty_counters(), "unknown", "The counters were dead or frozen, so they do not show what it did."),
        _Case(
            col("coverage") < LEAST_COVERAGE,
            "unknown",
            pl.format("Only {} of its GPU time has an activity reading.", percent(col("coverage"))),
        ),
        _Case(in_use == 0, "unknown", col("bound_reason")),
        _Case(
            ~col("is_trusted") & (col("inferred_gpus") < in_use),
            "unknown",
            "Some of its GPUs lack a utilization counter that can be believed. Collect gpu_util and power on all.",
        ),
        _Case(
            ~(col("working_samples") >= _LEAST_SAMPLES - _ROUNDING_SAMPLES).fill_null(False),
            "unknown",
            "Too few samples show it at work to say where its time goes. Sample more often, or for longer.",
        ),
    ]


def _at_a_roof(settings: Settings) -> list[_Case]:
    least, share, level = settings.min_share_at_roof, col("at_roof_share"), col("work_running_level")
    is_inferred = col("inferred_gpus") > 0
    height = pl.when(is_inferred).then(level).otherwise(share).round(6)
    is_compute = col("bound") == "compute"
    if not (counts_all_pipes(settings) and settings.weigh_by_work):  # then `bound` may not name the nearer roof
        is_compute = pl.max_horizontal(f"{pipe}_mean" for pipe in ANY_PIPES) > col("dram_active_mean")

    def reached(unit: pl.Expr) -> pl.Expr:
        return (
            pl.when(is_inferred)
            .then(pl.format("While it worked, {} was {} busy.", unit, percent(level)))
            .otherwise(
                pl.format("For {} of its working time it ran at a roof, mostly that of {}.", percent(share), unit)
            )
        )

    unwatched = pl.when(~HAS_ALL_PIPES, level < _NEAR_PEAK_BANDWIDTH).then(
        pl.format("What was not collected may be busier: {}.", MISSING_PIPES)
    )
    pipe = pl.format("the {} pipe", col("dominant_pipe").str.replace("fp", "FP"))
    return [
        _Case(
            is_inferred & (height < least).fill_null(True),
            "unknown",
            sentences(
                pl.format("While it worked, its busiest pipe or DRAM was {} busy.", percent(level)),
                "Without a utilization counter, waiting cannot be told from work in a pipe that was not collected."
                " Collect gpu_util, sm_active and all pipes (DCGM fields 203, 1002 and 1004 to 1008).",
            ),
        ),
        _Case(
            ~is_inferred & _is_within_noise(height - least, col("work_deviation")),
            "unknown",
            _too_close(pl.format("whether a roof limits it: they put {} of its working time at one", percent(share))),
        ),
        _Case((height >= least) & is_compute, "compute", reached(pipe)),
        _Case(height >= least, "bandwidth", sentences(reached(pl.lit("the memory interface")), unwatched)),
    ]


def _is_within_noise(margin: pl.Expr, deviation: pl.Expr) -> pl.Expr:
    """Tell whether a `margin` is so small that other samples of the same job could have shown the opposite."""
    error = _STANDARD_ERRORS * deviation / col("working_samples").sqrt()
    return (margin.abs() < error) & (error > _NEGLIGIBLE_SHARE)


def _too_close(question: pl.Expr) -> pl.Expr:
    samples = counted(whole(col("working_samples")), "sample")
    return pl.format("{} of each GPU are too few to tell {}. Sample more often, or for longer.", samples, question)


def _by_largest_loss(settings: Settings) -> list[_Case]:
    loss, share = col("loss"), percent(col("loss_share"))
    nvlink, pcie = col("working_nvlink_gb_s"), col("working_pcie_gb_s")
    is_nvlink_busy, is_pcie_busy = nvlink >= settings.busy_nvlink_gb_s, pcie >= settings.busy_pcie_gb_s
    over_nvlink = pl.format("Each GPU moved {} GB/s over NVLink.", tenths(nvlink))
    over_pcie = pl.format("Each GPU moved {} GB/s over PCIe.", tenths(pcie))
    no_kernel = pl.format("For {} of its working time, no kernel ran.", share)
    idle_sms = pl.format("For {} of its working time, a kernel ran but the multiprocessors had nothing to do.", share)
    no_roof = pl.format("For {} of its working time, the multiprocessors had work, but neither DRAM nor", share)
    # Imbalance that noise could explain counts as stalled, but may yet be real.
    rival = pl.max_horizontal("next_loss_share", pl.when(loss == "stalled").then("lead_of_busiest"))
    # An error in the activity counts twice: as it rises, waiting shrinks and the losses of the busy time grow.
    slope = 1 + ratio(rival, col("busy_share")).clip(upper_bound=1)
    deviation = pl.max_horizontal(slope * col("activity_deviation"), 2 * col("work_deviation"))
    return [
        _Case(
            col("hung_hours") >= _HUNG_HIDES_LIMITER * WORKING_HOURS,
            "unknown",
            pl.format(
                "For {} of its time the GPUs spun without working, which hides what limits its real work.",
                percent(ratio(col("hung_hours"), USED_HOURS)),
            ),
        ),
        _Case(
            col("video_activity") >= settings.min_share_at_roof,
            "unknown",
            pl.format("Its video engines were {} busy, and may be what it waits for.", percent(col("video_activity"))),
        ),
        _Case(
            (loss == "untold") & col("at_roof_share").is_not_null(),
            "unknown",
            pl.format(
                "For {} of its working time a kernel ran below both roofs. Collect sm_active (DCGM field 1002) to tell"
                " idle multiprocessors from latency.",
                share,
            ),
        ),
        _Case(
            loss == "untold",
            "unknown",
            pl.format(
                "For {} of its working time kernels ran, but no counter says what they did. On a data-centre GPU,"
                " collect {}dram_active and the pipes (DCGM fields {}1004 to 1008), or use gputelemetry collect.",
                share,
                only_if(col("sm_active_mean").is_null(), "sm_active, ").fill_null(""),
                only_if(col("sm_active_mean").is_null(), "1002 and ").fill_null(""),
            ),
        ),
        _Case(
            (loss == "stalled") & col("sms_idle_share").is_null() & col("sm_active_mean").is_not_null(),
            "unknown",
            pl.format(
                "For {} of its working time the multiprocessors were idle: either no kernel ran, or one too small to"
                " fill them. Collect gpu_util (DCGM field 203) to tell which.",
                share,
            ),
        ),
        _Case(
            _is_within_noise((col("loss_share") - rival).clip(0), deviation),
            "unknown",
            _too_close(pl.lit("which of two losses is the larger")),
        ),
        _Case(
            loss == "imbalance",
            "imbalance",
            pl.format("For {} of their working time, its GPUs waited for the busiest one.", share),
        ),
        _Case((loss == "stalled") & is_pcie_busy, "transfer", sentences(no_kernel, over_pcie)),
        _Case(
            loss == "stalled",
            "host",
            sentences(no_kernel, "The GPUs waited for input, CPU work, files or requests."),
        ),
        _Case((loss == "sms_idle") & is_nvlink_busy, "communication", sentences(idle_sms, over_nvlink)),
        _Case(
            (loss == "sms_idle") & is_pcie_busy & (col("nodes") > 1),
            "communication",
            sentences(idle_sms, over_pcie, "That is also the way to the network."),
        ),
        _Case((loss == "sms_idle") & is_pcie_busy, "transfer", sentences(idle_sms, over_pcie)),
        _Case(
            (loss == "sms_idle") & (col("used_gpus") > 1) & nvlink.is_null(),
            "unknown",
            sentences(
                idle_sms,
                "That is either communication or small kernels. Collect the PCIe and NVLink traffic"
                " (DCGM fields 1009 to 1012) to tell which.",
            ),
        ),
        _Case(loss == "sms_idle", "small_kernels", idle_sms),
        _Case(
            HAS_ALL_PIPES,
            "latency",
            sentences(no_roof, "any arithmetic pipe was busy.", occupancy()),
        ),
        _Case(
            pl.lit(True),
            "unknown",
            sentences(
                no_roof,
                pl.format("a collected pipe was busy. That is latency, or work in {}.", MISSING_PIPES),
                "Collect all pipes (DCGM fields 1004 to 1008) to tell which.",
            ),
        ),
    ]
