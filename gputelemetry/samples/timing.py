"""Give the stretches in which jobs held GPUs their sampling rates, cutting them where a rate changes."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, Ints, ranges, run_starts, stretches_of
from gputelemetry.core.limits import GPUS_PER_NODE
from gputelemetry.core.schema import FOREVER
from gputelemetry.samples.rates import ENOUGH_SPACINGS, LOOKBACK_ROWS, LOOKBACK_US, RATE, rates_of

_GPU = ("job", "node_id", "gpu")
_ROWS_AT_ONCE = 2**20  # working out rates takes some 300 bytes for a row


class Rows(NamedTuple):
    """Whole series, numbered `node_id` × `GPUS_PER_NODE` + `gpu`. All rows before `complete_until` have come by now."""

    series: Ints
    starts: Ints
    time: Ints
    counters: Array
    complete_until: int


def with_rates(
    holdings: pl.DataFrame,
    steady: pl.DataFrame,
    read: Callable[[pl.DataFrame], Iterable[Rows]],
    default_interval: int | None,
) -> pl.DataFrame:
    """Add the `RATE` to each holding that has samples, and the number of the `holding` that it was cut from.

    Holdings have `job`, `node_id`, `first_gpu`, `end_gpu`, `from` and `to`, and `steady` spans a `node_id`. `read` gets
    the `node_id`, `from` and `to` of what must be looked at, and yields at least those rows, in order of time.
    """
    spans = steady.sort("first").with_columns(next_first=pl.col("first").shift(-1).over("node_id")).sort("last")
    near = (
        holdings.with_row_index("holding")
        .filter(pl.col("to") > pl.lit(spans["first"].min()), pl.col("from") <= pl.lit(spans["last"].max()))
        .sort("from")
        .join_asof(spans, left_on="from", right_on="last", by="node_id", strategy="forward", check_sortedness=False)
        .filter(pl.col("first") < pl.col("to"))
    )
    is_settled = pl.col("to") - pl.col("first") >= ENOUGH_SPACINGS * pl.col("interval")
    is_plain = (is_settled & (pl.col("next_first") >= pl.col("to")).fill_null(True)).fill_null(False)
    near = near.with_columns(is_plain=is_plain.all().over("job", "node_id"))
    columns = ("holding", *holdings.columns, *RATE)
    plain, others = near.filter("is_plain").select(columns), near.filter(~pl.col("is_plain"))
    if others.is_empty():
        return plain
    each_gpu = others.drop(*RATE).with_columns(gpu=pl.int_ranges("first_gpu", "end_gpu", dtype=pl.Int32)).explode("gpu")
    rates = pl.concat(_rates(each_gpu.group_by(_GPU).agg(pl.min("from"), pl.max("to")), read))
    is_first, until = pl.struct(_GPU).is_first_distinct(), pl.col("since").shift(-1).over(_GPU)
    cut = each_gpu.join(rates.with_columns(since=pl.when(~is_first).then("since"), until=until), on=_GPU).with_columns(
        pl.max_horizontal("from", "since").alias("from"),
        pl.col("interval", "row_interval").fill_null(pl.lit(default_interval)),
        to=pl.min_horizontal("to", "until"),
        first_gpu="gpu",
        end_gpu=pl.col("gpu") + 1,
    )
    return pl.concat([plain, cut.filter(pl.col("to") > pl.col("from")).select(columns)], how="vertical_relaxed")


def _rates(spans: pl.DataFrame, read: Callable[[pl.DataFrame], Iterable[Rows]]) -> list[pl.DataFrame]:
    """Gather each job's rows, and let go of them once it has ended."""
    spans = spans.with_columns(series=pl.col("node_id") * GPUS_PER_NODE + pl.col("gpu"), until=pl.max("to").over("job"))
    spans = spans.sort("series")
    series, since, until = (spans[name].to_numpy() for name in ("series", "from", "to"))
    node = spans.select(pl.struct("job", "node_id").rank("dense")).to_series().to_numpy()
    no_rows = pl.Schema({"span": pl.UInt32, "time": pl.Int64, "counters": pl.UInt8}).to_frame()
    rates, waiting, most = [], [no_rows], 2 * _ROWS_AT_ONCE

    def taken(nodes: Ints) -> pl.DataFrame:
        is_wanted = pl.Series(np.isin(node, nodes))
        masks = [is_wanted.gather(rows["span"]) for rows in waiting]
        found = pl.concat(rows.filter(mask) for rows, mask in zip(waiting, masks, strict=True))
        for at, mask in enumerate(masks):
            waiting[at] = waiting[at].filter(~mask)
        return found

    def settle(rows: pl.DataFrame) -> None:
        rows = rows.rechunk().hstack(spans.select(*_GPU, "from")[rows["span"]])
        rates.append(rates_of(rows.with_columns(is_own=pl.col("time") >= pl.col("from"))))

    def finish(complete_until: int) -> None:
        counts = np.sum([np.bincount(node[rows["span"]], minlength=node.max() + 1) for rows in waiting], axis=0)
        for long in np.argwhere(counts > 2 * _ROWS_AT_ONCE):
            # Millions of rows of one node are settled a million at a time, at cuts that depend only on the rows.
            rows = taken(long)
            time = rows["time"].to_numpy()
            own = np.sort(time[(time >= since[rows["span"]]) & (time < complete_until)])
            while len(own) > 2 * _ROWS_AT_ONCE:
                cut = own[_ROWS_AT_ONCE]
                settle(rows.filter(pl.col("time") < cut))
                rows, own = rows.filter(pl.col("time") >= cut), own[own.searchsorted(cut) :]
            waiting.append(rows)
        ended = np.unique(node[spans["until"].to_numpy() <= complete_until])
        for some in np.split(ended, run_starts(counts[ended].cumsum() // _ROWS_AT_ONCE)[1:]):
            settle(taken(some))
        waiting[:] = [no_rows, *filter(len, waiting)]

    for rows in read(spans.select("node_id", pl.col("from") - LOOKBACK_US, "to")):
        span, (early, own, end) = stretches_of(
            rows.series, rows.starts, rows.time, series, [since - LOOKBACK_US, since, until]
        )
        first = np.maximum(early, own - LOOKBACK_ROWS)
        wanted = ranges(first, end - first)
        waiting.append(
            pl.DataFrame([np.repeat(span, end - first), rows.time[wanted], rows.counters[wanted]], no_rows.schema)
        )
        if sum(map(len, waiting)) > most:
            finish(rows.complete_until)
            most = sum(map(len, waiting)) + 2 * _ROWS_AT_ONCE
    finish(FOREVER)
    return rates
