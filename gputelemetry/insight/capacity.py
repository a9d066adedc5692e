"""The whole machine: from the GPU-hours that were installed down to those at a roof, and what their energy cost."""

from collections import defaultdict
from dataclasses import dataclass

import polars as pl

from gputelemetry.core.schema import HOUR
from gputelemetry.core.settings import Settings
from gputelemetry.insight.accounting import JOULES_PER_KWH, at_roof
from gputelemetry.insight.cutting import Source, split
from gputelemetry.insight.period import Period

MEANINGS = {
    "installed": "all the GPUs, all the time",
    "not reporting": "no job and no samples: down, or not monitored",
    "unallocated": "up, but held by no job",
    "allocated": "held by jobs",
    "busy": "of the allocated: running a kernel",
    "at the roof": "of the busy: arithmetic or memory fully used",
}


@dataclass(frozen=True)
class Capacity:
    """`table` has the parts. The rest is GPU-hours of work that belongs to no job's row."""

    table: pl.DataFrame
    busy_on_shared_nodes: float = 0
    busy_without_a_job: float = 0


def capacity(source: Source, site: Settings, *, is_whole_machine: bool) -> Capacity:
    """For only some of a machine's jobs, the table starts at `allocated`."""
    jobs = source.cut
    allocated, busy = float(jobs["gpu_hours"].sum()), float(jobs["hours_busy"].sum())
    roof = jobs.select(at_roof()).item()
    measured = allocated - float(jobs["hours_unobserved"].sum())
    hours: dict[str, float | None] = {"allocated": allocated}
    joules: dict[str, float | None] = {"allocated": float(jobs["energy_j"].sum()) or None}
    span, held, free = source.span(), *_sums(source)
    idle_hours = held["idle_hours"] + free["idle_hours"]
    idle_j_per_hour = (held["idle_j"] + free["idle_j"]) / idle_hours if idle_hours else None
    shared_busy = stray_busy = 0.0

    if is_whole_machine and span and (installed := _installed(source, span, site)) is not None:
        hours["installed"] = installed = max(installed, allocated)
        hours["unallocated"] = unallocated = installed - allocated
    if is_whole_machine and source.history:
        # The GPUs of a job that cannot be told from its neighbours look as if nobody held them.
        shared = min(float(jobs.filter(attribution="ambiguous")["gpu_hours"].sum()), free["reporting_hours"])
        vacant = free["reporting_hours"] - shared
        hours |= {"unallocated": min(vacant, unallocated), "not reporting": max(unallocated - vacant, 0)}
        shared_busy = min(free["busy_hours"], shared)
        stray_busy = free["busy_hours"] - shared_busy
        busy, measured = busy + shared_busy, measured + shared
        if shared_busy and free["busy_hours_at_roof"]:
            roof = (roof or 0) + free["busy_hours_at_roof"] * shared_busy / free["busy_hours"]
        if total := held["energy_j"] + free["energy_j"]:
            vacant_j = free["energy_j"]
            if shared:
                vacant_j = _idle_part(vacant_j, vacant, free["reporting_hours"], idle_j_per_hour)
            joules = {"installed": total, "unallocated": vacant_j, "allocated": total - vacant_j}

    if measured > 0:
        hours |= {"busy": busy, "at the roof": roof}
        if source.history and (spent := joules["allocated"]) is not None:
            measured = max(measured, held["reporting_hours"])
            joules["busy"] = busy_j = spent - _idle_part(spent, measured - busy, measured, idle_j_per_hour)
            joules["at the roof"] = None if roof is None else busy_j * roof / (busy or 1)
    parts = list(MEANINGS)[0 if is_whole_machine else 3 :]
    table = pl.DataFrame(
        [(part, MEANINGS[part], hours.get(part), joules.get(part)) for part in parts],
        {"part": pl.String, "meaning": pl.String, "gpu_hours": pl.Float64, "kwh": pl.Float64},
        orient="row",
    )
    share = (pl.col("gpu_hours") / pl.col("gpu_hours").drop_nulls().first()).fill_nan(None)
    table = table.insert_column(3, share.alias("share")).with_columns(pl.col("kwh") / JOULES_PER_KWH)
    return Capacity(_with_costs(table, site), shared_busy, stray_busy)


def _sums(source: Source) -> tuple[dict[str, float], dict[str, float]]:
    """The history's amounts in the period: of the GPUs that a job held, and of the others."""
    if source.history is None:
        return defaultdict(float), defaultdict(float)
    rows = split(source.history.stretches, [source.period.since, source.period.until]).filter(part=0)
    total, is_held = (pl.col(pl.Float64) * pl.col("share")).sum(), pl.col("job_id").is_not_null()
    return rows.filter(is_held).select(total).row(0, named=True), rows.remove(is_held).select(total).row(0, named=True)


def _installed(source: Source, span: Period, site: Settings) -> float | None:
    if site.installed_gpus:
        return site.installed_gpus * (span.until - span.since) / HOUR
    if source.history is None:
        return None
    start, end = (pl.col(name).clip(span.since, span.until) for name in ("start", "end"))
    return float(source.history.installed.select(((end - start) / HOUR * pl.col("gpus")).sum()).item())


def _idle_part(joules: float, idle_hours: float, hours: float, idle_j_per_hour: float | None) -> float:
    """The energy of the time without work: what wholly idle GPUs drew, and at most its share by time."""
    mean = joules / hours
    return max(idle_hours, 0) * min(idle_j_per_hour or mean, mean)


def _with_costs(table: pl.DataFrame, site: Settings) -> pl.DataFrame:
    """Only what the site file gives the figures for."""
    drawn = pl.col("kwh") * (site.pue or 1)
    grams = site.co2_g_per_kwh
    rates = {"facility_kwh": site.pue and 1, "cost": site.price_per_kwh, "co2_kg": grams and grams / 1000}
    return table.with_columns(**{name: drawn * rate for name, rate in rates.items() if rate is not None})
