"""Redo the history for the jobs that start in one period, reading only the slices that have changed for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import polars as pl

from gputelemetry.core.executors import Progress, Workers
from gputelemetry.core.schema import FOREVER, JOB_KEY, conform
from gputelemetry.core.settings import Settings, measuring_method
from gputelemetry.engine.job_pass import JobPass
from gputelemetry.engine.margins import Margins
from gputelemetry.files.period import Period
from gputelemetry.metrics.columns import plan_metrics
from gputelemetry.metrics.folding.partials import Partial, empty_partial, filtered
from gputelemetry.metrics.windows import misfit_windows
from gputelemetry.records.gpu_log import by_label_id
from gputelemetry.samples.timeline import FURTHEST
from gputelemetry.store.history import changes, pruned
from gputelemetry.store.history.ahead import Ahead
from gputelemetry.store.history.allocated import LIKELY_END, allocation_during
from gputelemetry.store.history.carried import carried_of
from gputelemetry.store.history.changes import differences, neighbours_of
from gputelemetry.store.history.hours import HoursWriter
from gputelemetry.store.history.reduction import Reduced, Reducer
from gputelemetry.store.history.rekey import rekeyed
from gputelemetry.store.state import job_rows, partials
from gputelemetry.store.state.days import END, START, days_in, days_of
from gputelemetry.store.state.manifest import History
from gputelemetry.store.state.partials import Names
from gputelemetry.store.state.slices import SliceFile
from gputelemetry.store.state.snapshot import Snapshot
from gputelemetry.store.state.stretches import FROM_START_TO_END, hull, stretches_of, touches, whole_hours

_KNOWN = ("run", *JOB_KEY, "digest", "start", "end", "attribution", "gpus", "window_us", "interval", "sampled_gpu_us")


@dataclass(frozen=True)
class Changes:
    """The stretches of time in which a store has changed since its history was made.

    Attributes:
        records: Where a record came, went or changed.
        near_samples: Where new or erased samples may have changed who held what.
        samples: Where samples or their spans changed.
        models: Where a GPU is now taken for another model.
        removed: Those of the slices that are gone, while `gpu_hours` still has their rows.
        is_remeasured: Whether the settings or the measuring code changed.
    """

    records: pl.DataFrame
    near_samples: pl.DataFrame
    samples: pl.DataFrame
    models: pl.DataFrame
    removed: pl.DataFrame
    is_remeasured: bool


class Batch:
    """One round of an update: the jobs that begin within `starts`, and the slices there that have no partial."""

    def __init__(self, store: Snapshot, found: Changes, starts: Period, settings: Settings) -> None:
        self._store, self._found, self._starts, self._settings = store, found, starts, settings
        self._line = store.pruned_before or -FOREVER
        self._changes_pruned_time = found.records.filter(pl.col("from") < self._line).height > 0
        unreduced = stretches_of(entry for entry in store.manifest.slices if entry.file not in store.history.partials)
        is_own = pl.col("from").is_between(starts.since, starts.until, closed="left")
        self._unreduced, self._removed = unreduced.filter(is_own), found.removed

        period = self._period_of(self._first_guess())
        while True:
            allocation = allocation_during(store, period, with_pruned_labels=self._changes_pruned_time)
            self._jobs = changes.with_digests(allocation)
            self._own = self._concerned(self._jobs)
            needed = self._period_of(self._own.select(FROM_START_TO_END))
            if period.since <= needed.since and needed.until <= period.until:
                break
            period = Period(min(period.since, needed.since), max(period.until, needed.until))
        self._allocation = pruned.with_reasons(allocation, store)
        period = replace(period, since=period.since - 1)  # for a row of no length
        self._known = job_rows.read_columns(store.root, days_in(store.history.jobs, period), *_KNOWN)

    def history(self, pool: Workers, show: Progress, ahead: Ahead | None) -> History:
        redone, gone = self._changed_jobs()
        # A job goes on with the window that fitted it so far; and one that began in pruned time must.
        known = self._known.drop_nulls("interval").select("job_id", "window_us", since=START, until=END)
        known = by_label_id(self._jobs.select("job", "job_id", "job_id_raw", "start", "end")).join(known, on="job_id")
        known = known.filter(START < pl.col("until"), END > pl.col("since")).sort("since").unique("job", keep="first")
        crossing = known.filter(pl.col("since") < self._line)
        windows = (crossing if self._found.is_remeasured else known).select("job", "window_us")

        history, table = self._measured(
            self._store.history, redone, self._asked_before(gone), windows, pool, show, ahead
        )
        if (misfits := misfit_windows(table.filter(~_is_among(crossing)))).height:
            windows = pl.concat([misfits, windows]).unique("job", keep="first")
            asked = table.filter(_is_among(misfits))["held"].explode().drop_nulls().struct.unnest()
            history, again = self._measured(
                history, redone.filter(_is_among(misfits)), asked, windows, pool, show, None
            )
            table = pl.concat([table.filter(~_is_among(misfits)), again])
        new = conform(table.with_columns(method=pl.lit(measuring_method(self._settings))), job_rows.row_schema())

        if self._store.pruned_before is not None:
            history = self._with_hours_rekeyed(history, gone, redone)
            history, new = pruned.with_pruned_rows(self._store, history, gone, new, self._found.samples)
        return replace(history, jobs=job_rows.replaced(self._store.root, "jobs", history.jobs, gone, new))

    def _concerned(self, jobs: pl.DataFrame) -> pl.DataFrame:
        """Keep this batch's jobs that may have changed. Samples have no bearing on one that ended in pruned time."""
        jobs = jobs.filter(START.is_between(self._starts.since, self._starts.until, closed="left"))
        times = jobs.select(FROM_START_TO_END)
        # A job without an end that has no samples yet is stale as soon as any come after its start.
        is_near = touches(times, self._found.near_samples) | (END == START)
        may_go_on = (END > self._line) | pl.col("is_open") | (END == START)
        return jobs.filter(touches(times, self._found.records) | (may_go_on & is_near))

    def _first_guess(self) -> pl.DataFrame:
        """Give the stretches of this batch's jobs, going by their records and by their old rows."""
        store, changed = self._store, pl.concat([self._found.records, self._found.near_samples])
        since = max(self._starts.since, hull(changed).since)
        period = Period(since, max(self._starts.until, since + 1))
        runs = store.runs_during(period).select("start", end=LIKELY_END, is_open=END.is_null())
        days = [day for day in days_in(store.history.jobs, period) if day.start >= self._starts.since]
        old = job_rows.read_columns(store.root, days, "start", "end").select("start", END, is_open=False)
        return self._concerned(pl.concat([runs, old])).select(FROM_START_TO_END)

    def _period_of(self, jobs: pl.DataFrame) -> Period:
        """Give the time of some jobs and of the slices near them, since a slice is reduced for everyone in it."""
        times = pl.concat([jobs, self._unreduced])
        near = times.select(pl.col("from") - FURTHEST, pl.col("to") + FURTHEST)
        times = pl.concat([times, stretches_of(self._slices_in(near))])
        times = whole_hours(times)  # as `gpu_hours` of pruned time is given to other jobs
        return hull(times) if times.height else Period(self._starts.since, self._starts.since)

    def _changed_jobs(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Find the jobs that need a new row, and the old rows that are no longer true."""
        own, found = self._own, self._found
        is_changed = ~pl.col("digest").is_in(self._known["digest"].implode())
        is_changed |= touches(own.select(FROM_START_TO_END), pl.concat([found.samples, found.models]))
        if found.is_remeasured:  # but a job that has lost samples is better off with the row that it has
            is_changed |= START >= self._line
        redone = own.filter(is_changed)
        orphans = self._concerned(self._known.join(self._jobs, on="run", how="anti").with_columns(is_open=False))
        # Without records, the jobs of pruned time have only their rows left.
        orphans = orphans.drop("is_open").filter(self._store.has_records | (END > self._line))
        return redone, pl.concat([self._known.join(redone, on="run", how="semi"), orphans])

    def _asked_before(self, gone: pl.DataFrame) -> pl.DataFrame:
        days = days_of(self._store.history.jobs, gone)
        old = job_rows.read_columns(self._store.root, days, "run", "held").join(gone, on="run", how="semi")
        return old["held"].explode().drop_nulls().struct.unnest()

    def _measured(
        self,
        history: History,
        redone: pl.DataFrame,
        asked_before: pl.DataFrame,
        windows: pl.DataFrame,
        pool: Workers,
        show: Progress,
        ahead: Ahead | None,
    ) -> tuple[History, pl.DataFrame]:
        """Give the history with new partials and `gpu_hours`, and the engine's table of the `redone` jobs."""
        store, job_pass = self._store, self._pass_over(redone, windows)
        asked = changes.asked_of_slices(job_pass, redone)
        new_holdings, times = differences(asked_before, asked), redone.select(FROM_START_TO_END)
        # A job goes by the model that its GPUs had at its end.
        remodelled = times.filter(touches(times, self._found.models))
        stale = pl.concat([new_holdings, remodelled, *neighbours_of(new_holdings, store.slices, self._settings)])
        needed = self._slices_in(pl.concat([stale, self._unreduced, asked.select("from", "to")]))
        outdated = {part.entry.file for part in self._slices_in(stale)}
        files = {name: file for name, file in history.partials.items() if name not in outdated}
        replaced = stretches_of(part for part in needed if part.entry.file not in files)
        removed, self._removed = self._removed, self._removed.clear()
        hours = HoursWriter(store.root, history.gpu_hours, pl.concat([removed, replaced]))

        everyone = self._jobs.filter(_is_among(redone) | touches(self._jobs.select(FROM_START_TO_END), replaced))
        tasks = self._tasks(
            needed, files, self._pass_over(everyone, windows) if everyone.height > redone.height else job_pass, ahead
        )

        def partials_of_redone() -> Iterator[tuple[int, Partial]]:
            yield self._line, carried_of(store, job_pass)
            names, like = Names.of(redone, job_pass.gpus), empty_partial(job_pass.plan)
            for done, (part, result) in enumerate(zip(needed, pool.in_order(tasks), strict=True), 1):
                if isinstance(result, Reduced):
                    files[part.entry.file] = result.file
                    hours.add(result.hours, part.end)
                    yield part.end, filtered(result.partial, _is_among(redone))
                else:
                    yield part.end, partials.renumbered(result, names, like)
                show("Characterizing", done, len(needed))

        held = asked.group_by("job").agg(held=pl.struct(job_rows.DIGESTED_STRETCHES.names()))
        table = job_pass.table(partials_of_redone()).join(redone.select("job", "run", "digest"), on="job")
        return replace(history, partials=files, gpu_hours=hours.close()), table.join(held, on="job", how="left")

    def _with_hours_rekeyed(self, history: History, gone: pl.DataFrame, redone: pl.DataFrame) -> History:
        if not self._changes_pruned_time or not self._store.has_records:
            return history
        times = pl.concat(jobs.filter(START < self._line).select(FROM_START_TO_END) for jobs in (gone, redone))
        labelled = self._known.filter(attribution="label").join(gone, on="run", how="anti")
        holders = self._allocation.closed(self._store.default_interval)
        hours = rekeyed(self._store.root, history.gpu_hours, times, self._line, holders, labelled)
        return replace(history, gpu_hours=hours)

    def _slices_in(self, stretches: pl.DataFrame) -> list[SliceFile]:
        return list(compress(self._store.slices, touches(stretches_of(self._store.manifest.slices), stretches)))

    def _pass_over(self, jobs: pl.DataFrame, windows: pl.DataFrame) -> JobPass:
        plan = plan_metrics(self._settings, in_detail=True)
        return JobPass(self._store.samples, self._allocation.only(_is_among(jobs)), plan, windows)

    def _tasks(
        self, slices: list[SliceFile], files: dict[str, str], job_pass: JobPass, ahead: Ahead | None
    ) -> Iterator[Callable[[], Reduced | Partial]]:
        reducer, margins = (
            Reducer(job_pass, self._jobs.select("job", "run", *JOB_KEY)),
            Margins(job_pass.samples.slices),
        )
        stale = job_pass.pieces_in([part for part in slices if part.entry.file not in files])
        for part in slices:
            if file := files.get(part.entry.file):
                yield partial(partials.read, self._store.root / file)
            else:
                task = reducer.task(part, margins.of(part), next(stale)[1])
                yield partial(ahead.finish, task) if ahead else task.run


def _is_among(jobs: pl.DataFrame) -> pl.Expr:
    return pl.col("job").is_in(jobs["job"].implode())
