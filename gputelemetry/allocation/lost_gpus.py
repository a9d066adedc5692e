"""Notice GPUs that fall silent for good while others of their node go on."""

import polars as pl

from gputelemetry.allocation.holdings import Allocation, series
from gputelemetry.core.errors import quoted
from gputelemetry.core.schema import SECOND, TIME
from gputelemetry.core.tally import counted

# Loggers stop at slightly different times, and a file can be cut in the middle of a sweep.
_LEAST_SILENCE_US, _LEAST_MISSED_SAMPLES = 30 * SECOND, 5
_MOST_NAMED = 4


def lost_note(presence: pl.DataFrame, allocation: Allocation, *, held_only: bool, has_clock: bool) -> list[str]:
    """Give a sentence that names the lost GPUs and the times. With `held_only`, name only those that a job held."""
    if (lost := fallen_silent(presence)).is_empty():
        return []
    lost = lost.join(allocation.gpus.select("node", "node_id").unique(), on="node").with_columns(series())
    held = (
        lost.join(allocation.holdings, on="node_id")
        .filter(pl.col("gpu").is_between("first_gpu", "end_gpu", closed="left"))
        .join(allocation.jobs.select("job", pl.col("end").cast(pl.Int64)), on="job")
    )
    # A trace that was taken inside a job ends with it.
    ended = held.filter(pl.col("end").is_between("last_reading", "missed_by"))
    lost = lost.join(ended, on="series", how="anti")
    if held_only:
        lost = lost.join(held.filter(pl.col("end") > pl.col("missed_by")), on="series", how="semi")
    if lost.is_empty():
        return []
    time = pl.col("last_reading")
    when = time.cast(TIME).dt.strftime("%F %T UTC") if has_clock else pl.format("{} s", time // SECOND)
    named = lost.sort("last_reading", "series").head(_MOST_NAMED).select("gpu", "node", when).rows()
    places = ", ".join(f"GPU {gpu} of {quoted(node)} after {when}" for gpu, node, when in named)
    return [
        f"{counted(lost.height, 'GPU')} {'was' if lost.height == 1 else 'were'} lost, and gave no more readings while"
        f" others of the node did: {places}{', ...' * (lost.height > _MOST_NAMED)}. Look for Xid errors in dmesg there."
    ]


def fallen_silent(presence: pl.DataFrame) -> pl.DataFrame:
    """Find the GPUs that fell silent, each with its `last_reading`, and `missed_by`: when that was no mere gap."""
    last = presence["last_reading"].drop_nulls().to_numpy()
    if not len(last) or last.max() - last.min() <= _LEAST_SILENCE_US:  # as in nearly every trace
        return presence.clear()
    spacing = (pl.col("last") - pl.col("first")) // (pl.col("rows") - 1)
    silence = pl.max_horizontal(_LEAST_MISSED_SAMPLES * spacing, _LEAST_SILENCE_US)
    stretches = presence.drop_nulls("last_reading").filter(pl.col("rows") > 1)
    latest = stretches.sort("first").unique(["node", "gpu"], keep="last")
    latest = latest.select("node", "gpu", "last_reading", missed_by=pl.col("last_reading") + silence)
    others = stretches.select("node", "first", until="last_reading")
    goes_on = (pl.col("first") <= pl.col("missed_by")) & (pl.col("until") > pl.col("missed_by"))
    early = latest.filter(pl.col("missed_by") < pl.col("last_reading").max().over("node"))
    return early.join(others, on="node").filter(goes_on).select(latest.columns).unique()
