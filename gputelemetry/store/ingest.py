"""Stream dumps and job records into a store."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import polars as pl

from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.errors import TelemetryError, warn
from gputelemetry.core.executors import Progress, no_progress
from gputelemetry.core.progress import progress_bar
from gputelemetry.core.schema import SECOND
from gputelemetry.core.tally import Tally
from gputelemetry.files.paths import PathLike
from gputelemetry.jobs.alignment import misalignments
from gputelemetry.jobs.clusters import refuse_shared_node_names
from gputelemetry.jobs.records import Jobs, doubts_about, faults, job_files, merge_records, records_given
from gputelemetry.jobs.sacct import STORED_RECORDS
from gputelemetry.jobs.side_files import apart_from_side_files
from gputelemetry.readers.inputs import Input, find_inputs
from gputelemetry.readers.options import ReadKeywords, ReadOptions, shows_read_options
from gputelemetry.readers.prometheus.server import Prometheus
from gputelemetry.readers.trace import no_samples
from gputelemetry.store import ledger
from gputelemetry.store.loader import Loader, load
from gputelemetry.store.manifest import is_store, load_manifest
from gputelemetry.store.node_names import NodeNames
from gputelemetry.store.snapshot import Snapshot
from gputelemetry.store.store import Store
from gputelemetry.store.transaction import Transaction, transaction

COMMIT_EVERY_S = 20.0


@shows_read_options(before="slice_seconds")
def ingest(
    paths: Any,
    store: PathLike | Store,
    *,
    jobs: Jobs | None = None,
    job_columns: str | Sequence[str] | None = None,
    slice_seconds: int = 3600,
    wait: float = 0,
    executor: Any = None,
    progress: bool | None = None,
    **keywords: Unpack[ReadKeywords],
) -> Store:
    """Add samples and job records to a store, making it if need be. Of files, either all lands or none.

    Giving the same files again changes nothing, and fetching from a server goes on where it stopped.
    The returned store's `summary` accounts for every row.

    Args:
        paths: Files, folders or patterns; a frame or an iterable of frames; or a `Prometheus`. Empty for only `jobs`.
        store: The store's folder.
        jobs: Job records in any form that `read_jobs` takes. `tz` applies to them too. They can come later.
        job_columns: The names of the fields, for job records without a header.
        **keywords: The reading options.
        slice_seconds: How much time each file of a new store holds. Results do not depend on it.
        wait: Seconds to wait for another writer to finish before giving up.
        executor: A `concurrent.futures.Executor` or Dask client whose workers see the same files.
        progress: Whether to show a bar on stderr. By default, only on a terminal.

    >>> store = gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt")
    >>> store.summary.files_read, store.summary.job_records
    (1, 36)
    >>> gt.ingest("data/sample/ldms", "store").summary.files_unchanged
    1
    """
    check_arguments(ingest, locals())
    if not isinstance(slice_seconds, int) or not 1 <= slice_seconds <= 366 * 86_400:
        raise TelemetryError(f"slice_seconds is {slice_seconds!r}.", "Give whole seconds, from 1 up to a year.")
    root = store.path if isinstance(store, Store) else Path(store).expanduser().absolute()
    options = ReadOptions.given_to(ingest, keywords)
    tally = Tally(_input="hour" if isinstance(paths, Prometheus) else "file")
    inputs, side_files = apart_from_side_files(find_inputs(paths, exclude=[root, *job_files(jobs)]))
    records = records_given(jobs, side_files, options.tz, job_columns, tally, may_be_empty=True)

    with progress_bar(progress) as show:
        land = partial(_land, partial(transaction, root, slice_seconds * SECOND, wait), options, tally, executor)
        if isinstance(paths, Prometheus):
            _fetch(list(inputs), partial(land, no_progress, records), show)
        else:
            land(show, records, inputs, inputs if isinstance(inputs, list) else [])
    if not is_store(root) or (records is None and not load_manifest(root).slices):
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


def _land(
    begin: Callable[[], AbstractContextManager[Transaction]],
    options: ReadOptions,
    tally: Tally,
    executor: Any,
    show: Progress,
    records: pl.DataFrame | None,
    inputs: Iterable[Input],
    expected: list[Input],
) -> None:
    """Add inputs and records in one commit. `expected` lists the inputs, as far as they are known beforehand."""
    with begin() as change:
        before, known, names = change.before, change.table("ledger", ledger.SCHEMA), NodeNames(change)
        entries, headers = ledger.entries_for(known, expected, options), ledger.headers_by_opening(known)
        while True:
            loader = Loader(options, entries, headers, is_alone=len(expected) == 1 and bool(expected[0].path))
            slices = load(names.given_to(inputs), loader, change, executor, show)
            if not names.must_be_longer(loader.hostless):
                break
        tables = names.tables(loader.hosts, loader.hostless)
        tally.add(loader.tally)
        if loader.entries:
            tables["ledger"] = ledger.updated(known, loader.entries)
        if records is not None:
            stored = change.table("jobs", STORED_RECORDS)
            if not (merged := merge_records([stored, records])).equals(stored):
                refuse_shared_node_names(merged)
                tables["jobs"] = merged
                for note in doubts_about(merged, stored):
                    tally.note(note)
        # The first one stays, since finished jobs may have gone by it.
        default_interval = before.default_interval or round(loader.default_interval * SECOND)
        if (tables or slices != before.slices or change.is_outdated) and (slices or records is not None):
            change.commit(replace(before, slices=slices, default_interval=default_interval or None), tables)
    if loader.failure:
        raise loader.failure


def _fetch(stretches: list[Input], land: Callable[[Iterable[Input], list[Input]], None], show: Progress) -> None:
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
