"""Stream dumps and job records into a store."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from gputelemetry.core.executors import Progress
from gputelemetry.core.schema import SECOND
from gputelemetry.core.settings import Settings
from gputelemetry.core.tally import Tally
from gputelemetry.core.text import shown_time
from gputelemetry.jobs.clusters import refuse_shared_node_names
from gputelemetry.jobs.records import doubts_about, merge_records
from gputelemetry.jobs.sacct import STORED_RECORDS
from gputelemetry.readers.inputs import Input
from gputelemetry.readers.options import ReadOptions
from gputelemetry.store import ledger
from gputelemetry.store.history.ahead import Ahead
from gputelemetry.store.history.method import kept_settings, measures_alike, overrides
from gputelemetry.store.history.pruned import late_records_note
from gputelemetry.store.loader import Loader, load
from gputelemetry.store.manifest import Manifest
from gputelemetry.store.node_names import NodeNames
from gputelemetry.store.snapshot import Snapshot
from gputelemetry.store.transaction import Transaction, transaction

COMMIT_EVERY_S = 20.0


@dataclass(frozen=True)
class Ingest:
    """What is the same for all commits of an ingest. Without `settings`, the store keeps its own."""

    root: Path
    slice_length: int
    wait: float
    options: ReadOptions
    settings: Settings | None
    executor: Any
    tally: Tally

    def land(
        self, show: Progress, records: pl.DataFrame | None, inputs: Iterable[Input], expected: list[Input]
    ) -> None:
        """Add inputs and records in one commit. `expected` lists the inputs, as far as they are known beforehand."""
        is_alone = len(expected) == 1 and bool(expected[0].path)
        with transaction(self.root, self.wait, self.slice_length) as change, ExitStack() as at_the_end:
            before, known, names = change.before, change.table("ledger", ledger.SCHEMA), NodeNames(change)
            entries, headers = ledger.entries_for(known, expected, self.options), ledger.headers_by_opening(known)
            tables, settings = self._with_records(change, records), self.settings or kept_settings(before.history)

            def default_interval() -> int:
                """The first one stays, since finished jobs may have gone by it."""
                return before.default_interval or round(loader.default_interval * SECOND)

            while True:
                loader = Loader(self.options, entries, headers, is_alone, before.pruned_before)
                ahead = Ahead(Snapshot(self.root, before), tables.get("jobs"), settings, default_interval)
                at_the_end.callback(ahead.close)
                # Slices that other processes write and reduce are never in this one's memory.
                on_ready = ahead.take if self.executor is None else None
                slices = load(names.given_to(inputs), loader, change, self.executor, show, on_ready)
                if not names.must_be_longer(loader.hostless):
                    break
            self.tally.add(loader.tally)
            tables |= names.tables(loader.hosts, loader.hostless)
            if loader.entries:
                tables["ledger"] = ledger.updated(known, loader.entries)
            is_new = tables or slices != before.slices or change.is_outdated
            has_content = slices or records is not None or before.generation
            if (self._changes_settings(before) or is_new) and has_content:
                after = replace(before, slices=slices, default_interval=default_interval() or None)
                change.stage(
                    after, tables, settings=settings, executor=self.executor, show=show, ahead=on_ready and ahead
                )
                change.commit()
        if loader.failure:
            raise loader.failure

    def _with_records(self, change: Transaction, records: pl.DataFrame | None) -> dict[str, pl.DataFrame]:
        if records is None:
            return {}
        stored = change.table("jobs", STORED_RECORDS)
        if (merged := merge_records([stored, records])).equals(stored):
            return {}
        refuse_shared_node_names(merged)
        for note in doubts_about(merged, stored) + late_records_note(stored, merged, change.before.pruned_before):
            self.tally.note(note)
        return {"jobs": merged}

    def _changes_settings(self, before: Manifest) -> bool:
        if self.settings is None:
            return False
        if before.pruned_before is not None and not measures_alike(before.history, self.settings):
            self.tally.note(
                f"the samples before {shown_time(before.pruned_before)} were pruned, so the jobs that began by then"
                " stay as they were measured under the earlier settings."
            )
        return overrides(self.settings) != before.history.settings


def fetch(stretches: list[Input], land: Callable[[Iterable[Input], list[Input]], None], show: Progress) -> None:
    """Fetching can take hours, so commit as it goes, and when it fails: the next run then goes on from there."""
    done = 0

    def for_a_while() -> Iterator[Input]:
        nonlocal done
        deadline = time.monotonic() + COMMIT_EVERY_S
        while done < len(stretches):
            yield stretches[done]
            done += 1
            show("Fetching", done, len(stretches))
            if time.monotonic() >= deadline:
                return

    while done < len(stretches):
        land(for_a_while(), stretches)
