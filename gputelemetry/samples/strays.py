"""Find when a machine's samples begin and end, apart from the few that a wrong clock has put far from the others."""

import time

import polars as pl

from gputelemetry.core import limits
from gputelemetry.core.schema import DAY, HOUR
from gputelemetry.files.period import Period
from gputelemetry.samples.hardware import stretches

_LONGEST_STRAY = 7 * DAY
_MOST_STRAY_SHARE = 0.1  # of the rows of the largest stretch


def without_strays(presence: pl.DataFrame, period: Period) -> pl.DataFrame:
    """Keep the rows of a census's `presence` that touch a period, but not the stray ones at either end.

    A stray stretch is over a day from all others and is small: it lasts under an hour, or has under half of the GPUs.
    """
    first, last = pl.col("first"), pl.col("last")
    kept = presence.filter(last >= period.since, first < period.until)
    # A store takes no such times, but an older one may have them.
    is_believable = first.is_between(limits.EARLIEST_US, time.time_ns() // 1000 + limits.CLOCK_AHEAD_US)
    kept = believable if (believable := kept.filter(is_believable)).height else kept
    if kept.is_empty() or kept.select(first.max() <= last.min() + DAY).item():
        return kept
    kept = stretches(kept.with_columns(machine=0), "machine", DAY)
    length, rows, gpus = pl.col("length"), pl.col("rows"), pl.col("gpus")
    is_slight = (length < HOUR) | ((length < _LONGEST_STRAY) & (2 * gpus < gpus.max()))
    sound = (
        kept.group_by("stretch")
        .agg(rows.sum(), length=last.max() - first.min(), gpus=pl.struct("node", "gpu").n_unique())
        .filter(~is_slight | (rows >= _MOST_STRAY_SHARE * rows.max()))["stretch"]
    )
    return kept.filter(pl.col("stretch").is_between(sound.min(), sound.max())).select(presence.columns)
