"""Times that a shell's loop adds to a log: `date` on a line of its own, or a time in front of each line."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from gputelemetry.core.schema import SECOND
from gputelemetry.files.source import Block, Source, decode, row_numbers
from gputelemetry.files.times import WEEKDAY, ZONE_LETTERS
from gputelemetry.readers.context import ReadContext

_CLOCK = r"\d\d?:\d\d:\d\d(?:\.\d+|,\d{9})?(?: [AP]M\b)?"
_ZONE = rf"(?:Z| ?[-+]\d\d:?\d\d| [-+]\d\d| (?:UTC|{ZONE_LETTERS})\b)?"
_DAY = r"(?:[A-Z][a-z]{2,8} +\d\d?|\d\d? +[A-Z][a-z]{2,8})"
_TIME = "|".join(
    (
        rf"(?:{WEEKDAY})?{_DAY},? +(?:{_CLOCK}{_ZONE} +\d{{4}}|\d{{4}},? +{_CLOCK}{_ZONE})",
        rf"\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}[T_ ]{_CLOCK}{_ZONE}",
        rf"(?:[A-Z][a-z]{{2}} +\d\d? )?{_CLOCK}",  # `ts` prints no year
        r"1\d{9}(?:\d{3}){0,3}(?:\.\d+)?",
    )
)
# The time is the one group. What `clear` prints may come first, and so may a frame such as `=== Date: ... ===`.
STAMP = rf'^(?:\x1b\[\d?[HJ]|[ \t"#=*\[-])*(?:(?i:date|time|timestamp) ?: *)?({_TIME})\b(?:\W*$|[\]"]?[,;:|]?[ \t]?)'


def unstamped(lines: Sequence[str]) -> list[str]:
    """Take the stamp off the start of each line.

    >>> unstamped(["Sun Mar  1 00:00:00 CET 2026", "[2026-03-01T00:00:00Z] GPU 0", "80 %"])
    ['', 'GPU 0', '80 %']
    """
    return [re.sub(STAMP, "", line) for line in lines]


def unstamped_blocks(source: Source, context: ReadContext) -> Iterator[Block]:
    """Yield the blocks without their stamps, and keep the stamps of the present block in `context.stamps`."""
    for block in source.blocks():
        text = pl.Series(decode(block.data).split("\n"))
        stamps = pl.DataFrame([row_numbers(len(text), block.first_line), text.str.extract(STAMP).alias("time")])
        if (stamps := stamps.drop_nulls()).is_empty():
            yield block
            continue
        context.stamps = stamps if context.stamps is None else pl.concat([context.stamps.tail(1), stamps])
        yield replace(block, data=text.str.replace(STAMP, "").str.join("\n").item().encode())


def stamps_of(lines: pl.Series, stamps: pl.DataFrame) -> pl.DataFrame:
    """Give each line the text of the last `time` that is on it or above it, and the line of that `stamp`."""
    time = pl.col("time").str.replace(r"^[A-Z][a-z]{2} +\d\d? ([\d:.]+)$", "$1")  # without a year, a time of day
    return lines.to_frame("line").join_asof(stamps.select("line", time, stamp="line"), on="line")


def spread_within_seconds(samples: pl.DataFrame) -> pl.DataFrame:
    """Spread the sweeps that share a stamp over its second. They would otherwise be merged as repeats."""
    gpu = [name for name in ("node", "gpu", "mig_id") if name in samples.columns]
    rows = samples.with_columns(second=pl.col("time").rle_id().over(gpu))
    rows = rows.with_columns(place=pl.int_range(pl.len()).over(*gpu, "second"), count=pl.len().over(*gpu, "second"))
    usual = rows.select(pl.col("count").median().cast(pl.Int64)).item() or 1
    # The first and last seconds are only partly filled: the first towards its end.
    count, is_first = pl.col("count").cast(pl.Int64), pl.col("second") == 0
    is_last = pl.col("second") == pl.max("second").over(gpu)
    slots = pl.when(is_first | is_last).then(count.clip(usual)).otherwise(count)
    place = pl.col("place") + pl.when(is_first).then(slots - count).otherwise(0)
    return rows.with_columns(time=pl.col("time") + place * SECOND // slots).select(samples.columns)
