"""Stream dumps and job records into a store."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from gputelemetry.errors import TelemetryError, warn
from gputelemetry.jobs.alignment import misalignments
from gputelemetry.jobs.records import Jobs, faults, job_files, load_records, merge_records
from gputelemetry.jobs.sacct import STORED_RECORDS
from gputelemetry.parallel import Progress, workers
from gputelemetry.readers.dispatch import pass_over, read_batches, start_reading
from gputelemetry.readers.inputs import Input, PathLike, find_inputs
from gputelemetry.readers.reading import Clock, ReadOptions
from gputelemetry.report.progress import progress_bar
from gputelemetry.schema import SECOND
from gputelemetry.store import ledger
from gputelemetry.store.manifest import SliceEntry
from gputelemetry.store.period import Spill
from gputelemetry.store.snapshot import Snapshot
from gputelemetry.store.sorter import Sorter
from gputelemetry.store.store import Store
from gputelemetry.store.transaction import Transaction, transaction
from gputelemetry.tally import Tally
from gputelemetry.traces import no_samples

_BYTES_PER_TASK = 256 * 2**20


def ingest(
    paths: Any,
    store: PathLike | Store,
    *,
    jobs: Jobs | None = None,
    tz: str | None = None,
    interval: float | None = None,
    gpus: int | None = None,
    columns: str | Sequence[str] | None = None,
    slice_seconds: int = 3600,
    wait: float = 0,
    executor: Any = None,
    progress: bool | None = None,
) -> Store:
    """Add samples and job records to a store, making it if need be. Either all of it lands, or none.

    Giving the same files again changes nothing. The returned store's `summary` accounts for every row.

    Args:
        paths: Files, folders or patterns; or a frame, or an iterable of frames. Empty to add only `jobs`.
        store: The store's folder.
        jobs: `sacct -P` exports, or a frame from `read_jobs`. They can also come in a later ingest.
        tz: The zone of times that have no offset, in job records and samples alike.
        interval: Seconds between samples, for a log without times.
        gpus: GPUs in each sweep, for a log without an index.
        columns: The names of the columns, for a log without a header.
        slice_seconds: How much time each file of a new store holds. Results do not depend on it.
        wait: Seconds to wait for another writer to finish before giving up.
        executor: A `concurrent.futures.Executor` or Dask client whose workers see the same files.
        progress: Whether to show a bar on stderr. By default, only on a terminal.
    """
    if not isinstance(slice_seconds, int) or not 1 <= slice_seconds <= 366 * 86_400:
        raise TelemetryError(f"slice_seconds is {slice_seconds!r}.", "Give whole seconds, from 1 up to a year.")
    root = store.path if isinstance(store, Store) else Path(store).expanduser().absolute()
    options, tally = ReadOptions(tz, interval, gpus, columns), Tally()
    inputs = find_inputs(paths, exclude=[root, *job_files(jobs)])
    records = None if jobs is None else load_records(jobs, tz, tally)

    with transaction(root, slice_seconds * SECOND, wait) as change, progress_bar(progress) as show:
        before, tables = change.before, {}
        known = change.table("ledger", ledger.SCHEMA)
        paths = [item.path for item in inputs if item.path] if isinstance(inputs, list) else []
        loader = _Loader(options, ledger.entries_for(known, paths), is_alone=len(paths) == 1)
        slices = _load(inputs, loader, change, executor, show)
        tally.add(loader.tally)
        if not slices and records is None:
            raise no_samples(tally)

        if loader.entries:
            tables["ledger"] = ledger.updated(known, loader.entries)
        if records is not None:
            stored = change.table("jobs", STORED_RECORDS)
            if not (merged := merge_records([stored, records])).equals(stored):
                tables["jobs"] = merged
        default_interval = max(before.default_interval or 0, round(loader.default_interval * SECOND))
        if tables or slices != before.slices:
            change.commit(replace(before, slices=slices, default_interval=default_interval or None), tables)
        elif not before.generation:
            raise no_samples(tally)

    result = Store(root)
    result.summary = tally
    if records is not None:
        snapshot = Snapshot.latest(root)
        for note in misalignments(snapshot.records(), snapshot.census(labels=True)):
            tally.note(note)
    for message in tally.notes + faults(tally):
        warn(message)
    return result


@dataclass
class _Loader:
    """Reads inputs into a sorter, and keeps what the commit needs to know about them."""

    options: ReadOptions
    known: dict[str, ledger.Entry]
    is_alone: bool
    tally: Tally = field(default_factory=Tally)
    entries: list[ledger.Entry] = field(default_factory=list)
    default_interval: float = 0

    def load(self, item: Input, sorter: Sorter, on_progress: Callable[[int], None] = lambda at: None) -> None:
        reading = start_reading(item, self.options)
        now = ledger.look_at(item.path) if item.path else None
        if item.path and now and (before := self.known.get(now.path_hash)):
            if ledger.is_unchanged(now, before):
                self.tally.files_unchanged += 1
                return
            reading.bookmark = ledger.bookmark(item.path, now, before)
        try:
            for batch in read_batches(item, reading, on_progress):
                if reading.clock is Clock.ZONELESS:
                    cause = "the times have no zone, and a store keeps UTC."
                    raise reading.error(cause, "Give their zone with --tz, such as --tz Europe/Oslo.")
                sorter.add(batch)
        except TelemetryError as error:
            pass_over(error, item, reading, is_alone=self.is_alone)
        else:
            if reading.clock is Clock.RELATIVE:
                reading.note("there are no clock times, so its samples count from 1970 and match no job record.")
            self.default_interval = max(self.default_interval, reading.interval)
            if now:
                self.entries.append(replace(now, **vars(reading.bookmark)) if reading.bookmark else now)
        self.tally.add(reading.tally)

    def for_files(self, items: list[Input]) -> "_Loader":
        hashes = (ledger.path_hash(item.content) for item in items)
        return _Loader(self.options, {key: self.known[key] for key in hashes if key in self.known}, self.is_alone)

    def absorb(self, other: "_Loader") -> None:
        self.tally.add(other.tally)
        self.entries += other.entries
        self.default_interval = max(self.default_interval, other.default_interval)


def _load(
    inputs: Iterable[Input], loader: _Loader, change: Transaction, executor: Any, show: Progress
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
                loader.absorb(remote)
                for start, parts in spills.items():
                    sorter.spills[start] += parts
                done += sum(map(_size, group))
                show("Reading", done, total)
        else:
            for item in inputs:
                loader.load(item, sorter, lambda at: show("Reading", done + at, total))  # noqa: B023 - used at once
                done += _size(item)

        periods = sorter.unwritten()
        for count, written in enumerate(pool.in_order(period.write for period in periods), 1):
            sorter.record(*written)
            show("Writing", count, len(periods))
        loader.tally.add(sorter.tally)
        return sorter.slices


def _spill(items: list[Input], loader: _Loader, root: Path, length: int) -> tuple[_Loader, dict[int, list[Spill]]]:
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
