"""How a job's GPUs were sampled: the time that each sample stands for, and which counters give its activity.

Both are worked out from the job's samples and a few before them, never from later ones. That takes a pass over the
samples. The census spares it where a node's sampling is plainly `steady`, which is nearly everywhere.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, Ints, run_ends
from gputelemetry.core.schema import DIRECT_ACTIVITY, HOUR, INDIRECT_ACTIVITY

# Which counters a row has, as bits. The direct ones come first, in their order.
_HAS = (*([name] for name in DIRECT_ACTIVITY), INDIRECT_ACTIVITY, ["power_w"])
_DIRECT, _INDIRECT, _POWER = 0b111, 0b1000, 0b10000
ALL_DIRECT = len(DIRECT_ACTIVITY)

RATE = {
    "interval": pl.Int64(),  # between samples that have an activity
    "row_interval": pl.Int64(),  # what a row stands for, which is less where other counters come in between
    "power_interval": pl.Int64(),
    "direct_counters": pl.Int8(),  # how many of them may give the activity; with none, pipes and DRAM do
}
# Each node's samples, as spans. The rate is null in a span where it is not plain.
STEADY = pl.Schema({"node": pl.String(), "first": pl.Int64(), "last": pl.Int64(), **RATE})

LOOKBACK_US, LOOKBACK_ROWS = HOUR, 64
ENOUGH_SPACINGS = 30
_LEAST_RUN = 4
_ALIKE, OTHER_RATE = 1.15, 1.3  # ratios of spacings
_LEAST_SKIPPED = 12  # fewer samples than this can be lost by chance, at even distances
_POWERS_OF_TEN = 10 ** np.arange(18)


def counters_in(samples: pl.DataFrame) -> Array:
    """The bits of each row."""
    masks = np.zeros(samples.height, np.uint8)
    for bit, names in enumerate(_HAS):
        if present := [name for name in names if name in samples.columns]:
            masks |= 1 << bit
            lacking = samples.select_seq(pl.arg_where(pl.all_horizontal(pl.col(present).is_null())))
            masks[lacking.to_series().to_numpy()] ^= 1 << bit
    return masks


def direct_counters(has: Sequence[pl.Expr]) -> pl.Expr:
    """From whether each of a GPU's rows, in order, has each direct counter.

    A later counter fills in for an earlier one, unless that is sampled less often. They would then take turns.
    """
    has_any = pl.any_horizontal(has)
    cases = [pl.when(~has_any.any()).then(0)]
    for count, own in enumerate((own.filter(has_any) for own in has[:-1]), 1):
        is_slower = (own.sum() >= _LEAST_RUN) & ((own & own.shift()).sum() < own.sum() / 4)
        cases += [pl.when(is_slower).then(count), pl.when(own.any()).then(ALL_DIRECT)]
    return pl.coalesce(*cases, ALL_DIRECT).cast(pl.Int8)


def rates_of(rows: pl.DataFrame) -> pl.DataFrame:
    """The `RATE` of each `job`, `node_id` and `gpu`, `since` each time at which it changed.

    The rows also have `time`, `counters` and `is_own`, which is false for those before the job. A GPU's are in order.
    `interval` is null where no GPU of a node has two samples.
    """
    gpu, counters, is_own = ("job", "node_id", "gpu"), pl.col("counters"), pl.col("is_own")
    time = pl.col("time")
    own = rows.filter(is_own).group_by(gpu)
    facts = own.agg(
        direct_counters=direct_counters([(counters & (1 << bit)) > 0 for bit in range(ALL_DIRECT)]),
        own_rows=pl.len(),
        last_row=time.max(),
        has_indirect=((counters & _INDIRECT) > 0).any(),
        power_interval=time.filter((counters & _POWER) > 0).diff().quantile(0.1).cast(pl.Int64),
    )
    count = pl.col("direct_counters")
    bits = pl.when(count > 0).then(2**count - 1).when("has_indirect").then(_INDIRECT).cast(pl.UInt8)
    timed = (
        rows.join(facts.with_row_index("series"), on=gpu, maintain_order="left")
        .sort("series", maintain_order=True)
        .filter(is_own | (is_own.not_().cum_sum(reverse=True).over("series") <= LOOKBACK_ROWS))
        .filter(((counters & bits) > 0).fill_null(True))
        .with_columns(spacing=pl.when(pl.col("series") == pl.col("series").shift(-1)).then(time.shift(-1) - time))
    )
    timed = _with_regimes(timed).with_columns(rounded=pl.Series(two_digits(timed["spacing"].fill_null(0).to_numpy())))
    regime = ("job", "node_id", "regime")
    intervals = (
        timed.filter(pl.col("rounded") > 0)
        .filter(is_own | (is_own.sum().over(regime) < ENOUGH_SPACINGS))
        .group_by(regime)
        .agg(interval=pl.col("rounded").mode().min())
    )
    rows_per_sample = (pl.col("own_rows") / pl.len().over("series")).round()
    changed = (
        timed.filter(is_own)
        .with_columns(
            rows_per_sample=pl.when(rows_per_sample > 2).then(rows_per_sample).otherwise(1),
            lag=pl.col("last_row") - time.max().over("series"),
        )
        .filter(pl.struct("series", "regime").rle_id().is_first_distinct())
        .join(intervals, on=regime, how="left", maintain_order="left")
        .with_columns(row_interval=(pl.col("interval") / pl.col("rows_per_sample")).cast(pl.Int64))
    )
    # The last row lasts at least as long as the last activity does.
    rest = pl.col("interval") - pl.col("lag")
    ends = changed.unique("series", keep="last").filter(rest > pl.col("row_interval"))
    ends = ends.with_columns(row_interval=rest, time="last_row")
    return pl.concat([changed, ends]).select(*gpu, *RATE, since=time)


def _with_regimes(timed: pl.DataFrame) -> pl.DataFrame:
    """Number a node's rates from the fastest, and give each row that of the latest run of like spacings on its GPU."""
    spacing, level = pl.col("spacing"), pl.col("level")
    goes_on = (spacing / spacing.shift()).is_between(1 / _ALIKE, _ALIKE)
    timed = timed.with_columns(run=goes_on.not_().fill_null(True).cum_sum())
    times_slower = level / level.min().over("series")
    runs = (
        timed.group_by("run")
        .agg(pl.first("job", "node_id", "series"), spacings=spacing.count(), level=spacing.median())
        .filter(pl.col("spacings") >= _LEAST_RUN, level > 0)
        .filter((times_slower < OTHER_RATE) | (pl.col("spacings") * (times_slower - 1) >= _LEAST_SKIPPED - 0.5))
        .sort("level")
        .select("run", regime=(level / level.shift() >= OTHER_RATE).fill_null(False).cum_sum().over("job", "node_id"))
    )
    regime = pl.col("regime").forward_fill().backward_fill().over("series").fill_null(0)
    return timed.join(runs, on="run", how="left", maintain_order="left").with_columns(regime)


def steady_spans(samples: pl.DataFrame, starts: Ints) -> pl.DataFrame:
    """A span for each node, which has a rate if `rates_of` would give that one to any job in it.

    So it does if nine rows in ten come at one interval with the GPU's leading counters, and no three in a row do not.
    """
    time, masks = samples["time"].to_numpy(), counters_in(samples)
    rows = run_ends(starts, len(time)) - starts
    spacing = np.diff(time, prepend=time[0])
    some = starts[:, None] + (rows[:, None] * np.array([0.3, 0.5, 0.7])).astype(np.intp)
    interval = two_digits(np.sort(spacing[some])[:, 1].clip(1))
    least, most = ((interval + two_digits(interval + step * _unit(interval + step))) // 2 for step in (-1, 1))

    ever = np.bitwise_or.reduceat(masks, starts)
    activity = ever & (_DIRECT | _INDIRECT)
    leading = (activity & -activity) | (ever & _POWER)
    is_odd = (spacing - np.repeat(least + 1, rows)).view(np.uint64) >= np.repeat(most - least - 1, rows).view(np.uint64)
    is_odd[starts] = False
    is_odd |= (~masks & np.repeat(leading, rows)) > 0
    odd = np.flatnonzero(is_odd)
    owner = starts.searchsorted(odd, side="right") - 1
    is_plain = (rows > 2 * _LEAST_RUN) & (np.bincount(owner, minlength=len(starts)) <= rows / 10)
    is_plain[owner[2:][odd[2:] - odd[:-2] == 2]] = False

    gpus = samples[starts, ["node"]].with_columns(
        pl.col("node").cast(pl.String),
        first=time[starts],
        last=time[starts + rows - 1],
        interval=interval,
        direct_counters=np.where(ever & _DIRECT, ALL_DIRECT, 0).astype(np.int8),
        is_plain=is_plain,
    )
    rate = pl.col("interval", "direct_counters")
    is_steady = pl.col("is_plain").all() & pl.all_horizontal(rate.min() == rate.max())
    nodes = gpus.group_by("node", maintain_order=True).agg(
        pl.min("first"), pl.max("last"), pl.when(is_steady).then(rate.min())
    )
    return nodes.with_columns(power_interval="interval", row_interval="interval").select(STEADY.names())


def joined_steady(spans: pl.DataFrame) -> pl.DataFrame:
    """Join each node's consecutive spans that have the same rate, or none."""
    spans = spans.sort("node", "first")
    groups = spans.group_by(span=pl.struct("node", *RATE).rle_id(), maintain_order=True)
    return groups.agg(pl.exclude("last").first(), pl.col("last").max()).select(STEADY.names())


def two_digits(spacing: Ints) -> Ints:
    """Round to two significant digits.

    >>> two_digits(np.array([9_996_000, 10_004_000, 823_000, 7, 0]))
    array([10000000, 10000000,   820000,        7,        0])
    """
    unit = _unit(spacing)
    rounded: Ints = np.rint(spacing / unit).astype(np.int64) * unit
    return rounded


def _unit(spacing: Ints) -> Ints:
    """Of the second significant digit."""
    return _POWERS_OF_TEN.take((_POWERS_OF_TEN.searchsorted(spacing, side="right") - 2).clip(0))
