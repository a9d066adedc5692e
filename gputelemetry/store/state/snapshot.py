"""One committed state of a store, for reading."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import polars as pl

from gputelemetry.allocation.lookup import needs_labels
from gputelemetry.allocation.open_jobs import MAY_RUN_UNTIL
from gputelemetry.core.errors import TelemetryError
from gputelemetry.core.schema import DAY, FOREVER, JOB_KEY, SAMPLES, SECOND
from gputelemetry.engine.chunk import Samples
from gputelemetry.files.period import Period
from gputelemetry.records.fields import STORED_RECORDS
from gputelemetry.records.find import has_id, ids_meant_by
from gputelemetry.records.merge import in_stored_order, runs_in
from gputelemetry.samples.census import Census
from gputelemetry.store.state import job_rows
from gputelemetry.store.state import records as stored
from gputelemetry.store.state.censuses import census_of
from gputelemetry.store.state.days import DAY_OF_ROW, END, START, days_of
from gputelemetry.store.state.job_rows import RUN
from gputelemetry.store.state.lookback import Lookback, lookback_of
from gputelemetry.store.state.manifest import History, Manifest, load_manifest
from gputelemetry.store.state.slices import SliceFile
from gputelemetry.store.state.stretches import joined_up

T = TypeVar("T")
_MOST_RUNS = 100_000  # about a month of a large machine


@dataclass(frozen=True)
class Snapshot:
    """The files that one manifest names, and the ways to read them."""

    root: Path
    manifest: Manifest

    @classmethod
    def latest(cls, root: Path) -> "Snapshot":
        return cls(root, load_manifest(root))

    @property
    def history(self) -> History:
        return self.manifest.history

    @property
    def name(self) -> str:
        return self.manifest.name or self.root.name

    @property
    def default_interval(self) -> int:
        return self.manifest.default_interval or SECOND

    @property
    def pruned_before(self) -> int | None:
        return self.manifest.pruned_before

    @property
    def slices(self) -> list[SliceFile]:
        return [SliceFile(self.root, entry) for entry in self.manifest.slices]

    @property
    def lookback(self) -> Lookback | None:
        return lookback_of(self.root, self.manifest)

    @property
    def samples(self) -> Samples:
        """The slices, preceded by the lookback, on which the spans of their first samples depend."""
        return Samples(
            [*filter(None, [self.lookback]), *self.slices], self.default_interval, self.pruned_before or -FOREVER
        )

    @property
    def columns(self) -> list[str]:
        present = {"time", "node", "gpu"}.union(*(entry.columns for entry in self.manifest.slices))
        return [name for name in SAMPLES if name in present]

    @property
    def has_records(self) -> bool:
        return stored.has_records(self.root, self.manifest)

    def records(self) -> pl.DataFrame:
        return stored.runs_during(self.root, self.manifest, Period())

    def runs_during(self, period: Period) -> pl.DataFrame:
        """Read the runs that touch a period, each with its `reach`: its end, or else the one that the history gave it.

        A run without an end that the history does not know reaches `FOREVER`.
        """
        return self._with_reach(stored.runs_during(self.root, self.manifest, period), period.since)

    def unended_runs(self, since: int) -> pl.DataFrame:
        """Read the runs that have no end and may reach past some time, as `runs_during` does."""
        return self._with_reach(stored.runs_during(self.root, self.manifest, Period(FOREVER, FOREVER)), since)

    def _with_reach(self, runs: pl.DataFrame, since: int) -> pl.DataFrame:
        if not runs["end"].has_nulls() or not self.history.jobs:
            return runs.with_columns(reach=END.fill_null(FOREVER))
        # Years can leave many records that never got an end, and most can be told to be over without their rows.
        ends = {day.start: day.end for day in self.history.jobs}
        day_end = DAY_OF_ROW.replace_strict(ends, default=FOREVER, return_dtype=pl.Int64)
        runs = runs.filter(END.is_not_null() | (pl.max_horizontal(day_end, MAY_RUN_UNTIL) >= since))
        known = job_rows.read_columns(self.root, days_of(self.history.jobs, runs.filter(END.is_null())), "run", "end")
        known = known.select("run", known_end=END)
        runs = runs.with_columns(run=pl.when(END.is_null()).then(RUN)).join(
            known, on="run", how="left", maintain_order="left"
        )
        # A job of which no sample is known ends where it starts, until some come.
        reach = pl.coalesce(
            END, pl.when(pl.col("known_end") == START).then(MAY_RUN_UNTIL).otherwise("known_end"), FOREVER
        )
        return runs.with_columns(reach=reach).drop("run", "known_end").filter(pl.col("reach") >= since)

    def records_around(self, job: str | None) -> pl.DataFrame:
        """Read the records with that id and those that ran at the same time; or else those near the samples."""
        if not self.manifest.records:
            return self.records()
        own = STORED_RECORDS.to_frame()
        if job is not None:
            weeks = stored.weeks_with_ids(self.root, self.manifest, ids_meant_by(job))
            own = runs_in(stored.read_weeks(self.root, weeks)).filter(has_id(job))
        if own.is_empty():
            return self.latest_runs()
        if own["end"].has_nulls():
            known = self.unended_runs(own.select(START.min()).item()).select(*JOB_KEY, "start", "reach")
            own = own.join(known, on=[*JOB_KEY, "start"], how="left", nulls_equal=True)
        spans = joined_up(
            own.select(START.alias("from"), to=pl.coalesce(END, pl.col("^reach$"), START)), across=stored.WEEK
        )
        around = pl.concat(self.runs_during(Period(*span)) for span in spans.iter_rows())
        return in_stored_order(around.drop("reach").unique([*JOB_KEY, "start"], maintain_order=True))

    @property
    def latest_period(self) -> Period:
        """The time of the samples that remain; or if that has many records, the time of the last `_MOST_RUNS`."""
        slices = self.manifest.slices
        period, count = Period(slices[0].start - DAY, slices[-1].end + DAY) if slices else Period(), 0
        for week in reversed(stored.weeks_in(self.manifest, period)):
            if count >= _MOST_RUNS and week.start != stored.UNDATED:
                return period.within(week.start + stored.WEEK, FOREVER)
            count += week.rows
        return period

    def latest_runs(self) -> pl.DataFrame:
        """Read the runs of the `latest_period`; or if it has none, those of the first week and the last."""
        if (runs := self.runs_during(self.latest_period).drop("reach")).height or not self.manifest.records:
            return runs
        filled = [week for week in self.manifest.records if week.rows]
        return runs_in(stored.read_weeks(self.root, {*filled[:1], *filled[-1:]}))

    def census(self, *, labels: bool) -> Census:
        """Read the census. Without `labels`, it also lacks the other tables that grow with the number of jobs."""
        return census_of(self.root, self.manifest, without=()) if labels else self._brief_census

    @cached_property
    def _brief_census(self) -> Census:
        return census_of(self.root, self.manifest, without=("labels", "job_ids", "work"))

    def census_for(self, records: pl.DataFrame) -> Census:
        """Read as much of the census as it takes to allocate some records, and to hold them against the samples."""
        census = census_of(self.root, self.manifest, without=["labels"])
        goes_by_labels = not self.has_records or needs_labels(records, census)
        return self.census(labels=True) if goes_by_labels else census


def on_whole_state(root: Path, read: Callable[[Snapshot], T]) -> T:
    """Read the latest state. If writers meanwhile remove one of its files, start again on the newer one."""
    snapshot = Snapshot.latest(root)
    while True:
        try:
            return read(snapshot)
        except (TelemetryError, OSError, pl.exceptions.PolarsError):  # a lazy frame names no file that it misses
            newer = Snapshot.latest(root)
            if newer.manifest.generation == snapshot.manifest.generation:
                raise
            snapshot = newer
