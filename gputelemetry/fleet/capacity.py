"""The whole machine: from the GPU-hours that were installed down to those at a roof, and what their energy cost."""

import math
from dataclasses import dataclass

import polars as pl

from gputelemetry.core.schema import HOUR, JOULES_PER_KWH
from gputelemetry.core.settings import Settings
from gputelemetry.files.period import Period
from gputelemetry.fleet.accounting import at_roof
from gputelemetry.fleet.machine_hours import MachineHours
from gputelemetry.fleet.periods import JobsInPeriod, split

_OF_THE_MACHINE, _OF_JOBS = ["installed", "not reporting", "unallocated"], ["allocated", "busy", "at the roof"]
Parts = dict[str, float | None]


@dataclass(frozen=True)
class Capacity:
    """A machine's GPU-hours: a `table` of their parts, and the busy hours that belong to no job's row."""

    table: pl.DataFrame
    busy_on_shared_nodes: float
    busy_without_a_job: float


def capacity(source: JobsInPeriod, site: Settings, *, is_whole_machine: bool) -> Capacity:
    """Divide a machine's GPU-hours into parts. For only some of its jobs, the table starts at `allocated`."""
    jobs, span = source.cut, source.span()
    allocated, busy = float(jobs["gpu_hours"].sum()), float(jobs["hours_busy"].sum())
    observed, roof = allocated - float(jobs["hours_unobserved"].sum()), jobs.select(at_roof()).item()
    hours: Parts = {"allocated": allocated}
    joules: Parts = {"allocated": float(jobs["energy_j"].sum()) or None}
    if is_whole_machine and span and (installed := _installed(source, span, site)) is not None:
        hours |= {"installed": max(installed, allocated), "unallocated": max(installed - allocated, 0)}

    seen = _Seen.of(source.history, source.period) if source.history else None
    shared_busy = stray_busy = 0.0
    if seen and is_whole_machine:
        # The GPUs of a job that cannot be told from its neighbours look as if nobody held them.
        shared = min(
            float(jobs.filter(attribution="ambiguous")["gpu_hours"].sum()) + seen.free["unplaced_hours"],
            seen.free["reporting_hours"],
        )
        vacant, not_allocated = seen.free["reporting_hours"] - shared, hours["unallocated"] or 0
        hours |= {"unallocated": min(vacant, not_allocated), "not reporting": max(not_allocated - vacant, 0)}
        joules = seen.joules(vacant)
        shared_busy = min(seen.free["busy_hours"], shared)
        stray_busy, busy, observed = seen.free["busy_hours"] - shared_busy, busy + shared_busy, observed + shared
        if shared_busy and (shared_roof := seen.free["busy_hours_at_roof"]):
            roof = (roof or 0) + shared_roof * shared_busy / seen.free["busy_hours"]
        # Power can be read where activity is not.
        observed = observed and max(observed, seen.held["reporting_hours"] + shared)

    if observed > 0:
        hours |= {"busy": busy, "at the roof": roof}
        if seen and (spent := joules.get("allocated")):
            busy_j = spent - seen.idle_part(spent, observed - busy, observed)
            joules |= {"busy": busy_j, "at the roof": roof and busy_j * roof / busy}
    parts = _OF_THE_MACHINE * is_whole_machine + _OF_JOBS
    return Capacity(_with_costs(_table(parts, hours, joules), site), shared_busy, stray_busy)


@dataclass(frozen=True)
class _Seen:
    """The history's amounts in a period: of the GPUs that a job `held`, and of those that were `free`."""

    held: dict[str, float]
    free: dict[str, float]

    @classmethod
    def of(cls, history: MachineHours, period: Period) -> "_Seen":
        rows = split(history.stretches, [period.since, period.until]).filter(part=0)
        total, is_held = (pl.col(pl.Float64) * pl.col("share")).sum(), pl.col("job_id").is_not_null()
        return cls(*(rows.filter(which).select(total).row(0, named=True) for which in (is_held, ~is_held)))

    def joules(self, vacant_hours: float) -> Parts:
        """Divide the energy into installed, unallocated and allocated.

        Of the free time, only `vacant_hours` had no job.
        """
        vacant_j, free_hours = self.free["energy_j"], self.free["reporting_hours"]
        total = vacant_j + self.held["energy_j"]
        if vacant_hours < free_hours:
            vacant_j = self.idle_part(vacant_j, vacant_hours, free_hours)
        return {"installed": total, "unallocated": vacant_j, "allocated": total - vacant_j} if total else {}

    def idle_part(self, joules: float, idle_hours: float, hours: float) -> float:
        """Estimate the energy of time without work: what wholly idle GPUs drew, and at most its share by time."""
        known_j, known_hours = (self.held[name] + self.free[name] for name in ("idle_j", "idle_hours"))
        return max(idle_hours, 0) * min(known_j / known_hours if known_hours else math.inf, joules / hours)


def _installed(source: JobsInPeriod, span: Period, site: Settings) -> float | None:
    if site.installed_gpus:
        return site.installed_gpus * (span.until - span.since) / HOUR
    if source.history is None:
        return None
    start, end = (pl.col(name).clip(span.since, span.until) for name in ("start", "end"))
    return float(source.history.installed.select(((end - start) / HOUR * pl.col("gpus")).sum()).item())


def _table(parts: list[str], hours: Parts, joules: Parts) -> pl.DataFrame:
    rows = [(part, hours.get(part), joules.get(part)) for part in parts]
    schema = {"part": pl.String, "gpu_hours": pl.Float64, "joules": pl.Float64}
    share = (pl.col("gpu_hours") / pl.col("gpu_hours").drop_nulls().first()).fill_nan(None)
    table = pl.DataFrame(rows, schema, orient="row")
    return table.select(pl.exclude("joules"), share=share, kwh=pl.col("joules") / JOULES_PER_KWH)


def _with_costs(table: pl.DataFrame, site: Settings) -> pl.DataFrame:
    """Add the facility's energy, the cost and the CO2, each only if the site's settings have its rate."""
    drawn = pl.col("kwh") * (site.pue or 1)
    grams = site.co2_g_per_kwh
    rates = {"facility_kwh": site.pue and 1, "cost": site.price_per_kwh, "co2_kg": grams and grams / 1000}
    return table.with_columns(**{name: drawn * rate for name, rate in rates.items() if rate is not None})
