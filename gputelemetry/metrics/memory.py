"""How much of the GPUs' HBM a job used at its peak."""

import polars as pl

from gputelemetry.core.arrays import Array
from gputelemetry.core.settings import Settings
from gputelemetry.engine.chunk import Chunk
from gputelemetry.engine.segments import Segments
from gputelemetry.metrics.activity import ratio

_SOURCES = {"hbm_peak_mib": "hbm_used_mib", "hbm_total_mib": "hbm_total_mib"}
PEAKS = tuple(_SOURCES)


def reduce(chunk: Chunk, segments: Segments) -> dict[str, Array]:
    return {name: segments.max(chunk.counters[source]) for name, source in _SOURCES.items() if source in chunk.counters}


def per_gpu(settings: Settings) -> list[pl.Expr]:
    measured = pl.when(pl.col("hbm_total_mib") > 0).then("hbm_total_mib")
    capacity = pl.coalesce(measured, pl.lit(settings.hbm_capacity_mib, pl.Float64), "model_hbm_mib")
    return [
        capacity.alias("hbm_capacity_mib"),
        ratio(pl.col("hbm_peak_mib"), capacity).alias("hbm_peak_fraction"),
    ]


def per_job() -> list[pl.Expr]:
    return [pl.col("hbm_peak_mib", "hbm_peak_fraction").max(), pl.col("hbm_capacity_mib").min()]
