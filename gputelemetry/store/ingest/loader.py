"""Read inputs into the slices of a transaction, here or on workers."""

from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from time import time_ns
from typing import Any

import polars as pl

from gputelemetry.core import limits
from gputelemetry.core.errors import NoSamplesError, NotTelemetryError, TelemetryError
from gputelemetry.core.executors import Progress, workers
from gputelemetry.core.schema import FOREVER
from gputelemetry.core.tally import Tally
from gputelemetry.readers.context import Clock, ReadContext
from gputelemetry.readers.dispatch import pass_over, read_batches, start_reading
from gputelemetry.readers.formats.ldms_batch import SMALL_BYTES, read_joined
from gputelemetry.readers.inputs import Input, bundled
from gputelemetry.readers.node_names import HostlessFile
from gputelemetry.readers.options import ReadOptions
from gputelemetry.readers.prometheus.server import Stretch
from gputelemetry.samples.spill import Spill
from gputelemetry.store.draft import needs_upgrade
from gputelemetry.store.ingest import ledger
from gputelemetry.store.ingest.sorter import Sorter
from gputelemetry.store.state.manifest import SliceEntry
from gputelemetry.store.state.slices import OnReady
from gputelemetry.store.transaction import Transaction

_BYTES_PER_TASK = 256 * 2**20
_JOINED_BYTES = 16 * 2**20


@dataclass
class Loader:
    """Reads inputs into a sorter, and keeps what the commit needs to know about them."""

    options: ReadOptions
    known: dict[str, ledger.Entry]
    headers: dict[str, str]  # of files that lack one, by how they open
    is_alone: bool
    pruned_before: int | None = None
    tally: Tally = field(default_factory=Tally)
    entries: list[ledger.Entry] = field(default_factory=list)
    refusals: list[TelemetryError] = field(default_factory=list)
    hosts: set[str] = field(default_factory=set)
    hostless: list[HostlessFile] = field(default_factory=list)
    default_interval: float = 0
    failure: TelemetryError | None = None  # of a server; what came before it is still to be committed

    def load_all(self, inputs: Iterable[Input], sorter: Sorter, on_progress: Callable[[int], None]) -> None:
        """Read the inputs into a sorter, and tell `on_progress` how many bytes have been read."""
        done = 0
        are_files = isinstance(inputs, list) and all(item.path for item in inputs)
        for items in bundled(inputs, lambda item: item.size, _JOINED_BYTES) if are_files else ([i] for i in inputs):
            is_loaded = len(items) > 1 and self._load_joined(items, sorter)
            for item in items:
                if not is_loaded:
                    self._load(item, sorter, lambda at: on_progress(done + at))  # noqa: B023 - used at once
                if self.failure:
                    return
                done += item.size
            on_progress(done)

    def _load_joined(self, items: list[Input], sorter: Sorter) -> bool:
        """Read some files as one block if they are small, new and plain enough, and tell whether they were."""
        if any(item.size > SMALL_BYTES or ledger.key_of(item, self.options) in self.known for item in items):
            return False
        entries = [now for item in items if (now := ledger.look_at(item, self.options))]
        if len(entries) < len(items) or not (joined := read_joined([item.content for item in items], self.options)):
            return False
        batch, reading = joined
        self._sort(batch, reading, sorter)
        self.default_interval = max(self.default_interval, reading.interval)
        self.hosts |= reading.hosts
        self.entries += (replace(now, **vars(mark)) for now, mark in zip(entries, reading.bookmarks, strict=True))
        self.tally.add(reading.tally)
        return True

    def _load(self, item: Input, sorter: Sorter, on_progress: Callable[[int], None]) -> None:
        reading = start_reading(item, self.options)
        reading.may_grow = True
        now = ledger.look_at(item, self.options)
        if now and (before := self.known.get(now.path_hash)):
            if ledger.is_unchanged(item, now, before):
                self.tally.files_unchanged += 1
                return
            reading.bookmark = ledger.bookmark(item.content, now, before)
            reading.holes = before.holes if reading.bookmark else []
        near = [self.known[key] for key in ledger.keys_near(item, self.options) if key in self.known]
        reading.known_headers = ChainMap(self.headers, {"": near[-1].header or ""} if near else {})
        has_given_rows = False
        try:
            for batch in read_batches(item, reading, on_progress):
                if reading.clock is Clock.ZONELESS:
                    cause = "the times have no zone, and a store keeps UTC."
                    raise reading.error(cause, "Give their zone with --tz, such as --tz Europe/Oslo.")
                self._sort(batch, reading, sorter)
                has_given_rows = True
        except TelemetryError as error:
            if isinstance(item.content, Stretch) and not isinstance(error, NoSamplesError):
                self.failure = error
            elif item.in_folder and not has_given_rows and not isinstance(error, NoSamplesError | NotTelemetryError):
                # One file must not keep out the others of a watched folder. It is tried again by the next ingest.
                self.refusals.append(error)
                reading.tally = Tally(files_skipped=1)
                reading.note(f"passed over: {error.cause} {error.cure}", error.line)
            else:
                pass_over(error, item, reading, is_alone=self.is_alone)
        else:
            if reading.clock is Clock.RELATIVE:
                reading.note(
                    "there are no clock times, so it has no place in a store. Give it to classify, or a folder of such"
                    " files to characterize."
                )
                self.tally.add(reading.tally)
                return
            self.default_interval = max(self.default_interval, reading.interval)
            self.hosts |= reading.hosts
            if reading.hostless and not reading.holes:  # once they have filled, it would not pass for the same file
                self.hostless.append(reading.hostless)
            if now and not (reading.is_partial and isinstance(item.content, Stretch)):
                self.entries += ledger.entries_after(now, reading)
        self.tally.add(reading.tally)

    def _sort(self, batch: pl.DataFrame, reading: ReadContext, sorter: Sorter) -> None:
        tally, time = reading.tally, batch["time"].to_numpy()
        latest, line = time_ns() // 1000 + limits.CLOCK_AHEAD_US, self.pruned_before or -FOREVER
        if reading.clock is Clock.RELATIVE:
            tally.set_aside(tally.rows_set_aside, "they have no clock times", batch.height, reading.name)
            return
        if time.min(initial=line) < line or time.max(initial=latest) > latest:
            unfit = {"their time has been pruned": time < line, "their time is over a day in the future": time > latest}
            for reason, is_unfit in unfit.items():
                tally.set_aside(tally.rows_set_aside, reason, int(is_unfit.sum()), reading.name)
            batch = batch.filter((time >= line) & (time <= latest))
        if batch.height:
            sorter.add(batch)

    def for_files(self, items: list[Input]) -> "Loader":
        keys = (key for item in items for key in ledger.keys_near(item, self.options))
        known = {key: self.known[key] for key in keys if key in self.known}
        return Loader(self.options, known, self.headers, self.is_alone, self.pruned_before)

    def add(self, other: "Loader") -> None:
        self.tally.add(other.tally)
        self.entries += other.entries
        self.refusals += other.refusals
        self.hosts |= other.hosts
        self.hostless += other.hostless
        self.default_interval = max(self.default_interval, other.default_interval)


def load(
    inputs: Iterable[Input],
    loader: Loader,
    change: Transaction,
    executor: Any,
    show: Progress,
    on_ready: OnReady | None,
) -> list[SliceEntry]:
    """Read the inputs, and write the slices that they touch. Returns all the slices of the new state."""
    before = change.before
    are_files = isinstance(inputs, list) and all(item.path for item in inputs)
    total = sum(item.size for item in inputs) if are_files else 0
    # Merging a slice takes most of the memory allowed, so without an executor they are merged one by one.
    with (
        Sorter(change.root, before.slice_length, before.slices, may_write=True, on_ready=on_ready) as sorter,
        workers(executor, most_threads=1) as pool,
    ):
        done = 0
        if executor is not None and are_files:
            files = [item.absolute() for item in inputs]
            groups = bundled(files, lambda item: item.size, min(_BYTES_PER_TASK, total // 16))  # neither tiny nor few
            readings = (
                partial(_spill, group, loader.for_files(group), change.root, before.slice_length) for group in groups
            )
            for group, (remote, spills) in zip(groups, pool.in_order(readings), strict=True):
                loader.add(remote)
                for start, parts in spills.items():
                    sorter.spills[start] += parts
                done += sum(item.size for item in group)
                show("Reading", done, total)
        else:
            loader.load_all(inputs, sorter, lambda done: show("Reading", done, total or None))

        if loader.refusals and not (loader.tally.files_read or loader.tally.files_unchanged):
            raise loader.refusals[0]
        merges = sorter.unwritten(joins_all=needs_upgrade(change.root, before))
        tasks = (partial(merge.write, on_ready) for merge in merges)
        for count, (merge, written) in enumerate(zip(merges, pool.in_order(tasks), strict=True), 1):
            sorter.record(merge, *written)
            show("Writing", count, len(merges))
        loader.tally.add(sorter.tally)
        return sorter.slices


def _spill(items: list[Input], loader: Loader, root: Path, length: int) -> tuple[Loader, dict[int, list[Spill]]]:
    """Read some files into spills, as a worker's task. It leaves only files of its own, so it can run twice."""
    loader = loader.for_files(items)
    with Sorter(root, length, [], may_write=False) as sorter:
        loader.load_all(items, sorter, lambda done: None)
        sorter.spill()
    return loader, sorter.spills
