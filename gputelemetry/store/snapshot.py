"""One committed state of a store, for reading."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import polars as pl

from gputelemetry.core.schema import FOREVER, SAMPLES, SECOND
from gputelemetry.engine.chunk import Samples
from gputelemetry.jobs.lookup import needs_labels
from gputelemetry.jobs.records import as_stored, has_id, runs_in
from gputelemetry.jobs.running import bears_on
from gputelemetry.jobs.sacct import STORED_RECORDS
from gputelemetry.samples.census import Census
from gputelemetry.store.censuses import census_of
from gputelemetry.store.history.lookback import Lookback, lookback_of
from gputelemetry.store.manifest import History, Manifest, load_manifest
from gputelemetry.store.slices import SliceFile
from gputelemetry.store.tables import DamagedFileError, read_table

T = TypeVar("T")


@dataclass(frozen=True)
class Snapshot:
    """The files that one manifest names, as a `Dataset`."""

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
        """The slices, after what is kept of pruned time for their sake."""
        return Samples(
            [*filter(None, [self.lookback]), *self.slices], self.default_interval, self.pruned_before or -FOREVER
        )

    @property
    def columns(self) -> list[str]:
        present = {"time", "node", "gpu"}.union(*(entry.columns for entry in self.manifest.slices))
        return [name for name in SAMPLES if name in present]

    def records(self) -> pl.DataFrame:
        file = self.manifest.tables.get("jobs")
        return runs_in(as_stored(read_table(self.root / file))).rechunk() if file else STORED_RECORDS.to_frame()

    def records_around(self, job: str) -> pl.DataFrame:
        """At least the records with that id, and those that ran at the same time. They lie close together."""
        if (file := self.manifest.tables.get("jobs")) is None:
            return self.records()
        keys = runs_in(read_table(self.root / file, ["job_id", "job_id_raw", "attempt", "start", "end"]))
        if (own := keys.filter(has_id(job))).is_empty():
            return self.records()
        rows = keys.select(bears_on(own, keys).arg_true()).to_series()
        around = read_table(self.root / file, rows=rows)
        # An older store's records are mended as a whole.
        return runs_in(around) if around.schema == STORED_RECORDS else self.records()

    def census(self, *, labels: bool) -> Census:
        """Without the `labels`, it also lacks the other tables that grow with the number of jobs."""
        return census_of(self.root, self.manifest, without=()) if labels else self._brief_census

    @cached_property
    def _brief_census(self) -> Census:
        return census_of(self.root, self.manifest, without=("labels", "job_ids", "work"))

    def census_for(self, records: pl.DataFrame) -> Census:
        """All that it takes to allocate these jobs, and to see whether they line up with the samples."""
        census = census_of(self.root, self.manifest, without=["labels"])
        return self.census(labels=True) if needs_labels(records, census) else census


def on_whole_state(root: Path, read: Callable[[Snapshot], T]) -> T:
    """Read the latest state. If writers meanwhile remove one of its files, start again on the newer one."""
    snapshot = Snapshot.latest(root)
    while True:
        try:
            return read(snapshot)
        except DamagedFileError:
            newer = Snapshot.latest(root)
            if newer.manifest.generation == snapshot.manifest.generation:
                raise
            snapshot = newer
