"""Place a job's work on the roofline.

A sample's arithmetic intensity is (pipe activity × peak FLOP/s) / (DRAM activity × peak bandwidth), and the
ridge is peak FLOP/s / peak bandwidth. The peaks cancel: on any GPU, a sample lies right of the ridge exactly
when its busiest pipe exceeds its DRAM activity.
"""

import polars as pl

from gputelemetry.core.schema import ANY_PIPES, PIPES
from gputelemetry.core.settings import Settings
from gputelemetry.metrics.activity import busiest_of_all_pipes, direct_activity
from gputelemetry.metrics.definitions import Scope, metric, per_job, per_sample, ratio
from gputelemetry.metrics.usage import used_gpus


def counts_all_pipes(settings: Settings) -> bool:
    return set(settings.roofline_pipes) == set(PIPES)


def _counted_pipes(m: Scope) -> tuple[str, ...]:
    return ANY_PIPES if counts_all_pipes(m.settings) else tuple(m.settings.roofline_pipes)


@per_sample
def busiest_pipe(m: Scope) -> pl.Expr:
    """The activity of the busiest arithmetic pipe in each sample, of those that the method uses. Null without any.

    >>> samples = pl.DataFrame({"fp64_active": [0.1], "tensor_active": [0.6]})
    >>> samples.select(gt.metrics.busiest_pipe(), paper=gt.metrics.busiest_pipe(method="paper")).row(0)
    (0.6, 0.1)
    """
    if counts_all_pipes(m.settings):
        return m[busiest_of_all_pipes]
    return m.largest(*_counted_pipes(m))


@per_sample
def is_right_of_ridge(m: Scope) -> pl.Expr:
    """Tell whether a sample's busiest pipe exceeds its DRAM activity; null if it lacks `dram_active` or all pipes."""
    return m[busiest_pipe] > m["dram_active"]


@per_sample
def work(m: Scope) -> pl.Expr:
    """Give a sample's *work*: the larger of its busiest pipe and its DRAM activity, so its nearness to a roof."""
    return m.larger_of_both(busiest_pipe, "dram_active")


def work_of_all_pipes(m: Scope) -> pl.Expr:
    """Give `work` from all pipes, even if the method counts only some of them for the class."""
    if counts_all_pipes(m.settings):
        return m[work]
    return m.larger_of_both(busiest_of_all_pipes, "dram_active")


@per_sample
def vote(m: Scope) -> pl.Expr:
    """Give a sample's weight in the class.

    With equal weights, a GEMM benchmark's long copies would outvote its GEMM.
    """
    return m[work] if m.settings.weigh_by_work else m[work] > 0


@per_sample
def compute_vote(m: Scope) -> pl.Expr:
    return pl.when(m[is_right_of_ridge]).then(m[vote]).otherwise(False)


@per_sample
def work_while_busy(m: Scope) -> pl.Expr:
    return pl.when(m[direct_activity].is_not_null()).then(m[work])


@per_sample
def activity_while_placed(m: Scope) -> pl.Expr:
    return pl.when(m[work].is_not_null()).then(m[direct_activity])


@per_job
def placed_samples(m: Scope) -> pl.Expr:
    return m.overall("count", vote)


@per_job
def votes(m: Scope) -> pl.Expr:
    return m.total(vote)


@metric()
def compute_share(m: Scope) -> pl.Expr:
    """The share of the work that lies right of the ridge. A sample's work is the larger of its busiest pipe and DRAM.

    Null if no GPU was used, if there was no work, or if `roof_fraction` is under 0.01.

    >>> samples = pl.DataFrame({"fp32_active": [0.75, 0.1], "dram_active": [0.2, 0.25]})
    >>> samples.select(gt.metrics.compute_share()).item()
    0.75
    """
    is_near_a_roof = (m[roof_fraction] >= m.settings.min_roof_fraction).fill_null(True)
    return pl.when(m[used_gpus] > 0, is_near_a_roof).then(ratio(m.total(compute_vote), m[votes]))


@metric()
def roof_fraction(m: Scope) -> pl.Expr:
    """The job's work over its activity, at most 1: how near its roof it runs while it is busy.

    It takes samples with `dram_active`, a pipe and a direct activity counter. Null without them, or if no GPU was used.

    >>> samples = pl.DataFrame({"gpu_util": [1.0, 0.0], "fp32_active": [0.5, 0.0], "dram_active": [0.2, 0.0]})
    >>> samples.select(gt.metrics.roof_fraction()).item()
    0.5
    """
    fraction = ratio(m.total(work_while_busy), m.total(activity_while_placed))
    return pl.when(m[used_gpus] > 0).then(fraction.clip(upper_bound=1))


def _pipe_means(m: Scope, pipes: tuple[str, ...] = ANY_PIPES) -> dict[str, pl.Expr]:
    return {pipe.removesuffix("_active"): m.mean_over_gpus(pipe) for pipe in pipes}


@metric(pl.List(pl.String))
def pipes(m: Scope) -> pl.Expr:
    """The pipes whose mean is above 0.005. Null without pipe counters."""
    means = _pipe_means(m)
    used = pl.concat_list(pl.when(mean > m.settings.pipe_used_above).then(pl.lit(name)) for name, mean in means.items())
    return pl.when(pl.max_horizontal(means.values()).is_not_null()).then(used.list.drop_nulls())


@metric(pl.String)
def dominant_pipe(m: Scope) -> pl.Expr:
    """The pipe with the largest mean. Null if none did anything.

    >>> samples = pl.DataFrame({"fp64_active": 0.1, "fp32_active": 0.0, "tensor_active": 0.6})
    >>> gt.metrics.summarize(gt.read(samples)).select("pipes", "dominant_pipe").row(0)
    (['fp64', 'tensor'], 'tensor')
    """
    means = _pipe_means(m)
    busiest = pl.max_horizontal(means.values())
    return pl.coalesce(pl.when(mean == busiest, mean > 0).then(pl.lit(name)) for name, mean in means.items())


@metric()
def intensity_ratio(m: Scope) -> pl.Expr:
    """The busiest pipe's mean / the mean of `dram_active`: arithmetic intensity, in multiples of the ridge.

    Null without DRAM traffic or pipe counters.

    >>> pl.DataFrame({"fp32_active": [0.5], "dram_active": [0.25]}).select(gt.metrics.intensity_ratio()).item()
    2.0
    """
    return ratio(pl.max_horizontal(_pipe_means(m, _counted_pipes(m)).values()), m.mean_over_gpus("dram_active"))
