"""Bring the history up to a new state of the store, redoing only the jobs and the slices that have changed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress

import polars as pl

from gputelemetry.core.executors import Progress, Workers
from gputelemetry.core.schema import FOREVER, JOB_KEY
from gputelemetry.core.settings import Settings
from gputelemetry.engine.margins import Margins
from gputelemetry.engine.run import Run
from gputelemetry.files.period import Period
from gputelemetry.jobs.alignment import misalignments
from gputelemetry.jobs.allocation import Allocation
from gputelemetry.jobs.notes import dataset_notes
from gputelemetry.metrics.columns import plan_metrics
from gputelemetry.metrics.folding.partials import Partial, empty_partial, filtered
from gputelemetry.metrics.windows import misfit_windows
from gputelemetry.samples.timeline import FURTHEST
from gputelemetry.store.history import changes, format_2, partials, pruned, rows
from gputelemetry.store.history.ahead import Ahead
from gputelemetry.store.history.carried import carried_of
from gputelemetry.store.history.changes import differences, neighbours_of, stretches_of, touches
from gputelemetry.store.history.days import END, START, days_in
from gputelemetry.store.history.hours import HoursWriter
from gputelemetry.store.history.method import is_current, overrides, version
from gputelemetry.store.history.partials import Names
from gputelemetry.store.history.reduction import Reduced, Reducer
from gputelemetry.store.manifest import History
from gputelemetry.store.slices import SliceFile
from gputelemetry.store.snapshot import Snapshot

_SPAN = (START.alias("from"), END.alias("to"))


def updated_history(
    before: Snapshot, after: Snapshot, settings: Settings, pool: Workers, show: Progress, ahead: Ahead | None = None
) -> History:
    """`after` has its census, and still the history of `before`. `ahead` has what was done while it was written."""
    after = format_2.migrated(after)
    census, pruned_runs = after.census_for(records := after.records()), None
    if after.pruned_before and before.manifest.tables.get("jobs") != after.manifest.tables.get("jobs"):
        after, pruned_runs = pruned.with_late_records(after, records)
    allocation = pruned.open_allocation(after, records, census, pruned_runs)
    misaligned, notes = misalignments(records, census), dataset_notes(records, census, allocation)
    del records, census, pruned_runs

    history, windows = _Update(after, allocation, settings, None, ahead).result(before, pool, show)
    if windows.height:
        after = Snapshot(after.root, replace(after.manifest, history=history))
        history, _ = _Update(after, allocation, settings, windows, None).result(after, pool, show)
    return replace(history, misalignments=misaligned, notes=notes)


class _Update:
    """`refitted` has the `window_us` of each `job` that was just folded by a window that does not fit it."""

    def __init__(
        self,
        store: Snapshot,
        allocation: Allocation,
        settings: Settings,
        refitted: pl.DataFrame | None,
        ahead: Ahead | None,
    ) -> None:
        self._store, self._history, self._allocation, self._ahead = store, store.history, allocation, ahead
        self._settings, self._is_current = settings, is_current(store.history, settings)
        self._line = store.pruned_before or -FOREVER
        self._jobs = changes.with_digests(allocation)
        self._known = rows.read_columns(
            store.root, store.history.jobs, "run", "digest", "start", "window_us", "interval"
        )
        known = self._known.join(self._jobs.select("job", "run"), on="run")
        self._crossing = known.filter(START < self._line)
        # A job goes on with the window that fitted it so far; and one that began in pruned time must.
        windows = (known if self._is_current else self._crossing).drop_nulls("interval").select("job", "window_us")
        self._refitted = windows.clear() if refitted is None else refitted
        self._windows = pl.concat([self._refitted, windows]).unique("job", keep="first")

    def result(self, before: Snapshot, pool: Workers, show: Progress) -> tuple[History, pl.DataFrame]:
        """The history, and the windows that would have fitted its jobs better."""
        store, history = self._store, self._history
        new_samples, new_models = self._new_samples(before), self._new_models(before)
        earlier, later = neighbours_of(new_samples, store.samples.slices, self._settings)
        redone, gone = self._changed_jobs(pl.concat([new_samples, later, new_models]))

        run = self._run(redone)
        asked = changes.asked_of_slices(run, redone)
        new_holdings = differences(self._asked_before(gone), asked)
        stale = [earlier, later, new_samples, new_models, new_holdings]
        files = self._partials_outside(pl.concat([*stale, *neighbours_of(new_holdings, store.slices, self._settings)]))
        replaced = stretches_of(entry for entry in store.manifest.slices if entry.file not in files)
        removed = stretches_of(set(before.manifest.slices) - set(store.manifest.slices)).filter(
            pl.col("to") > self._line
        )
        hours = HoursWriter(store.root, history.gpu_hours, pl.concat([removed, replaced]))

        # A slice is reduced whole, and so also for the jobs in it that have not changed.
        everyone = self._jobs.filter(_is_among(redone) | touches(self._jobs.select(_SPAN), replaced))
        needed = self._slices_in(pl.concat([replaced, asked.select("from", "to")]))
        tasks = self._tasks(needed, files, self._run(everyone) if everyone.height > redone.height else run)

        def partials_of_redone() -> Iterator[tuple[int, Partial]]:
            yield self._line, carried_of(store, run)
            names, like = Names.of(redone, run.gpus), empty_partial(run.plan)
            for done, (part, result) in enumerate(zip(needed, pool.in_order(tasks), strict=True), 1):
                if isinstance(result, Reduced):
                    files[part.entry.file] = result.file
                    hours.add(result.hours, part.end)
                    yield part.end, filtered(result.partial, _is_among(redone))
                else:
                    yield part.end, partials.renumbered(result, names, like)
                show("Characterizing", done, len(needed))

        table = run.table(partials_of_redone())
        days = rows.replaced(store.root, "jobs", history.jobs, gone, _as_rows(table, redone, asked))
        history = replace(history, version=version(), settings=overrides(self._settings))
        misfits = misfit_windows(table.filter(~_is_among(self._crossing)))
        return replace(history, partials=files, jobs=days, gpu_hours=hours.close()), misfits

    def _new_samples(self, before: Snapshot) -> pl.DataFrame:
        """The stretches of the slices that came or went. Any within a day may have looked at erased samples."""
        old, new = (
            {entry for entry in state.manifest.slices if entry.end > self._line} for state in (before, self._store)
        )
        reach = FURTHEST * (sum(entry.rows for entry in new) < sum(entry.rows for entry in old))
        return stretches_of(old ^ new).select(pl.col("from") - reach, pl.col("to") + reach)

    def _new_models(self, before: Snapshot) -> pl.DataFrame:
        """Where a GPU is now taken for another model, and the jobs there: they go by the model at their end."""
        if not self._is_current or before.manifest.slices == self._store.manifest.slices:
            return stretches_of([])
        old, new = (changes.model_spans(state.census(labels=False).models) for state in (before, self._store))
        stretches, spans = differences(old, new), self._jobs.select(_SPAN)
        return pl.concat([stretches, spans.filter(touches(spans, stretches))])

    def _changed_jobs(self, stale: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The jobs that need a new row; and the `run` and `start` of the rows that are no longer true."""
        jobs = self._jobs
        is_changed = ~pl.col("digest").is_in(self._known["digest"].implode()) | _is_among(self._refitted)
        is_changed |= touches(jobs.select(_SPAN), stale)
        if not self._is_current:  # but a job that has lost samples is better off with the row that it has
            is_changed |= ~_is_among(self._crossing)
        return jobs.filter(is_changed), self._known.join(jobs.filter(~is_changed), on="run", how="anti")

    def _slices_in(self, stretches: pl.DataFrame) -> list[SliceFile]:
        return list(compress(self._store.slices, touches(stretches_of(self._store.manifest.slices), stretches)))

    def _partials_outside(self, stale: pl.DataFrame) -> dict[str, str]:
        """The files of those that are still true, by their slice's."""
        present = {entry.file for entry in self._store.manifest.slices} if self._is_current else set()
        present -= {part.entry.file for part in self._slices_in(stale)}
        return {name: file for name, file in self._history.partials.items() if name in present}

    def _asked_before(self, gone: pl.DataFrame) -> pl.DataFrame:
        starts = gone["start"].cast(pl.Int64).to_list()
        days = days_in(self._history.jobs, Period(min(starts) - 1, max(starts) + 1)) if starts else []
        old = rows.read_columns(self._store.root, days, "run", "held").join(gone, on="run", how="semi")
        return old["held"].explode().drop_nulls().struct.unnest()

    def _run(self, jobs: pl.DataFrame) -> Run:
        plan = plan_metrics(self._settings, in_detail=True)
        return Run(self._store.samples, self._allocation.only(_is_among(jobs)), plan, self._windows)

    def _tasks(
        self, slices: list[SliceFile], files: dict[str, str], run: Run
    ) -> Iterator[Callable[[], Reduced | Partial]]:
        reducer, margins = Reducer(run, self._jobs.select("job", "run", *JOB_KEY)), Margins(run.samples.slices)
        stale = run.pieces_in([part for part in slices if part.entry.file not in files])
        for part in slices:
            if file := files.get(part.entry.file):
                yield partial(partials.read, self._store.root / file)
            else:
                task = reducer.task(part, margins.of(part), next(stale)[1])
                yield partial(self._ahead.finish, task) if self._ahead else task.run


def _is_among(jobs: pl.DataFrame) -> pl.Expr:
    return pl.col("job").is_in(jobs["job"].implode())


def _as_rows(table: pl.DataFrame, jobs: pl.DataFrame, asked: pl.DataFrame) -> pl.DataFrame:
    held = asked.group_by("job").agg(held=pl.struct(rows.SPANS.names()))
    return rows.as_rows(table.join(jobs.select("job", "run", "digest"), on="job").join(held, on="job", how="left"))
