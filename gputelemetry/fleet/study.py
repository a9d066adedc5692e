"""The study of a fleet: every analysis of a job table, or the reason why it cannot be made."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import polars as pl

from gputelemetry.core.errors import TelemetryError, warn
from gputelemetry.core.schema import DAY
from gputelemetry.core.settings import Settings, measuring_method
from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure, percent
from gputelemetry.files.period import Period
from gputelemetry.fleet import accounting, change, class_energy, purchase, workload
from gputelemetry.fleet.blur import blurred_jobs, blurred_period, blurred_rows, without_own_ids
from gputelemetry.fleet.capacity import Capacity, capacity
from gputelemetry.fleet.gpu_health import blame_gpus
from gputelemetry.fleet.periods import JobsInPeriod
from gputelemetry.fleet.pseudonyms import Pseudonyms
from gputelemetry.fleet.selection import Selection, applications, check_selection, is_selected
from gputelemetry.metrics.columns import JOB_TABLE
from gputelemetry.report import tickets
from gputelemetry.report.headlines import headlines, headlines_for_user

Analysis = Callable[[pl.DataFrame], pl.DataFrame]
MIN_DURATION_S = 180
_NONE_KEPT = "no job passed the filters (--min-duration)"

_OF_ALL_JOBS: dict[str, Analysis] = {
    "hours": accounting.hours,
    "allocation": accounting.allocation,
    "findings": accounting.findings,
    "limiters": accounting.limiters,
    "states": accounting.states,
    "hardware_needs": purchase.hardware_needs,
    "hbm_fit": purchase.hbm_fit,
    **{f"{name}s": partial(accounting.usage_by, column=name) for name in ("application", "partition", "cluster")},
    "coverage": accounting.coverage,
}
_OF_KEPT_JOBS: dict[str, Analysis] = {
    "sizes": workload.sizes,
    "pipes": workload.pipes,
    "classes": workload.classes,
    "roofline": workload.roofline,
    "imbalance": workload.imbalance,
    "unused": workload.unused,
    "memory": workload.memory,
    "memory_requests": workload.memory_requests,
    "correlations": workload.correlations,
    "energy_by_size": class_energy.by_size,
    "energy_by_model": class_energy.by_model,
    "energy_ratio": class_energy.ratio,
    "energy_ratio_near_roof": class_energy.ratio_near_roof,
    "energy_ratio_equal_activity": class_energy.ratio_at_equal_activity,
}


class Study:
    """The tables of a fleet. `FleetStudy` describes the attributes, and adds the report."""

    def __init__(
        self,
        source: JobsInPeriod,
        min_duration: float = MIN_DURATION_S,
        pseudonyms: Pseudonyms | None = None,
        *,
        against: JobsInPeriod | None = None,
        selection: Selection | None = None,
        site: Settings | None = None,
    ) -> None:
        if not (math.isfinite(min_duration) and min_duration >= 0):
            raise TelemetryError(f"--min-duration is {min_duration}.", "Give seconds, 0 or more.")
        selection, site, given = selection or {}, site or Settings(), source.jobs
        (source, *others), suspects = _prepared([source, *filter(None, [against])], selection, pseudonyms)
        self._source, self._against, self._site = source, next(iter(others), None), site
        jobs = source.cut
        if pseudonyms:  # not before, since the history is cut by the true ids
            given, jobs = without_own_ids(given), pseudonyms.with_ids_replaced(jobs)
            new_ids = dict(zip(source.cut["job_id"], jobs["job_id"], strict=True))
            suspects = suspects.with_columns(
                gpu=pseudonyms.of_gpus(suspects["gpu"]),
                example_job=pl.col("example_job").replace_strict(new_ids, default=None, return_dtype=pl.String),
            )
        self._method = _main_method(jobs, measuring_method(site))
        is_other = ((pl.col("method") != pl.lit(self._method, pl.String)) & (pl.col("coverage") > 0)).fill_null(False)
        kept, filters = _filtered(jobs, min_duration, is_other)
        own = given.drop(JOB_TABLE.names())  # set aside, since their names may be those of our working columns
        self.jobs, self.kept = (
            rows.select(JOB_TABLE.names()).hstack([column[rows["given_row"]] for column in own])
            for rows in (jobs, kept)
        )
        other_methods = jobs.filter(is_other)
        jobs = jobs.with_columns(
            pl.when(is_other).then(pl.lit("unknown")).otherwise(name).alias(name) for name in ("bound", "limiter")
        )
        if pseudonyms:
            self.jobs, self.kept = blurred_jobs(self.jobs), blurred_jobs(self.kept)
        shown_period = blurred_period if pseudonyms else JobsInPeriod.stated_period
        self._period, self._period_against = shown_period(source), self._against and shown_period(self._against)
        self._selection = {column: jobs[column].unique().sort().to_list() for column in selection}
        self._when = "" if source.period.is_all_time else (self._period or source.period).when()

        machine = capacity(source, site, is_whole_machine=not selection)
        self.tables: dict[str, pl.DataFrame] = {"capacity": machine.table, "filters": filters, "suspect_gpus": suspects}
        self.omitted: dict[str, str] = {}
        if self._against:
            self._compare(self._against)
        self._summaries: dict[str, pl.DataFrame] = {}
        for who in ("user", "account"):
            self._add(f"{who}s", partial(self._ranking, jobs, who))
        self._add("daily", partial(accounting.daily, source))
        for name, analysis in _OF_ALL_JOBS.items():
            self._add(name, partial(analysis, jobs))
        for name, analysis in _OF_KEPT_JOBS.items():
            self._add(name, partial(analysis, kept), None if kept.height else _NONE_KEPT)
        if pseudonyms:
            self.tables = {name: blurred_rows(table) for name, table in self.tables.items()}

        inferred = jobs.filter(~workload.is_direct(), pl.col("activity_mean").is_not_null()).height
        self._caveats = list(_caveats(source, machine, inferred, with_times=not pseudonyms))
        if other_methods.height:
            self._caveats.append(
                f"{counted(other_methods.height, 'job')} had been measured by another method than {self._method!r}:"
                f" {', '.join(map(repr, other_methods['method'].unique().sort()))}. Their hours and energy count, but"
                " their classes and limiters are taken for unknown, and the analyses of the workload leave them out."
            )
        self._user = self._summaries["user"].row(0, named=True) if len(selection.get("user", ())) == 1 else None
        if self._user:
            self._answers = headlines_for_user(self.tables, self._user, site, self._when)
        else:
            self._answers = headlines(self.tables, jobs, site, is_lower_bound=inferred > 0)
        self.headlines = list(self._answers.values())
        vars(self).update({name: pl.DataFrame() for name in self.omitted} | self.tables)

    def _add(self, name: str, analysis: Callable[[], pl.DataFrame], reason: str | None = None) -> None:
        try:
            self.tables[name] = analysis()
        except workload.CannotTellError as error:
            self.omitted[name] = reason or str(error)

    def _ranking(self, jobs: pl.DataFrame, who: str) -> pl.DataFrame:
        self._summaries[who] = tickets.summaries(jobs, who, self.tables.get("changes"))
        return tickets.ranking(self._summaries[who], who, self._when)

    def _compare(self, against: JobsInPeriod) -> None:
        machine = capacity(against, self._site, is_whole_machine=not self._selection)
        self.tables["changes"] = change.changes(self._source, against)
        self.tables["capacity_change"] = change.capacity_change(
            self.tables["capacity"], _days(self._source), machine.table, _days(against)
        )

    def __getattr__(self, name: str) -> pl.DataFrame:
        raise AttributeError(f"a study has no table {name!r}; see its `tables`")


def _main_method(jobs: pl.DataFrame, asked_for: str) -> str | None:
    """Choose the method that was asked for, if it measured any job; or else the one with the most GPU-hours."""
    hours = jobs.filter(pl.col("coverage") > 0).drop_nulls("method").group_by("method").agg(pl.sum("gpu_hours"))
    ranked = hours.sort(pl.col("method") == asked_for, "gpu_hours", "method")["method"]
    return ranked[-1] if len(ranked) else None


def _filtered(
    jobs: pl.DataFrame, min_duration: float, is_of_another_method: pl.Expr
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Apply the paper's filters in turn, and count what each one takes."""
    filters = {
        f"shorter than {min_duration:g} s": pl.col("duration_s") < min_duration,
        "coverage under 50%, or not known": pl.col("coverage").fill_null(0) < 0.5,
        "mean activity under 1%": pl.col("activity_mean").fill_null(0) < 0.01,
    }
    if not jobs.filter(is_of_another_method).is_empty():
        filters = {"measured by another method": is_of_another_method, **filters}
    rows = []
    for name, condition in filters.items():
        rows.append(jobs.filter(condition).select(pl.lit(name).alias("filter"), *workload.totals()))
        jobs = jobs.remove(condition)
    rows.append(jobs.select(pl.lit("kept").alias("filter"), *workload.totals()))
    return jobs, workload.with_shares(pl.concat(rows))


def _prepared(
    sources: list[JobsInPeriod], selection: Selection, pseudonyms: Pseudonyms | None
) -> tuple[list[JobsInPeriod], pl.DataFrame]:
    """Keep the wanted jobs of each period, and give them their applications and names, alike in all periods.

    Also gives the first period's suspect GPUs. They are found among all jobs, but a selection sees only its own.
    """
    blamed = [
        blame_gpus(_in_period(source), source.history.gpu_hours if source.history else None) for source in sources
    ]
    parts = [jobs for jobs, _ in blamed]
    check_selection(parts[0], selection, sources[0].period.when())
    suspects = blame_gpus(parts[0].filter(is_selected(selection)), None)[1] if selection else blamed[0][1]
    jobs = pl.concat(part.with_columns(source=at) for at, part in enumerate(parts)).filter(is_selected(selection))
    jobs = pseudonyms.with_names_replaced(jobs) if pseudonyms else jobs
    jobs = jobs.with_columns(application=applications(jobs["name"]))
    return [replace(source, jobs=jobs.filter(source=at)) for at, source in enumerate(sources)], suspects


def _in_period(source: JobsInPeriod) -> pl.DataFrame:
    jobs, period = source.jobs.select(JOB_TABLE.names()).with_row_index("given_row"), source.period
    if period.is_all_time:
        return jobs
    if (timed := jobs.drop_nulls(["start", "end"])).is_empty():
        raise TelemetryError("no job has clock times, so none can be put in a period.", "Leave the period out.")
    if untimed := jobs.height - timed.height:
        warn(f"{counted(untimed, 'job')} without clock times cannot be put in a period, and had to be left out.")
    start, end = (pl.col(name).cast(pl.Int64) for name in ("start", "end"))
    if (own := timed.filter(start < period.until, pl.max_horizontal(end - 1, start) >= period.since)).is_empty():
        span = replace(source, period=Period(tz=period.tz)).span()
        raise TelemetryError(f"no job ran{period.when()}.", f"Choose a period within {span}.")
    return own


def _days(source: JobsInPeriod) -> float | None:
    return (span.until - span.since) / DAY if (span := source.span()) else None


def _caveats(source: JobsInPeriod, machine: Capacity, inferred_jobs: int, *, with_times: bool) -> Iterator[str]:
    """What a reader of the first page has to know."""
    allocated = float(source.cut["gpu_hours"].sum())
    if source.history and (period := source.stated_period()):
        sampled = period.within(source.history.first, source.history.last)
        if (share := max(sampled.until - sampled.since, 0) / (period.until - period.since)) < 0.98:
            when = f", {sampled}" if with_times and share > 0 else ""
            yield (
                f"The store has samples for only {percent(share)} of this period{when}."
                " Time before its first sample or job, and after its last, is not counted."
            )
    if source.doubt:
        cause = source.doubt if with_times else source.doubt.partition(":")[0] + "."
        yield f"The store's {cause} Until then, no job gets a class or advice."
    if source.left_out:
        ends = f", which reach from {replace(source.left_out, tz=source.period.tz)}," if with_times else ""
        yield (
            f"The store's job records or stray samples{ends} go far beyond the time that was sampled, and only that"
            " time is counted. --since and --until choose another."
        )
    if (unobserved := float(source.cut["hours_unobserved"].sum())) > 0.1 * allocated:
        yield f"{percent(unobserved / allocated)} of the jobs' GPU-hours have no readings that tell what the job did."
    roofless = float(source.cut.filter(pl.col("busy_hours_at_roof").is_null())["hours_busy"].sum())
    if roofless > 0.02 * allocated and source.cut.select(accounting.at_roof()).item():
        yield f"{figure(roofless)} busy GPU-hours lack the counters that show a roof, and count as below it."
    if inferred_jobs:
        yield (
            f"{counted(inferred_jobs, 'job')} had no utilization counter. Their activity comes from the pipes and DRAM"
            " and is only a lower bound, so their busy hours are too few, and they get no advice."
        )
    if machine.busy_on_shared_nodes > 0.01 * allocated:
        yield (
            f"{figure(machine.busy_on_shared_nodes)} of the busy GPU-hours were on shared nodes, or were pruned before"
            " their records came, so nothing says which job did the work. They count for the machine, but for the jobs"
            " they are unobserved."
        )
    if machine.busy_without_a_job > 0.01 * allocated:
        yield (
            f"Unallocated GPUs were busy for {figure(machine.busy_without_a_job)} GPU-hours. Job records are probably"
            " missing, or work ran outside the scheduler."
        )
