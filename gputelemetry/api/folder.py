"""The job table of a folder that has a trace for each job."""

from functools import partial
from itertools import chain

import polars as pl

from gputelemetry.api.datasets import InMemory, Request, silence_note, with_sampling
from gputelemetry.core.errors import NoSamplesError, TelemetryError
from gputelemetry.core.executors import Progress, Workers, workers
from gputelemetry.core.tally import Tally
from gputelemetry.files.paths import PathLike
from gputelemetry.jobs.lookup import one_job
from gputelemetry.jobs.records import faults, records_given
from gputelemetry.jobs.side_files import apart_from_side_files
from gputelemetry.readers.inputs import Input, find_inputs
from gputelemetry.readers.options import ReadOptions
from gputelemetry.readers.trace import no_samples, read_trace

_Row = tuple[pl.DataFrame, int]  # as `Request.job_table` gives it for one job


def characterize_folder(
    folder: PathLike, options: ReadOptions, request: Request, pool: Workers, show: Progress
) -> tuple[pl.DataFrame, list[str]]:
    """Each file is a job, except that files with the same job label or side file are one. Also returns the notes."""
    files, tally = list(apart_from_side_files(find_inputs(folder))[0]), Tally()
    rows: dict[str, list[_Row]] = {}
    parts: dict[str, list[Input]] = {}
    tasks = (partial(_rows_of, [item.absolute()], options, request) for item in files)
    for count, (item, (own_rows, own_tally)) in enumerate(zip(files, pool.in_order(tasks), strict=True), 1):
        tally.add(own_tally)
        if own_rows:
            rows[job_id := own_rows[0][0]["job_id"][0]] = own_rows
            parts.setdefault(job_id, []).append(item)
        show("Characterizing", count, len(files))
    if not rows:
        raise TelemetryError(f"this is not a store, and {no_samples(tally).cause}", "Check the path.", folder)
    for job_id, items in parts.items():
        if len(items) > 1:
            rows[job_id] = _rows_of(items, options, request)[0]
    table, silent = zip(*chain(*rows.values()), strict=True)
    return pl.concat(table, rechunk=True), tally.notes + faults(tally) + silence_note(sum(silent), len(table))


def _rows_of(items: list[Input], options: ReadOptions, request: Request) -> tuple[list[_Row], Tally]:
    """A row for each run of the job in these files. Only a side file can tell of more than one."""
    tally = Tally()
    try:
        trace = read_trace(items, options, tally)
    except NoSamplesError:
        if not items[0].in_folder:
            raise
        return [], tally
    records = records_given(None, apart_from_side_files(items)[1], options.tz, None, tally)
    runs = [] if records is None else records.select("job_id", "attempt").rows()
    data = InMemory(trace, records)
    with workers(None, most_threads=1) as pool:
        return [
            request.job_table(data, with_sampling(data, one_job(data, *run)), pool) for run in runs or [(None, None)]
        ], tally
