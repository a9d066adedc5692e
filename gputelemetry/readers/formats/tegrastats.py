"""The output of a Jetson's `tegrastats`. `tegra_line.py` says what its lines mean."""

import re
from collections.abc import Iterator

import polars as pl

from gputelemetry.files.context import because
from gputelemetry.files.source import Source
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.formats.tegra_line import BOARD_NOTE, COUNTERS, RAIL_SETS, START, rail_pattern
from gputelemetry.readers.tables.stamps import STAMP, spread_within_seconds
from gputelemetry.readers.tables.table import Table

FORMAT = "tegrastats"

_OWN_STAMP = r"^(\d\d)-(\d\d)-(\d{4}) "  # the month comes first in every locale
_WHOLE_SECONDS = r"(:\d\d:\d\d( ?[A-Za-z]+|[-+]\d\d:?\d\d)?|^\d{10})$"


def sniff(source: Source) -> bool:
    return any(re.search(rf"{START}\s+\(lfb ", line) for line in source.head_lines(50) if "(lfb " in line)


def read(source: Source, context: ReadContext) -> Iterator[pl.DataFrame]:
    # A line's time depends on its neighbours, so all are taken together. As numbers, a week of them is some 50 MB.
    lines = pl.concat(_parsed(block.to_frame(), context) for block in source.blocks())
    rows = lines.filter(pl.col("hbm_total_mib").is_not_null())
    if rows.is_empty():
        return
    context.tally.note(BOARD_NOTE)
    if not rows["power_w"].count():
        context.note("there is no power rail that we know; on some boards tegrastats prints them only under sudo.")
    elif count := rows["power_w"].null_count():
        first = rows.filter(pl.col("power_w").is_null())["line"][0]
        context.set_cells_aside("power rail missing or unreadable", count, first, "power")

    counters = [name for name in (*COUNTERS, "power_w") if rows[name].count()]
    times = [pl.col("stamp").alias("time")] if rows["stamp"].count() >= rows.height / 2 else []
    dates = lines.select("line", time="date").drop_nulls()
    if dates.height and dates["line"][0] < rows["line"][0]:
        context.stamps = dates
    cells = rows.select(*times, pl.lit(0).alias("gpu"), *counters, gpu_model=pl.lit("Jetson"))
    names = [f"{name} [fraction]" if name.endswith("_util") else name for name in cells.columns]
    samples = Table(names, context).samples(cells, rows["line"])
    yield spread_within_seconds(samples) if rows["stamp"].str.contains(_WHOLE_SECONDS).any() else samples


def _parsed(lines: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    text = pl.col("text")
    # Two of them writing to one file can run their lines together.
    is_sample, is_date = text.str.count_matches(START) == 1, text.str.replace(STAMP, "") == ""
    lines = context.without(lines, because(~is_sample & ~is_date, "not a line of tegrastats"))

    def number(pattern: str) -> pl.Expr:
        return text.str.extract(pattern).cast(pl.Float64, strict=False)

    stamp = text.str.extract(rf"^[\s\[\"]*(\S.*?)[\s\]\",;:|]*{START}").str.replace_all(r"\s+", " ")
    totals = [pl.sum_horizontal((number(rail_pattern(r)) for r in rails), ignore_nulls=False) for rails in RAIL_SETS]
    return lines.select(
        "line",
        *((number(pattern) * scale).alias(name) for name, (pattern, scale) in COUNTERS.items()),
        power_w=pl.coalesce(totals) / 1000,
        stamp=pl.when(stamp.str.contains(r"\d:\d\d|\d{10}")).then(stamp.str.replace(_OWN_STAMP, "$3-$1-$2 ")),
        date=pl.when(is_date).then(text.str.extract(STAMP)),
    )
