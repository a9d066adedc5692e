"""Choose the length of a job's windows, which depends on how often its activity was sampled."""

from itertools import pairwise
from math import sqrt

import polars as pl

from gputelemetry.core.schema import SECOND
from gputelemetry.core.settings import Settings
from gputelemetry.metrics.definitions import Scope, per_activity, per_job, ratio
from gputelemetry.samples.timeline import SHORT_S

# An interval is taken for the nearest of these, so that jitter and lost samples do not give each job its own window.
_USUAL_INTERVALS_S = (
    *(0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5, 1, 2, 3, 5, 10, 15, 20, 30, 45),
    *(60 * minutes for minutes in (1, 1.5, 2, 3, 4, 5, 10, 15, 20, 30, 60, 120, 240, 360, 720, 1440)),
)
_SURELY_THE_RATE_S = 1.25 * SHORT_S  # samples that are lost by chance leave holes, or spans of about `SHORT_S` at most
_USUAL_US = pl.Series([round(seconds * SECOND) for seconds in _USUAL_INTERVALS_S])
_HALFWAY_US = pl.Series([sqrt(shorter * longer) for shorter, longer in pairwise(_USUAL_US)])


def window_for(interval_us: pl.Expr, settings: Settings) -> pl.Expr:
    """Give the window for a sampling interval. It has room for two samples, so that jitter leaves no window empty."""
    nearest = pl.lit(_HALFWAY_US).search_sorted(interval_us.cast(pl.Float64).fill_null(0))
    return pl.max_horizontal(round(settings.window_s * SECOND), 2 * pl.lit(_USUAL_US).gather(nearest))


def misfit_windows(table: pl.DataFrame) -> pl.DataFrame:
    """Give the right `window_us` of each `job` in a plan's result whose samples were folded by another window.

    Samples are folded by a window that is guessed from their spacing, since only the result tells which one fits.
    """
    fitting = pl.coalesce(pl.col("^fitting_window_us$"), "window_us")
    return table.filter(fitting != pl.col("window_us")).select("job", window_us=fitting)


@per_activity
def activity_span(m: Scope) -> pl.Expr:
    return m["activity_span_s"]


@per_job
def fitting_window_us(m: Scope) -> pl.Expr:
    """Give the window that fits the job's slowest sampling; null without activity readings."""
    longest = m.max(activity_span)
    slowest = (
        pl.when(longest > _SURELY_THE_RATE_S)
        .then(longest)
        .otherwise(ratio(m.sum(activity_span), m.count(activity_span)))
    )
    slowest = m.over_gpus(slowest.max())
    return pl.when(slowest.is_not_null()).then(window_for(slowest * SECOND, m.settings))
