"""Prepare a store's next state for a commit: write its tables, and bring its census and its history up to date."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from gputelemetry.core.executors import Progress, no_progress, workers
from gputelemetry.core.settings import Settings
from gputelemetry.core.tally import Tally
from gputelemetry.store.history.ahead import Ahead
from gputelemetry.store.history.update import updated_history
from gputelemetry.store.records_writer import RecordsWriter
from gputelemetry.store.state.censuses import is_outdated, with_new_census
from gputelemetry.store.state.manifest import Manifest
from gputelemetry.store.state.method import kept_settings, version
from gputelemetry.store.state.snapshot import Snapshot
from gputelemetry.store.state.tables import write_table


def needs_upgrade(root: Path, manifest: Manifest) -> bool:
    """Tell whether another version wrote a store, so that a commit is worth making even if nothing is new."""
    return manifest.history.version != version() or is_outdated(root, manifest)


class Draft:
    """A store's next `state`, which is whole after every `update`. Its files count only once it is committed."""

    def __init__(self, root: Path, before: Manifest) -> None:
        self.root, self.state = root, before
        self._records = RecordsWriter(root)

    def with_records(self, manifest: Manifest, batches: Iterable[pl.DataFrame], tally: Tally) -> Manifest:
        """Merge job records into those of a state. The next `update` brings the history up to them."""
        return self._records.merged(manifest, batches, tally)

    def update(
        self,
        after: Manifest,
        tables: dict[str, pl.DataFrame],
        *,
        settings: Settings | None = None,
        executor: Any = None,
        show: Progress = no_progress,
        ahead: Ahead | None = None,
        redone: pl.DataFrame | None = None,
    ) -> Snapshot:
        """Make `after` the next state, with these tables written anew, and its census and history up to date.

        `redone` has stretches of time whose jobs are to be looked at again, besides those in which anything changed.
        """
        written = {name: write_table(self.root, name, table) for name, table in tables.items()}
        after = self.with_records(replace(after, tables=after.tables | written), [], Tally())
        if after.slices != self.state.slices or "census" not in after.tables or is_outdated(self.root, after):
            after = with_new_census(self.root, self.state, after)
        states = (Snapshot(self.root, self.state), Snapshot(self.root, after))
        settings, changed = settings or kept_settings(after.history), self._records.take_changes()
        changed = changed if redone is None else pl.concat([changed, redone])
        with workers(executor) as pool:
            history = updated_history(*states, changed, settings, pool, show, ahead)
        self.state = replace(after, history=history)
        return Snapshot(self.root, self.state)
