"""Put the figures of a job's row into sentences, as polars expressions."""

import polars as pl

from gputelemetry.core.schema import SECOND
from gputelemetry.metrics.definitions import ratio, whole

col = pl.col

_MOST_GPUS_IN_A_SENTENCE = 4


def percent(fraction: pl.Expr) -> pl.Expr:
    return pl.format("{}%", whole(100 * fraction))


def minutes(microseconds: pl.Expr) -> pl.Expr:
    return pl.format("{} min", whole(microseconds / (60 * SECOND)))


def tenths(number: pl.Expr) -> pl.Expr:
    return number.round(6).round(1)


def counted(count: pl.Expr | str, noun: str) -> pl.Expr:
    count = col(count) if isinstance(count, str) else count
    return pl.format(f"{{}} {noun}{{}}", count, pl.when(count == 1).then(pl.lit("")).otherwise(pl.lit("s")))


def sentences(*parts: pl.Expr | str) -> pl.Expr:
    """Join sentences with spaces. A sentence that quotes an unknown figure is null, and is left out."""
    texts = (pl.lit(part) if isinstance(part, str) else part for part in parts)
    return pl.concat_str(texts, separator=" ", ignore_nulls=True)


def only_if(condition: pl.Expr, sentence: str) -> pl.Expr:
    return pl.when(condition).then(pl.lit(sentence))


def occupancy() -> pl.Expr:
    """Give a sentence on the occupancy while kernels ran, or null. DCGM's counter also averages over idle time."""
    while_busy = ratio(col("sm_occupancy_mean"), col("activity_mean")).clip(upper_bound=1)
    return pl.format("While kernels ran, occupancy was {}%.", tenths(100 * while_busy))


def listed(items: pl.Expr, last_joint: str = "and") -> pl.Expr:
    """Join a list of words with commas, and `last_joint` before the last."""
    return items.list.join(", ").str.replace(", ([^,]*)$", f" {last_joint} $1")


def named_gpus(places: str) -> pl.Expr:
    """Name the first few GPUs of a column that lists them. In a job of one node, the index is enough."""
    few, count = col(places).list.head(_MOST_GPUS_IN_A_SENTENCE), col(places).list.len()
    names = pl.when(col("nodes") == 1).then(few.list.eval(pl.element().str.extract(r"(\d+)$"))).otherwise(few)
    return (
        pl.when(count == 1)
        .then(pl.format("GPU {}", names.list.first()))
        .when(count <= _MOST_GPUS_IN_A_SENTENCE)
        .then(pl.format("GPUs {}", listed(names)))
        .otherwise(pl.format("GPUs {} and others", names.list.join(", ")))
    )
