"""Stream dumps and job records into a store."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gputelemetry.core.executors import Progress
from gputelemetry.core.schema import SECOND
from gputelemetry.core.settings import Overrides, Settings
from gputelemetry.core.tally import Tally
from gputelemetry.core.text import shown_time
from gputelemetry.readers.inputs import Input
from gputelemetry.readers.options import ReadOptions
from gputelemetry.records.batches import Packed
from gputelemetry.store.draft import Draft, needs_upgrade
from gputelemetry.store.history.ahead import Ahead
from gputelemetry.store.ingest import ledger
from gputelemetry.store.ingest.loader import Loader, load
from gputelemetry.store.ingest.node_names import NodeNames
from gputelemetry.store.state.manifest import Manifest
from gputelemetry.store.state.method import kept_settings, measures_alike, overrides
from gputelemetry.store.state.snapshot import Snapshot
from gputelemetry.store.transaction import transaction

COMMIT_EVERY_S = 20.0


@dataclass(frozen=True)
class Ingest:
    """What is the same for all commits of an ingest. The `overrides` lie over the settings that the store has."""

    root: Path
    slice_length: int
    wait: float
    options: ReadOptions
    overrides: Overrides
    executor: Any
    tally: Tally

    def land(self, show: Progress, records: list[Packed], inputs: Iterable[Input], expected: list[Input]) -> None:
        """Add inputs and records in one commit. `expected` lists the inputs, as far as they are known beforehand."""
        is_alone = len(expected) == 1 and bool(expected[0].path)
        with transaction(self.root, self.wait, self.slice_length) as change, ExitStack() as at_the_end:
            before, known, names = change.before, change.table("ledger", ledger.SCHEMA), NodeNames(change)
            entries, headers = ledger.entries_for(known, expected, self.options), ledger.headers_by_opening(known)
            settings, has_new_records = self._settings(before), bool(records)
            draft = Draft(self.root, before)
            recorded = draft.with_records(before, (batch.table() for batch in records), self.tally)

            def default_interval() -> int:
                """Give the span of a sample without neighbours. The store's stays, since finished jobs went by it."""
                return before.default_interval or round(loader.default_interval * SECOND)

            while True:
                loader = Loader(self.options, entries, headers, is_alone, before.pruned_before)
                ahead = Ahead(Snapshot(self.root, recorded), settings, default_interval)
                at_the_end.callback(ahead.close)
                # Slices that other processes write and reduce are never in this one's memory.
                on_ready = ahead.take if self.executor is None else None
                slices = load(names.given_to(inputs), loader, change, self.executor, show, on_ready)
                if not names.must_be_longer(loader.hostless):
                    break
            self.tally.add(loader.tally)
            tables = names.tables(loader.hosts, loader.hostless)
            if loader.entries:
                tables["ledger"] = ledger.updated(known, loader.entries)
            is_new = tables or slices != before.slices or recorded != before or needs_upgrade(self.root, before)
            has_content = slices or has_new_records or before.generation
            if (overrides(settings) != before.history.settings or is_new) and has_content:
                after = replace(recorded, slices=slices, default_interval=default_interval() or None)
                draft.update(
                    after, tables, settings=settings, executor=self.executor, show=show, ahead=on_ready and ahead
                )
                change.commit(draft.state)
        records.clear()  # they have landed, and a fetch goes on without them
        if loader.failure:
            raise loader.failure

    def _settings(self, before: Manifest) -> Settings:
        settings = self.overrides.over(kept_settings(before.history))
        if before.pruned_before is not None and not measures_alike(before.history, settings):
            self.tally.note(
                f"the samples before {shown_time(before.pruned_before)} were pruned, so the jobs that began by then"
                " keep their earlier method, which the job table's column `method` names."
            )
        # Whoever deletes a line from the site file expects its setting to go.
        alone, whole = overrides(self.overrides.over(Settings())), overrides(settings)
        kept = [name for name, value in whole.items() if alone.get(name) != value]
        if self.overrides.site is not None and kept:
            self.tally.note(f"the store also keeps its earlier {', '.join(kept)}. To drop those, add --reset-settings.")
        return settings


def fetch(stretches: list[Input], land: Callable[[Iterable[Input], list[Input]], None], show: Progress) -> None:
    """Land a server's stretches in several commits, so that after a failure the next ingest goes on from there."""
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
