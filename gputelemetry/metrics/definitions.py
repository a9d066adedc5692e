"""How a metric is declared: as a function from a `Scope` to a polars expression.

    @per_sample, @per_step     a term: one value for each sample, or for each step between two readings
    scope.sum, .count, .max    a fold: one value of a term for each GPU
    @per_gpu                   a formula over the folds of one GPU
    scope.over_gpus            one value for the job, from those of its GPUs
    @per_job, @metric          a formula over such values; a metric is also a column of the job table

A declaration does not know who runs it. `Plan` takes it apart into stages, for the engine and for `summarize`.
`Inline` makes one expression of it, which is what users get when they call it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import wraps
from typing import Literal, NamedTuple, TypeAlias

import polars as pl

from gputelemetry.core.schema import HOUR, SECOND
from gputelemetry.core.settings import Settings, choose_settings

Formula: TypeAlias = Callable[["Scope"], pl.Expr]
Kernel: TypeAlias = Callable[..., pl.Expr]  # a formula once it is declared
Value: TypeAlias = Kernel | str  # or the name of a counter
Fold: TypeAlias = Literal["sum", "count", "max", "min"]

# A step leads from a sample that has one of these to the GPU's next that has.
STEPPED = ("energy_j", "believed_power_w")
# What a term can know of a sample's GPU at that time, besides its counters.
SAMPLE_FACTS = ("direct_counters", "model_power_limit_w")
# In these folds a sample counts for the microseconds that it stands for. A step counts once.
WEIGHTED = ("sum", "count")


class Definition(NamedTuple):
    level: Literal["sample", "step", "job"]
    formula: Formula
    dtype: pl.DataType | None


DEFINITIONS: dict[str, Definition] = {}


class Scope(ABC):
    """What a formula is written in."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def __getitem__(self, value: Value) -> pl.Expr:
        """Another declaration; a counter, null if it was not collected; or `time`, `longest_step_us`,
        `sampled_us` or one of the `SAMPLE_FACTS`.
        """

    @abstractmethod
    def step(self, counter: str) -> tuple[pl.Expr, pl.Expr]:
        """`time`, or one of `STEPPED`, at the start and at the end of a step."""

    @abstractmethod
    def fold(self, how: Fold, term: Value) -> pl.Expr:
        """For each GPU, in 64 bits, skipping nulls. Those that are `WEIGHTED` are over time, not over rows."""

    @abstractmethod
    def long_runs(self, condition: Kernel, least_us: float) -> tuple[pl.Expr, pl.Expr]:
        """For each GPU: the time in runs of steps that meet a condition for that long, and when the first began."""

    @abstractmethod
    def over_gpus(self, aggregate: pl.Expr) -> pl.Expr:
        """Make an aggregate of folds a value of the job."""

    @abstractmethod
    def over_windows(self, term: Value, aggregate: pl.Expr) -> pl.Expr:
        """Make an aggregate of windows a value of the job.

        A window has the `sum` and the `peak` of the GPUs' means of the term, and how many `gpus` have one.
        """

    def join_steps(self, condition: Kernel, summed: Kernel) -> None:  # noqa: B027 - it only saves time
        """Allow steps that follow one another and meet a condition to be taken as one long step.

        Its `summed` is the sum of theirs. Every other step term that is folded must then come out as their sum too,
        and no condition of `long_runs` may hold in them.
        """

    def of_gpu(self, name: str, formula: Formula) -> pl.Expr:
        """A formula over one GPU's own folds, which a scope can keep under its name."""
        return formula(self)

    def largest(self, *terms: Value) -> pl.Expr:
        """In each sample, the largest of the terms that are known."""
        return pl.max_horizontal(self[term] for term in terms)

    def sum(self, term: Value) -> pl.Expr:
        return self.fold("sum", term)

    def count(self, term: Value) -> pl.Expr:
        return self.fold("count", term)

    def max(self, term: Value) -> pl.Expr:
        return self.fold("max", term)

    def mean(self, term: Value) -> pl.Expr:
        return self.of_gpu(f"mean of {name_of(term)}", lambda m: ratio(m.sum(term), m.count(term)))

    def mean_over_gpus(self, term: Value) -> pl.Expr:
        """The mean of the GPUs' means, so that a GPU with gaps counts as much as the others."""
        return self.over_gpus(self.mean(term).mean())

    def total(self, term: Value) -> pl.Expr:
        """The sum over all of the job's samples."""
        return self.over_gpus(self.sum(term).sum())


def _declare(level: Literal["sample", "step", "job"], formula: Formula, dtype: pl.DataType | None = None) -> Kernel:
    def kernel(*, method: str | Settings = "default") -> pl.Expr:
        from gputelemetry.metrics.inline import Inline

        return Inline(choose_settings(method, None))[kernel].alias(kernel.__name__)

    # Not `functools.wraps`, with which `help` would show the formula's arguments.
    for attribute in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(kernel, attribute, getattr(formula, attribute))
    DEFINITIONS[kernel.__name__] = Definition(level, formula, dtype)
    return kernel


def per_sample(formula: Formula) -> Kernel:
    return _declare("sample", formula)


def per_step(formula: Formula) -> Kernel:
    return _declare("step", formula)


def per_gpu(formula: Formula) -> Formula:
    """It is called as before, but worked out once, and for all jobs together: so it must not look at other GPUs."""
    return wraps(formula)(lambda m: m.of_gpu(f"{formula.__module__}.{formula.__name__}", formula))


def per_job(formula: Formula) -> Kernel:
    return _declare("job", formula)


def metric(dtype: pl.DataType | type[pl.DataType] = pl.Float64) -> Callable[[Formula], Kernel]:
    return lambda formula: _declare("job", formula, dtype() if isinstance(dtype, type) else dtype)


def is_declared(value: Value) -> bool:
    """A term can be given by its name too. Only a metric can share its name with a counter."""
    return not isinstance(value, str) or (value in DEFINITIONS and DEFINITIONS[value].level != "job")


def name_of(value: Value) -> str:
    return value if isinstance(value, str) else value.__name__


def folded(how: Fold, term: pl.Expr, weight: pl.Expr | None = None) -> pl.Expr:
    """A fold as polars does it. In 32 bits, a long sum would be percents off."""
    values = (term.is_not_null() if how == "count" else term).cast(pl.Float64)
    if how in WEIGHTED:
        return (values if weight is None else values * weight).sum()
    return values.max() if how == "max" else values.min()


def in_long_run(holds: pl.Expr, start: pl.Expr, end: pl.Expr, least_us: float) -> pl.Expr:
    """For steps in order, whether each is in an unbroken run of at least that length in which a condition `holds`."""
    holds = holds.fill_null(False)
    run_start = pl.when(holds & ~holds.shift(fill_value=False)).then(start).forward_fill()
    run_end = pl.when(holds & ~holds.shift(-1, fill_value=False)).then(end).backward_fill()
    return holds & (run_end - run_start >= least_us)


def window_us(interval: pl.Expr, settings: Settings) -> pl.Expr:
    """A window has room for two samples, so that jitter leaves none empty."""
    return pl.max_horizontal(round(settings.window_s * SECOND), 2 * interval)


def longest_step_us() -> pl.Expr:
    """Power is integrated across a gap only up to this. It can be sampled less often than activity, within reason."""
    return pl.max_horizontal("window_us", (2 * pl.col("power_interval")).clip(upper_bound=HOUR))


def ratio(numerator: pl.Expr, denominator: pl.Expr) -> pl.Expr:
    """A quotient that is null, not infinite or NaN, when there is nothing to divide by."""
    return pl.when(denominator > 0).then(numerator / denominator)


def whole(number: pl.Expr) -> pl.Expr:
    """Round for a sentence: twice, so that the last bits of a sum cannot tip 62.5 one way or the other."""
    return number.cast(pl.Float64).round(6).round().cast(pl.Int64, strict=False)


def at_most(value: pl.Expr, limit: pl.Expr) -> pl.Expr:
    """`clip` of one column by another, in a quarter of the time. A limit that is null does not bind."""
    return pl.when(value > limit).then(limit).otherwise(value)
