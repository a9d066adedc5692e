"""Make one expression of a declaration, for users' own `select` and `group_by`."""

import polars as pl

from gputelemetry.metrics.definitions import (
    DEFINITIONS,
    STEPPED,
    Fold,
    Kernel,
    Scope,
    Value,
    folded,
    in_long_run,
    name_of,
    window_us,
)

# As long as the frame, whichever columns it has. A bare literal would be one value for the whole group.
_NULLS = pl.when(pl.first().is_null()).then(None)


def _column(name: str) -> pl.Expr:
    """Null if the frame lacks it: a pattern that matches no column is no error."""
    return pl.coalesce(pl.col(f"^{name}$"), None).alias(name)


_TIME = pl.coalesce(_column("time"), _NULLS).cast(pl.Datetime("us")).cast(pl.Int64)
_GPU = pl.struct(_column("node"), _column("gpu"))


def _for_each_gpu(aggregate: pl.Expr, *, in_time_order: bool = False) -> pl.Expr:
    return aggregate.over(_GPU, order_by=_TIME if in_time_order else None, mapping_strategy="explode")


class Inline(Scope):
    """A group can hold any number of GPUs, in any order. It is taken for one job that was sampled throughout."""

    def __getitem__(self, value: Value) -> pl.Expr:
        if not isinstance(value, str):
            return DEFINITIONS[value.__name__].formula(self)
        interval = _TIME.sort().diff().round_sig_figs(2).drop_nulls().mode().min()
        facts = {
            "time": _TIME,
            "window_us": window_us(interval, self.settings),
            "sampled_us": _for_each_gpu(_TIME.max() - _TIME.min()),
        }
        return facts[value] if value in facts else _column(value).cast(pl.Float64)

    def step(self, counter: str) -> tuple[pl.Expr, pl.Expr]:
        readings = self[counter].filter(pl.any_horizontal(self[name].is_not_null() for name in STEPPED))
        return readings, readings.shift(-1)

    def fold(self, how: Fold, term: Value) -> pl.Expr:
        is_step = not isinstance(term, str) and DEFINITIONS[name_of(term)].level == "step"
        return _for_each_gpu(folded(how, self[term]), in_time_order=is_step)

    def long_runs(self, condition: Kernel, least_us: float) -> tuple[pl.Expr, pl.Expr]:
        start, end = self.step("time")
        is_long = in_long_run(self[condition], start, end, least_us)
        length, first = (end - start).filter(is_long).sum(), start.filter(is_long).min()
        return _for_each_gpu(length, in_time_order=True), _for_each_gpu(first, in_time_order=True)

    def over_gpus(self, aggregate: pl.Expr) -> pl.Expr:
        return aggregate

    def over_windows(self, term: Value, aggregate: pl.Expr) -> pl.Expr:
        raise NotImplementedError("polars cannot group by window inside a group; use summarize")
