"""The output of a Jetson's `tegrastats`. `collect/tegra_line.py` says what its lines mean."""

import re
from collections.abc import Iterator

import polars as pl

from gputelemetry.core.schema import SECOND
from gputelemetry.files.context import because
from gputelemetry.files.source import Source
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.table import Table
from gputelemetry.readers.tegra_line import BOARD_NOTE, COUNTERS, RAIL_SETS, START, rail_pattern

FORMAT = "tegrastats"

_OWN_STAMP = r"^(\d\d)-(\d\d)-(\d{4}) "  # the month comes first in every locale
_WHOLE_SECONDS = r"(:\d\d:\d\d( ?[A-Za-z]+|[-+]\d\d:?\d\d)?|^\d{10})$"
# What `date` prints, which people put above a log that has no times.
_DATE_LINE = r"^\s*[A-Z][a-z]{2}\s+([A-Z][a-z]{2}\s+\d\d?\s+\d\d:\d\d:\d\d)\s+(\S+)\s+(\d{4})\s*$"


def sniff(source: Source) -> bool:
    return any(re.search(rf"{START}\s+\(lfb ", line) for line in source.head_lines(50))


def read(source: Source, context: ReadContext) -> Iterator[pl.DataFrame]:
    # A line's time depends on its neighbours, so all are taken together. As numbers, a week of them is some 50 MB.
    lines = pl.concat(_parsed(block.to_frame(), context) for block in source.blocks())
    rows = lines.with_columns(pl.col("date", "is_utc").forward_fill(), run=pl.col("date").is_not_null().cum_sum())
    rows = rows.filter(pl.col("hbm_total_mib").is_not_null())
    if rows.is_empty():
        return
    context.tally.note(BOARD_NOTE)
    if not rows["power_w"].count():
        context.note("there is no power rail that we know; on some boards tegrastats prints them only under sudo.")
    elif count := rows["power_w"].null_count():
        first = rows.filter(pl.col("power_w").is_null())["line"][0]
        context.set_cells_aside("power rail missing or unreadable", count, first, "power")

    counters = [name for name in (*COUNTERS, "power_w") if rows[name].count()]
    times = _times(rows, context)
    cells = rows.select(*times, pl.lit(0).alias("gpu"), *counters)
    names = [f"{name} [fraction]" if name.endswith("_util") else name for name in cells.columns]
    samples = Table(names, context).samples(cells, rows["line"])
    yield _spread_within_seconds(samples) if rows["stamp"].str.contains(_WHOLE_SECONDS).any() else samples


def _parsed(lines: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    text = pl.col("text")
    # Two of them writing to one file can run their lines together.
    is_sample, is_date = text.str.count_matches(START) == 1, text.str.contains(_DATE_LINE)
    lines = context.without(lines, because(~is_sample & ~is_date, "not a line of tegrastats"))

    def number(pattern: str) -> pl.Expr:
        return text.str.extract(pattern).cast(pl.Float64, strict=False)

    stamp = text.str.extract(rf"^[\s\[\"]*(\S.*?)[\s\]\",;:|]*{START}").str.replace_all(r"\s+", " ")
    totals = [pl.sum_horizontal((number(rail_pattern(r)) for r in rails), ignore_nulls=False) for rails in RAIL_SETS]
    date = text.str.extract_groups(_DATE_LINE).struct
    return lines.select(
        "line",
        *((number(pattern) * scale).alias(name) for name, (pattern, scale) in COUNTERS.items()),
        power_w=pl.coalesce(totals) / 1000,
        stamp=pl.when(stamp.str.contains(r"\d:\d\d|\d{10}")).then(stamp.str.replace(_OWN_STAMP, "$3-$1-$2 ")),
        date=pl.concat_str(date[2], date[0].str.replace_all(r"\s+", " "), separator=" ").str.to_datetime(
            "%Y %b %d %H:%M:%S", time_unit="us", strict=False
        ),
        is_utc=date[1].is_in(["UTC", "GMT"]),
    )


def _times(rows: pl.DataFrame, context: ReadContext) -> list[pl.Expr]:
    """The time column, if there is anything to make one from."""
    if rows["stamp"].count() >= rows.height / 2:
        return [pl.col("stamp").alias("time")]
    if rows["date"].null_count():
        return []
    context.note_assumed_interval()
    step = pl.duration(microseconds=pl.int_range(pl.len()).over("run") * round(context.interval * SECOND))
    time = (pl.col("date") + step).alias("time")
    return [time.dt.replace_time_zone("UTC") if rows["is_utc"].all() else time]  # other zones' letters are ambiguous


def _spread_within_seconds(samples: pl.DataFrame) -> pl.DataFrame:
    """Stamps are whole seconds, so the lines of a faster log share them, and would be merged as repeats."""
    second = pl.col("time").rle_id()
    rows = samples.with_columns(second=second, place=pl.int_range(pl.len()).over(second), count=pl.len().over(second))
    usual = rows.select(pl.col("count").median().cast(pl.Int64)).item() or 1
    # The first and last seconds are only partly filled: the first towards its end.
    count, is_first = pl.col("count").cast(pl.Int64), pl.col("second") == 0
    slots = pl.when(is_first | (pl.col("second") == pl.max("second"))).then(count.clip(usual)).otherwise(count)
    place = pl.col("place") + pl.when(is_first).then(slots - count).otherwise(0)
    return rows.with_columns(time=pl.col("time") + place * SECOND // slots).select(samples.columns)
