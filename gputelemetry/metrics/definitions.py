"""How a metric is declared: as a function from a `Scope` to a polars expression.

    @per_sample                a term: one value for each sample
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

from gputelemetry.core.settings import Settings, choose_settings

Formula: TypeAlias = Callable[["Scope"], pl.Expr]
Kernel: TypeAlias = Callable[..., pl.Expr]  # a formula once it is declared
Value: TypeAlias = Kernel | str  # or the name of a counter
# In "sum" and "count", a sample counts for the microseconds that it stands for; "add" is the plain sum.
# "first" and "last" give the time of the outermost sample in which a condition holds.
Fold: TypeAlias = Literal["sum", "count", "add", "max", "min", "first", "last"]

# How the folds of two parts of the samples give that of the whole.
MERGED_BY = {"sum": "sum", "count": "sum", "add": "sum", "max": "max", "last": "max", "min": "min", "first": "min"}
# What a term can know of a sample's GPU at that time, besides its counters.
MODEL_LIMIT = "model_power_limit_w"


class Definition(NamedTuple):
    level: Literal["sample", "activity", "job"]
    formula: Formula
    dtype: pl.DataType | None


DEFINITIONS: dict[str, Definition] = {}


class Scope(ABC):
    """What a formula is written in."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def __getitem__(self, value: Value) -> pl.Expr:
        """Another declaration, or a column of the samples, which is null if it was not collected."""

    @abstractmethod
    def fold(self, how: Fold, term: Value) -> pl.Expr:
        """One value of a term for each GPU, in 64 bits, skipping nulls."""

    @abstractmethod
    def over_gpus(self, aggregate: pl.Expr) -> pl.Expr:
        """Make an aggregate of folds a value of the job."""

    @abstractmethod
    def over_windows(self, term: Value, aggregate: pl.Expr) -> pl.Expr:
        """Make an aggregate of windows a value of the job.

        A window has the `sum` and the `peak` of the GPUs' means of the term, and how many `gpus` have one.
        """

    def of_gpu(self, name: str, formula: Formula) -> pl.Expr:
        """A formula over one GPU's own folds, which a scope can keep under its name."""
        return formula(self)

    def among_gpus(self, name: str, value: pl.Expr) -> pl.Expr:
        """A value for each GPU that depends on the job's other GPUs, which a scope can work out once."""
        return value

    def once(self, name: str, value: pl.Expr) -> pl.Expr:
        """A value of the job that several formulas use, which a scope can work out once. No result has it."""
        return value

    def largest(self, *terms: Value) -> pl.Expr:
        """In each sample, the largest of the terms that are known."""
        return pl.max_horizontal(self[term] for term in terms)

    def first_known(self, *terms: Value) -> pl.Expr:
        """In each sample, the first of the terms that is known."""
        return pl.coalesce(self[term] for term in terms)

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

    def overall(self, how: Fold, term: Value) -> pl.Expr:
        """One value of a term for the job, from all its samples, whichever GPU they are of."""
        return self.over_gpus(getattr(self.fold(how, term), MERGED_BY[how])())

    def total(self, term: Value) -> pl.Expr:
        """The sum over all of the job's samples."""
        return self.overall("sum", term)


def _declare(level: Literal["sample", "activity", "job"], formula: Formula, dtype: pl.DataType | None = None) -> Kernel:
    def kernel(*, method: str | Settings = "default") -> pl.Expr:
        from gputelemetry.metrics.inline import as_expression

        return as_expression(kernel, choose_settings(method, None))

    # Not `functools.wraps`, with which `help` would show the formula's arguments.
    for attribute in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(kernel, attribute, getattr(formula, attribute))
    DEFINITIONS[kernel.__name__] = Definition(level, formula, dtype)
    return kernel


def per_sample(formula: Formula) -> Kernel:
    return _declare("sample", formula)


def per_activity(formula: Formula) -> Kernel:
    """Declare a term that only samples with an activity have, so that it lasts until the next of those."""
    return _declare("activity", formula)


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


def weight_of(term: Value) -> str:
    """The column that says for how long a term's value holds."""
    is_of_activity = is_declared(term) and DEFINITIONS[name_of(term)].level == "activity"
    return "activity_span_s" if is_of_activity else "span_s"


def ratio(numerator: pl.Expr, denominator: pl.Expr) -> pl.Expr:
    """A quotient that is null, not infinite or NaN, when there is nothing to divide by."""
    return pl.when(denominator > 0).then(numerator / denominator)


def whole(number: pl.Expr) -> pl.Expr:
    """Round for a sentence: twice, so that the last bits of a sum cannot tip 62.5 one way or the other."""
    return number.cast(pl.Float64).round(6).round().cast(pl.Int64, strict=False)


def at_most(value: pl.Expr, limit: pl.Expr) -> pl.Expr:
    """`clip` of one column by another, in a quarter of the time. A limit that is null does not bind."""
    return pl.when(value > limit).then(limit).otherwise(value)
