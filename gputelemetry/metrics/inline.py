"""Make one expression of a declaration, for users' own `select` and `group_by`."""

from collections.abc import Collection
from functools import reduce
from operator import xor

import polars as pl

from gputelemetry.core.errors import TelemetryError
from gputelemetry.core.schema import DIRECT_ACTIVITY, SECOND
from gputelemetry.core.settings import Settings
from gputelemetry.metrics.definitions import (
    DEFINITIONS,
    Fold,
    Kernel,
    Scope,
    Value,
    is_declared,
    name_of,
    weight_of,
)

_NULL = pl.lit(None, pl.Float32)


def as_expression(kernel: Kernel, settings: Settings) -> pl.Expr:
    """An expression that takes its form once polars knows which columns the frame has."""

    def for_columns(_: pl.Expr, row: pl.DataType) -> pl.Expr:
        columns = pl.Schema(row.to_schema() if isinstance(row, pl.Struct) else {}).names()
        whole = (scope := _Inline(settings, columns, by_gpu=False))[kernel]
        return _Inline(settings, columns, by_gpu=True).by_gpu(kernel) if scope.gpu_folds else whole

    return pl.struct(pl.all()).pipe_with_dtype(for_columns).alias(kernel.__name__)


class _Inline(Scope):
    """A group can hold any number of GPUs, in any order. It is taken for one job.

    A metric that does not tell GPUs apart is a plain aggregate, which polars can stream.
    """

    def __init__(self, settings: Settings, columns: Collection[str], *, by_gpu: bool) -> None:
        super().__init__(settings)
        self.gpu_folds: dict[str, pl.Expr] = {}
        self._columns, self._by_gpu = columns, by_gpu

    def by_gpu(self, kernel: Kernel) -> pl.Expr:
        """All folds are taken in one window: each further one would cost as much as the grouping did."""
        formula, folds = self[kernel], pl.struct(fold.alias(name) for name, fold in self.gpu_folds.items())
        # One number is quicker to group by than a name and an index.
        parts = [pl.col(name).hash(seed) for seed, name in enumerate(("node", "gpu")) if name in self._columns]
        gpus = folds.over(reduce(xor, parts), mapping_strategy="explode") if parts else folds
        return gpus.implode().list.agg(formula)

    def __getitem__(self, value: Value) -> pl.Expr:
        name = name_of(value)
        if is_declared(value):
            return DEFINITIONS[name].formula(self)
        if name in self._columns:
            return pl.col(name)
        if name == "step_energy_j" and ("energy_j" in self._columns or "power_w" in self._columns):
            cure = "Put the frame through gt.read, and keep that column."
            raise TelemetryError("energy needs the column step_energy_j, which the frame lacks.", cure)
        if name == "step_measured_s" and "step_energy_j" in self._columns:
            cure = "Keep that column of the frame that gt.read gives."
            raise TelemetryError("energy for each GPU-hour needs the column step_measured_s.", cure)
        if name == "activity_span_s":
            return self._activity_span()
        return pl.lit(1.0) if name == "span_s" else _NULL

    def _activity_span(self) -> pl.Expr:
        """Without the column, pipes and DRAM give the activity only where no sample has a direct counter."""
        has_direct = pl.any_horizontal(self[name].is_not_null() for name in DIRECT_ACTIVITY)
        return self["span_s"] * (has_direct | ~has_direct.any())

    def largest(self, *terms: Value) -> pl.Expr:
        return pl.max_horizontal(self._present(terms))

    def first_known(self, *terms: Value) -> pl.Expr:
        return pl.coalesce(self._present(terms))

    def _present(self, terms: tuple[Value, ...]) -> list[pl.Expr]:
        return [self[term] for term in terms if is_declared(term) or term in self._columns] or [_NULL]

    def fold(self, how: Fold, term: Value) -> pl.Expr:
        self.gpu_folds[name := f"{name_of(term)}_{how}"] = self._aggregate(how, term)
        return pl.element().struct.field(name)

    def overall(self, how: Fold, term: Value) -> pl.Expr:
        return super().overall(how, term) if self._by_gpu else self._aggregate(how, term)

    def _aggregate(self, how: Fold, term: Value) -> pl.Expr:
        values, weight = self[term], self[weight_of(term)].cast(pl.Float64)
        match how:
            case "sum":  # in 32 bits, a long sum would be percents off
                return (values * weight).sum() * SECOND
            case "count":
                return pl.when(values.is_not_null()).then(weight).sum() * SECOND
            case "add":
                return values.cast(pl.Float64).sum()
            case "max" | "min":
                return (values.max() if how == "max" else values.min()).cast(pl.Float64)
        times = pl.col("time").dt.epoch("us").filter(values)
        return times.min() if how == "first" else times.max()

    def over_gpus(self, aggregate: pl.Expr) -> pl.Expr:
        return aggregate

    def over_windows(self, term: Value, aggregate: pl.Expr) -> pl.Expr:
        raise NotImplementedError("polars cannot group by window inside a group; use summarize")
