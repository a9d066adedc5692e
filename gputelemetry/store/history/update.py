"""Bring the history up to a new state of the store, redoing only the jobs and the slices that have changed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path

import polars as pl

from gputelemetry.core.executors import Progress, Workers
from gputelemetry.core.schema import FOREVER, JOB_KEY
from gputelemetry.core.settings import Settings
from gputelemetry.engine.hourly import Hourly
from gputelemetry.engine.reduce import Partial
from gputelemetry.engine.run import Run, empty_partial, filtered
from gputelemetry.engine.sampling import sampled
from gputelemetry.files.period import Period
from gputelemetry.jobs.alignment import misalignments
from gputelemetry.jobs.allocation import Allocation
from gputelemetry.jobs.notes import dataset_notes
from gputelemetry.metrics.columns import plan_metrics
from gputelemetry.samples.rates import LOOKBACK_US
from gputelemetry.store.history import changes, partials, pruned, rows
from gputelemetry.store.history.changes import differences, stretches_of, touches
from gputelemetry.store.history.days import END, START, days_in
from gputelemetry.store.history.hours import HoursWriter, full_plan, hourly_for
from gputelemetry.store.history.lookback import slices_for_rates
from gputelemetry.store.history.method import is_current, overrides, version
from gputelemetry.store.history.partials import Names
from gputelemetry.store.manifest import History
from gputelemetry.store.slices import SliceFile
from gputelemetry.store.snapshot import Snapshot

_SPAN = (START.alias("from"), END.alias("to"))
# What a slice gives: its partial; and if that was made anew, the file that it is now in and the slice's `gpu_hours`.
_Result = tuple[SliceFile, Partial, tuple[str, pl.DataFrame] | None]


def updated_history(before: Snapshot, after: Snapshot, settings: Settings, pool: Workers, show: Progress) -> History:
    """`after` has its census, and still the history of `before`."""
    census, pruned_runs = after.census_for(records := after.records()), None
    if after.pruned_before and before.manifest.tables.get("jobs") != after.manifest.tables.get("jobs"):
        after, pruned_runs = pruned.with_late_records(after, records)
    allocation = pruned.open_allocation(after, records, census, pruned_runs)
    misaligned, notes = misalignments(records, census), dataset_notes(records, census, allocation)
    update = _Update(after, allocation, census.steady, settings)
    del records, census, pruned_runs
    history = update.result(before, pool, show)
    return replace(history, version=version(), settings=overrides(settings), misalignments=misaligned, notes=notes)


class _Update:
    def __init__(self, store: Snapshot, allocation: Allocation, steady: pl.DataFrame, settings: Settings) -> None:
        self._store, self._history, self._allocation, self._steady = store, store.history, allocation, steady
        self._settings, self._is_current = settings, is_current(store.history, settings)
        self._line = store.pruned_before or -FOREVER
        self._jobs = changes.with_digests(allocation)
        # A job that began in pruned time goes on with the windows that it had.
        old = rows.begun_before(store.root, store.history.jobs, self._line, "run", "window_us", "interval")
        self._crossing = old.join(self._jobs.select("job", "run"), on="run")

    def result(self, before: Snapshot, pool: Workers, show: Progress) -> History:
        store, history = self._store, self._history
        rewritten = set(before.manifest.slices) ^ set(store.manifest.slices)
        new_samples = stretches_of(entry for entry in rewritten if entry.end > self._line)
        new_models = self._new_models(before) if self._is_current and rewritten else new_samples.clear()
        redone, gone = self._changed_jobs(new_samples, new_models)

        run = self._run(redone)
        asked = changes.asked_of_slices(run, redone)
        files = self._partials_outside(pl.concat([new_models, differences(self._asked_before(gone), asked)]))
        replaced = stretches_of(entry for entry in store.manifest.slices if entry.file not in files)
        hours = HoursWriter(store.root, history.gpu_hours, pl.concat([new_samples, replaced]))

        # A slice is reduced whole, and so also for the jobs in it that have not changed.
        everyone = self._jobs.filter(_is_among(redone) | touches(self._jobs.select(_SPAN), replaced))
        needed = self._slices_in(pl.concat([replaced, asked.select("from", "to")]))
        tasks = self._tasks(needed, files, self._run(everyone) if everyone.height > redone.height else run)

        def results() -> Iterator[_Result]:
            for done, (part, found, new) in enumerate(pool.in_order(tasks), 1):
                if new:
                    files[part.entry.file] = new[0]
                    hours.add(new[1], part.end)
                yield part, found, new
                show("Characterizing", done, len(needed))

        table = run.table(self._partials_of(redone, results(), empty_partial(run.plan)))
        days = rows.replaced(store.root, "jobs", history.jobs, gone, _as_rows(table, redone, asked, run))
        return replace(history, partials=files, jobs=days, gpu_hours=hours.close())

    def _changed_jobs(self, new_samples: pl.DataFrame, new_models: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The jobs that need a new row; and the `run` and `start` of the rows that are no longer true."""
        jobs, known = self._jobs, rows.read_columns(self._store.root, self._history.jobs, "run", "digest", "start")
        looked_back = new_samples.with_columns(pl.col("to") + LOOKBACK_US)
        is_changed = ~pl.col("digest").is_in(known["digest"].implode())
        is_changed |= touches(jobs.select(_SPAN), pl.concat([looked_back, new_models]))
        if not self._is_current:  # but a job that has lost samples is better off with the row that it has
            is_changed |= ~_is_among(self._crossing)
        return jobs.filter(is_changed), known.join(jobs.filter(~is_changed), on="run", how="anti")

    def _slices_in(self, stretches: pl.DataFrame) -> list[SliceFile]:
        return list(compress(self._store.slices, touches(stretches_of(self._store.manifest.slices), stretches)))

    def _partials_outside(self, stale: pl.DataFrame) -> dict[str, str]:
        """The files of those that are still true, by their slice's."""
        present = {entry.file for entry in self._store.manifest.slices} if self._is_current else set()
        present -= {part.entry.file for part in self._slices_in(stale)}
        return {name: file for name, file in self._history.partials.items() if name in present}

    def _partials_of(
        self, jobs: pl.DataFrame, results: Iterator[_Result], like: Partial
    ) -> Iterator[tuple[int, Partial]]:
        """What the pruned time and then each slice say of these jobs."""
        placed = jobs.filter(pl.col("attribution") != "ambiguous")
        yield self._line, pruned.carried_of(self._store, placed, self._allocation.gpus, like)
        names = Names.of(jobs, self._allocation.gpus)
        for part, found, new in results:
            yield part.end, filtered(found, _is_among(jobs)) if new else partials.renumbered(found, names, like)

    def _new_models(self, before: Snapshot) -> pl.DataFrame:
        """Where a GPU is now taken for another model, and the jobs there: they go by the model at their end."""
        old, new = (changes.model_spans(state.census(labels=False).models) for state in (before, self._store))
        stretches, spans = differences(old, new), self._jobs.select(_SPAN)
        return pl.concat([stretches, spans.filter(touches(spans, stretches))])

    def _asked_before(self, gone: pl.DataFrame) -> pl.DataFrame:
        starts = gone["start"].cast(pl.Int64).to_list()
        days = days_in(self._history.jobs, Period(min(starts) - 1, max(starts) + 1)) if starts else []
        old = rows.read_columns(self._store.root, days, "run", "held").join(gone, on="run", how="semi")
        return old["held"].explode().drop_nulls().struct.unnest()

    def _run(self, jobs: pl.DataFrame) -> Run:
        store = self._store
        allocation = self._allocation.only(_is_among(jobs))
        intervals, windows = (self._crossing.select("job", name).drop_nulls() for name in ("interval", "window_us"))
        allocation = sampled(allocation, slices_for_rates(store), self._steady, store.default_interval, intervals)
        return Run(allocation, plan_metrics(self._settings, in_detail=True), windows)

    def _tasks(self, slices: list[SliceFile], files: dict[str, str], run: Run) -> Iterator[Callable[[], _Result]]:
        root, gpus = self._store.root, self._allocation.gpus
        hourly = hourly_for(run, full_plan(self._settings), self._store.default_interval)
        origins, keys = partials.piece_origins(gpus), self._jobs.select("job", "run", *JOB_KEY)
        like = empty_partial(run.plan)
        held_in = run.held_in([part for part in slices if part.entry.file not in files])
        for part in slices:
            if part.entry.file in files:
                yield partial(_load, part, root / files[part.entry.file])
            else:
                held = next(held_in)[1].join(origins, on="series")
                held = held.with_columns(piece=pl.col("origin") + pl.col("held_from")).drop("origin")
                yield partial(_reduce, hourly, part, held, keys.join(held, on="job", how="semi"), like)


def _is_among(jobs: pl.DataFrame) -> pl.Expr:
    return pl.col("job").is_in(jobs["job"].implode())


def _as_rows(table: pl.DataFrame, jobs: pl.DataFrame, asked: pl.DataFrame, run: Run) -> pl.DataFrame:
    return rows.as_rows(
        table.join(jobs.select("job", "run", "digest"), on="job")
        .join(asked.group_by("job").agg(held=pl.struct(rows.SPANS.names())), on="job", how="left")
        .join(run.timing.select("job", "window_us"), on="job", how="left")
    )


def _load(part: SliceFile, path: Path) -> _Result:
    return part, partials.read(path), None


def _reduce(hourly: Hourly, part: SliceFile, held: pl.DataFrame, jobs: pl.DataFrame, like: Partial) -> _Result:
    reduced, hours = hourly.reduce(part, part.census(), held, jobs)
    kept = {name: reduced[name].select(table.columns) for name, table in like.items()}
    file = partials.save(part.root, f"partial-{part.path.stem.partition('-')[0]}", kept, Names.of(jobs, hourly.gpus))
    return part, kept, (file, hours)
