"""The job table of a folder that has a trace for each job."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import partial

import polars as pl

from gputelemetry.allocation.lookup import one_job
from gputelemetry.core.errors import NoSamplesError, TelemetryError
from gputelemetry.core.executors import Progress, Workers, workers
from gputelemetry.core.tally import Tally
from gputelemetry.datasets.job_rows import TableSpec, count_silent, finished, measured, silence_note
from gputelemetry.datasets.trace import TraceDataset
from gputelemetry.datasets.trace_batch import kind_of, rows_of_traces
from gputelemetry.files.paths import PathLike
from gputelemetry.readers.inputs import Input, bundled, find_inputs
from gputelemetry.readers.options import ReadOptions
from gputelemetry.readers.trace import Trace, no_samples, read_trace
from gputelemetry.records.load import apart_from_side_files, faults, records_given, side_files_beside
from gputelemetry.samples.trace_slices import PART_ROWS

_JOBS_PER_TASK = 500
_BYTES_PER_TASK = 64 * 2**20
_Files = dict[int, list[Input]]  # of each job, by the number of its first file


def characterize_folder(
    folder: PathLike, options: ReadOptions, spec: TableSpec, pool: Workers, show: Progress
) -> tuple[pl.DataFrame, list[str]]:
    """Make a folder's job table, and its notes. Each file is a job, but files with one label or side file are one."""
    files, tally = list(apart_from_side_files(find_inputs(folder))[0]), Tally()

    def rows_of(jobs: _Files, tally: Tally) -> Iterator[pl.DataFrame]:
        bundles = bundled(jobs, lambda number: sum(item.size for item in jobs[number]), _BYTES_PER_TASK, _JOBS_PER_TASK)
        tasks = (partial(_rows_of, {number: jobs[number] for number in some}, options, spec) for some in bundles)
        for some, (tables, own_tally) in zip(bundles, pool.in_order(tasks), strict=True):
            tally.add(own_tally)
            yield from tables
            show("Characterizing", some[-1] + 1, len(files))

    if not (tables := list(rows_of({number: [item.absolute()] for number, item in enumerate(files)}, tally))):
        raise TelemetryError(f"this is not a store, and {no_samples(tally).cause}", "Check the path.", folder)
    table = pl.concat(tables).sort("file", maintain_order=True)
    by_job = table.unique("file", keep="first", maintain_order=True).group_by("job_id").agg("file")["file"]
    in_parts = by_job.filter(by_job.list.len() > 1).sort().to_list()
    wholes = rows_of({numbers[0]: [files[number].absolute() for number in numbers] for numbers in in_parts}, Tally())
    others = table.filter(~pl.col("file").is_in([number for numbers in in_parts for number in numbers]))
    table = pl.concat([others, *wholes]).sort("file", maintain_order=True)
    notes = tally.notes + faults(tally) + silence_note(int(table["is_silent"].sum()), table.height)
    return table.drop("file", "is_silent"), notes


def _rows_of(jobs: _Files, options: ReadOptions, spec: TableSpec) -> tuple[list[pl.DataFrame], Tally]:
    """Make some jobs' rows, as a worker's task.

    They come in any order, with the number of their `file`, and `is_silent`.
    """
    tables, tally = list[pl.DataFrame](), Tally()
    waiting: dict[Hashable, dict[int, Trace]] = defaultdict(dict)
    waiting_rows = 0

    def together() -> Iterator[pl.DataFrame]:
        while waiting:
            traces = waiting.popitem()[1]
            rows = rows_of_traces(list(traces.values()), spec, pool)
            yield rows.with_columns(file=pl.Series(list(traces), dtype=pl.Int32), is_silent=False)

    with workers(None, most_threads=1) as pool:
        for number, items in jobs.items():
            try:
                trace = read_trace(items, options, own := Tally(), may_spill=True)
            except NoSamplesError:
                if not items[0].in_folder:
                    raise
            else:
                records = records_given(None, side_files_beside(items), options.tz, None, own)
                if records is None and (kind := kind_of(trace)):
                    waiting[kind][number] = trace
                    waiting_rows += trace.samples.height
                else:
                    tables += _alone(TraceDataset(trace, records), records, number, spec, pool)
            tally.add(own)
            if waiting_rows > PART_ROWS:
                tables += together()
                waiting_rows = 0
        tables += together()
    return tables, tally


def _alone(
    data: TraceDataset, records: pl.DataFrame | None, file: int, spec: TableSpec, pool: Workers
) -> Iterator[pl.DataFrame]:
    """Give a row for each run of a trace's job. Only a side file can tell of more than one."""
    runs = [] if records is None else records.select("job_id", "attempt").rows()
    for run in runs or [(None, None)]:
        row = measured(data, one_job(data, *run), spec, pool)
        yield finished(row, data, spec).with_columns(file=pl.lit(file, pl.Int32), is_silent=count_silent(row) > 0)
