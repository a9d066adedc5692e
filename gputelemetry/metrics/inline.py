"""Make one expression of a declaration, for users' own `select` and `group_by`."""

import polars as pl

from gputelemetry.core.schema import DIRECT_ACTIVITY
from gputelemetry.metrics.definitions import (
    DEFINITIONS,
    STEPPED,
    Fold,
    Kernel,
    Scope,
    Value,
    folded,
    in_long_run,
    is_declared,
    name_of,
    window_us,
)
from gputelemetry.samples.rates import OTHER_RATE, direct_counters

# As long as the frame, whichever columns it has. A bare literal would be one value for the whole group.
_NULLS = pl.when(pl.first().is_null()).then(None)


def _column(name: str) -> pl.Expr:
    """Null if the frame lacks it: a pattern that matches no column is no error."""
    return pl.coalesce(pl.col(f"^{name}$"), None).alias(name)


_TIME = pl.coalesce(_column("time"), _NULLS).cast(pl.Datetime("us")).cast(pl.Int64)
_GPU = pl.struct(_column("node"), _column("gpu"))


_SPACING = _TIME.diff().shift(-1).forward_fill()
_LEAST_RUN = 8


def _for_each_gpu(aggregate: pl.Expr) -> pl.Expr:
    return aggregate.over(_GPU, order_by=_TIME, mapping_strategy="explode")


def _interval() -> pl.Expr:
    """What each of a GPU's samples stands for: the shortest spacing nearby, which a gap does not change."""
    shortest = _SPACING.rolling_min(_LEAST_RUN)
    local = shortest.reverse().rolling_max(_LEAST_RUN, min_samples=1).reverse()
    typical = _SPACING.median().round_sig_figs(2)
    is_other_rate = ~(local / typical).is_between(1 / OTHER_RATE, OTHER_RATE)
    return pl.when(is_other_rate).then(local).otherwise(typical).fill_null(1)


class Inline(Scope):
    """A group can hold any number of GPUs, in any order. It is taken for one job, on GPUs of no known model."""

    def __getitem__(self, value: Value) -> pl.Expr:
        if is_declared(value):
            return DEFINITIONS[name_of(value)].formula(self)
        match value:
            case "time":
                return _TIME
            case "sampled_us":
                return _for_each_gpu(_TIME.max() - _TIME.min())
            case "direct_counters":
                return direct_counters([_column(name).is_not_null() for name in DIRECT_ACTIVITY])
            case "longest_step_us":
                start, end = self.step("time")
                return window_us((end - start).round_sig_figs(2).drop_nulls().mode().min(), self.settings)
        return _column(name_of(value)).cast(pl.Float64)

    def step(self, counter: str) -> tuple[pl.Expr, pl.Expr]:
        reading = pl.element().struct[counter]
        return reading, reading.shift(-1)

    def fold(self, how: Fold, term: Value) -> pl.Expr:
        if is_declared(term) and DEFINITIONS[name_of(term)].level == "step":
            return self._over_steps(folded(how, self[term]))
        return _for_each_gpu(folded(how, self[term], _interval()))

    def long_runs(self, condition: Kernel, least_us: float) -> tuple[pl.Expr, pl.Expr]:
        start, end = self.step("time")
        is_long = in_long_run(self[condition], start, end, least_us)
        return self._over_steps((end - start).filter(is_long).sum()), self._over_steps(start.filter(is_long).min())

    def _over_steps(self, aggregate: pl.Expr) -> pl.Expr:
        """A GPU's readings become one list. Written out at each use, they would take polars a second to plan."""
        stepped = [self[name].alias(name) for name in STEPPED]
        readings = pl.struct(*stepped, time=_TIME).filter(pl.coalesce(stepped).is_not_null())
        return _for_each_gpu(readings.implode().list.agg(aggregate))

    def over_gpus(self, aggregate: pl.Expr) -> pl.Expr:
        return aggregate

    def over_windows(self, term: Value, aggregate: pl.Expr) -> pl.Expr:
        raise NotImplementedError("polars cannot group by window inside a group; use summarize")
