"""Tell where one scrape ends and the next begins, in a file of scrapes that have no times."""

import numpy as np
import polars as pl


def scrape_numbers(points: pl.DataFrame, series: pl.DataFrame) -> pl.Series:
    """Number each node's scrapes from 0. A scrape ends where one of its GPUs gives a counter again.

    Counting each series' own points would not do: a series can miss a scrape, or start late under a new label.
    """
    row = pl.col("row")
    rows = (
        points.select("series", "entity", place=pl.int_range(pl.len()))
        .hstack(series[points["series"], ["counter", "node"]])
        .sort(pl.col("node").to_physical(), maintain_order=True)
        .with_columns(row=pl.int_range(pl.len()), family=pl.struct("node", "counter").rle_id())
    )
    # Within one metric's lines, a GPU rightly has a series for each job on it.
    is_copy = pl.col("family") == pl.col("family").shift().over("entity", "counter")
    earlier = pl.when(is_copy).then(row.shift().over("series")).otherwise(row.shift().over("entity", "counter"))
    repeats = rows.select(row, earlier=earlier).drop_nulls()

    first_repeat = np.full(rows.height + 1, rows.height)
    np.minimum.at(first_repeat, repeats["earlier"].to_numpy(), repeats["row"].to_numpy())
    node_starts = rows.filter(pl.col("node").is_first_distinct())["row"].to_numpy()
    np.minimum.at(first_repeat, node_starts[1:] - 1, node_starts[1:])
    next_start = np.minimum.accumulate(first_repeat[::-1])[::-1]
    is_start, at = np.zeros(rows.height, np.int64), 0
    while at < rows.height:  # a step for each scrape
        is_start[at], at = 1, next_start[at]
    scrape = pl.col("is_start").cum_sum().over("node") - 1
    return rows.with_columns(is_start=is_start).select("place", scrape).sort("place")["is_start"]
