"""Read inputs into the slices of a transaction, here or on workers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from gputelemetry.core.errors import NoSamplesError, TelemetryError
from gputelemetry.core.executors import Progress, workers
from gputelemetry.core.tally import Tally
from gputelemetry.readers.context import Clock
from gputelemetry.readers.dispatch import pass_over, read_batches, start_reading
from gputelemetry.readers.inputs import Input
from gputelemetry.readers.options import ReadOptions
from gputelemetry.readers.prometheus.server import Stretch
from gputelemetry.samples.spill import Spill
from gputelemetry.store import ledger
from gputelemetry.store.manifest import SliceEntry
from gputelemetry.store.sorter import Sorter
from gputelemetry.store.transaction import Transaction

_BYTES_PER_TASK = 256 * 2**20


@dataclass
class Loader:
    """Reads inputs into a sorter, and keeps what the commit needs to know about them."""

    options: ReadOptions
    known: dict[str, ledger.Entry]
    is_alone: bool
    tally: Tally = field(default_factory=Tally)
    entries: list[ledger.Entry] = field(default_factory=list)
    default_interval: float = 0
    failure: TelemetryError | None = None  # of a server; what came before it is still to be committed

    def load(self, item: Input, sorter: Sorter, on_progress: Callable[[int], None] = lambda at: None) -> None:
        reading = start_reading(item, self.options)
        now = ledger.look_at(item, self.options)
        if now and (before := self.known.get(now.path_hash)):
            if ledger.is_unchanged(now, before):
                self.tally.files_unchanged += 1
                return
            reading.bookmark = ledger.bookmark(item.content, now, before)
        try:
            for batch in read_batches(item, reading, on_progress):
                if reading.clock is Clock.ZONELESS:
                    cause = "the times have no zone, and a store keeps UTC."
                    raise reading.error(cause, "Give their zone with --tz, such as --tz Europe/Oslo.")
                sorter.add(batch)
        except TelemetryError as error:
            if isinstance(item.content, Stretch) and not isinstance(error, NoSamplesError):
                self.failure = error
            else:
                pass_over(error, item, reading, is_alone=self.is_alone)
        else:
            if reading.clock is Clock.RELATIVE:
                reading.note("there are no clock times, so its samples count from 1970 and match no job record.")
            self.default_interval = max(self.default_interval, reading.interval)
            if now and not (reading.is_partial and isinstance(item.content, Stretch)):
                self.entries.append(replace(now, **vars(reading.bookmark)) if reading.bookmark else now)
        self.tally.add(reading.tally)

    def for_files(self, items: list[Input]) -> "Loader":
        hashes = (ledger.key_of(item, self.options) or "" for item in items)
        return Loader(self.options, {key: self.known[key] for key in hashes if key in self.known}, self.is_alone)

    def add(self, other: "Loader") -> None:
        self.tally.add(other.tally)
        self.entries += other.entries
        self.default_interval = max(self.default_interval, other.default_interval)


def load(
    inputs: Iterable[Input], loader: Loader, change: Transaction, executor: Any, show: Progress
) -> list[SliceEntry]:
    """Read the inputs, and write the slices that they touch. Returns all the slices of the new state."""
    before = change.before
    are_files = isinstance(inputs, list) and all(item.path for item in inputs)
    total = sum(map(_size, inputs)) if are_files else None
    # Merging a slice takes most of the memory allowed, so without an executor they are merged one by one.
    with (
        Sorter(change.root, before.slice_length, before.slices, may_write=True) as sorter,
        workers(executor, most_threads=1) as pool,
    ):
        done = 0
        if executor is not None and are_files:
            groups = _groups(inputs)
            tasks = (
                partial(_spill, group, loader.for_files(group), change.root, before.slice_length) for group in groups
            )
            for group, (remote, spills) in zip(groups, pool.in_order(tasks), strict=True):
                loader.add(remote)
                for start, parts in spills.items():
                    sorter.spills[start] += parts
                done += sum(map(_size, group))
                show("Reading", done, total)
        else:
            for item in inputs:
                loader.load(item, sorter, lambda at: show("Reading", done + at, total))  # noqa: B023 - used at once
                done += _size(item)
                if loader.failure:
                    break

        periods = sorter.unwritten()
        for count, written in enumerate(pool.in_order(period.write for period in periods), 1):
            sorter.record(*written)
            show("Writing", count, len(periods))
        loader.tally.add(sorter.tally)
        return sorter.slices


def _spill(items: list[Input], loader: Loader, root: Path, length: int) -> tuple[Loader, dict[int, list[Spill]]]:
    """A worker's task. It leaves only files of its own, so running it again after a crash does no harm."""
    loader = loader.for_files(items)
    with Sorter(root, length, [], may_write=False) as sorter:
        for item in items:
            loader.load(item, sorter)
        sorter.spill()
    return loader, sorter.spills


def _groups(files: Iterable[Input]) -> list[list[Input]]:
    """Bundle small files, so that tasks are neither tiny nor few."""
    files = [item.absolute() for item in files]
    target = min(_BYTES_PER_TASK, sum(map(_size, files)) // 16)
    groups: list[list[Input]] = []
    size = target
    for item in files:
        if size >= target:
            groups.append([])
            size = 0
        groups[-1].append(item)
        size += _size(item)
    return groups


def _size(item: Input) -> int:
    return item.path.stat().st_size if item.path and item.path.is_file() else 0
