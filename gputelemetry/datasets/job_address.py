"""Find one job's row, samples and picture, in a trace or in a store, which may have pruned the samples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import polars as pl

from gputelemetry.allocation.holdings import Allocation
from gputelemetry.allocation.lookup import one_job
from gputelemetry.allocation.narrowing import Part
from gputelemetry.core.errors import TelemetryError, quoted, warn
from gputelemetry.core.executors import workers
from gputelemetry.core.schema import JOB_KEY, as_datetime
from gputelemetry.core.settings import Settings
from gputelemetry.core.text import shown_time
from gputelemetry.datasets.dataset import Dataset, InMemory, TableSpec, job_notes, on_dataset, samples_of_one
from gputelemetry.engine.job_pass import held_samples
from gputelemetry.files.period import Period
from gputelemetry.plot.picture import Picture, coarse_picture, picture_of
from gputelemetry.store.state.method import is_current, measures_alike

T = TypeVar("T")
_WHAT_IS_LEFT = (
    "Its verdict and a coarse page are kept: classify it by its own id, without --from, --to, --only-gpus, --by,"
    " --method and --site."
)


@dataclass(frozen=True)
class JobAddress:
    """Where a job is. A store may have moved on since it was classified, so each read looks it up again."""

    source: InMemory | Path
    job: str | int | None
    attempt: int | None
    part: Part

    def read(self, read: Callable[[Dataset, Allocation], T], *, may_be_cut: bool = False) -> T:
        """Read the job's samples. If some were pruned, that is an error; or a warning, if they `may_be_cut`."""
        return on_dataset(self.source, lambda data: read(data, self._sampled(data, *self._find(data), may_be_cut)))

    def samples(self, settings: Settings) -> pl.DataFrame:
        return self.read(partial(samples_of_one, settings), may_be_cut=True)

    def row(self, request: TableSpec, dataset: Dataset) -> tuple[pl.DataFrame, int, list[str]]:
        """As `TableSpec.job_table` gives it, and the notes."""
        job, allocation = self._find(dataset)
        is_pruned = _began_in_pruned_time(job, dataset)
        notes = [] if allocation is None or is_pruned else job_notes(dataset, allocation)
        if not isinstance(dataset, InMemory) and self.part.is_whole:
            from gputelemetry.store.history.read import row_of_run

            history = dataset.history
            if is_current(history, request.settings) or (is_pruned and measures_alike(history, request.settings)):
                row = job if allocation is None else row_of_run(dataset, job)
                if row.height:  # the history has none for the parts of a heterogeneous job taken together
                    return *request.finished(row.with_row_index("job"), dataset), notes
        with workers(None) as pool:
            return *request.job_table(dataset, self._sampled(dataset, job, allocation), pool), notes

    def picture(self, row: pl.DataFrame, settings: Settings, dataset: Dataset) -> Picture:
        if not isinstance(dataset, InMemory) and _began_in_pruned_time(row, dataset):
            from gputelemetry.store.history.hours import scan_hours

            hours = scan_hours(dataset, Period(*_span(row)))
            own = hours.join(row.lazy(), on=JOB_KEY.names(), how="semi", nulls_equal=True)
            return coarse_picture(own.collect(), *_span(row))
        allocation = self._sampled(dataset, *self._find(dataset)).closed(dataset.default_interval)
        interval, gpu_time = allocation.jobs.select("spacing", "gpu_time").row(0)
        frames = held_samples(dataset.samples, allocation, dataset.columns, settings)
        return picture_of(frames, *_span(allocation.jobs), interval, gpu_time / interval, settings)

    def _find(self, dataset: Dataset) -> tuple[pl.DataFrame, Allocation | None]:
        """The job's facts and its allocation; or its row and None, if nothing else is left of it."""
        try:
            allocation = one_job(dataset, self.job, self.attempt)
        except TelemetryError:
            if isinstance(dataset, InMemory) or self.job is None or self.attempt not in (None, 1):
                raise
            from gputelemetry.store.history.read import row_of_pruned_label

            if (row := row_of_pruned_label(dataset, str(self.job).strip())) is None:
                raise
            return row, None
        return allocation.jobs, allocation

    def _sampled(
        self, dataset: Dataset, job: pl.DataFrame, allocation: Allocation | None, may_be_cut: bool = False
    ) -> Allocation:
        line, its_samples = dataset.pruned_before or 0, f"the samples of job {quoted(job['job_id'][0])}"
        if allocation is None or (line and _span(job)[1] <= line):
            raise TelemetryError(f"{its_samples} were pruned.", _WHAT_IS_LEFT)
        allocation = self.part.of(allocation, dataset.default_interval)
        if _began_in_pruned_time(allocation.jobs, dataset):
            cause = f"{its_samples} from before {shown_time(line)} were pruned."
            if not may_be_cut:
                rest = f"Or look at the rest: --from {as_datetime(line).isoformat()}"
                raise TelemetryError(cause, f"{_WHAT_IS_LEFT} {rest}")
            warn(cause)
        return allocation


def _span(job: pl.DataFrame) -> tuple[int, int]:
    return job.select(pl.col("start", "end").cast(pl.Int64)).row(0)


def _began_in_pruned_time(job: pl.DataFrame, dataset: Dataset) -> bool:
    return dataset.pruned_before is not None and _span(job)[0] < dataset.pruned_before
