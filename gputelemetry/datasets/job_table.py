"""The table of all the jobs of a store or a frame: from the history where that can answer, else from the samples."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from gputelemetry.allocation.open_jobs import stale_note
from gputelemetry.core.errors import quoted
from gputelemetry.core.executors import Progress, Workers
from gputelemetry.core.schema import JOB_KEY
from gputelemetry.core.settings import measuring_method
from gputelemetry.core.tally import counted
from gputelemetry.datasets.dataset import (
    Dataset,
    InMemory,
    TableSpec,
    jobs_with_samples,
    pruned_jobs_note,
    silence_note,
)
from gputelemetry.files.period import Period
from gputelemetry.metrics.user_terms import checked_extra
from gputelemetry.store.state.method import is_current

_USE_THE_HISTORY = "The history has them: leave out --recompute and extra."


class JobTable:
    """The jobs that ran in a period. `parts` gives their rows in order; after that, `jobs` and `notes` are known."""

    def __init__(self, request: TableSpec, period: Period, dataset: Dataset, *, recompute: bool) -> None:
        self._request = replace(request, extra=checked_extra(request.extra, dataset.columns))
        self._period, self._dataset, self._recompute = period, dataset, recompute
        self.jobs = self._silent = 0
        self._notes: list[str] = []
        self._stale: list[pl.DataFrame] = []
        self._methods = Counter[str]()

    def parts(self, pool: Workers, show: Progress) -> Iterator[pl.DataFrame]:
        for table, silent in self._parts(pool, show):
            self.jobs, self._silent = self.jobs + table.height, self._silent + silent
            self._methods.update(dict(table["method"].value_counts().iter_rows()))
            yield table.sort("start", *JOB_KEY)

    def notes(self) -> list[str]:
        own = measuring_method(self._request.settings)
        others = [
            f"{counted(count, 'job')} had been measured by the method {quoted(method, 200)} when their samples were"
            f" pruned, and not by {quoted(own, 200)}. The column `method` tells them apart."
            for method, count in self._methods.items()
            if method != own
        ]
        stale = stale_note(pl.concat(self._stale)) if self._stale else []
        return self._notes + stale + others + silence_note(self._silent, self.jobs)

    def _parts(self, pool: Workers, show: Progress) -> Iterator[tuple[pl.DataFrame, int]]:
        request, period, dataset = self._request, self._period, self._dataset
        if isinstance(dataset, InMemory) or self._recompute or request.extra:
            allocation, self._notes = jobs_with_samples(dataset, period)
            self._notes += pruned_jobs_note(dataset, period, allocation.jobs.height, _USE_THE_HISTORY)
            yield request.job_table(dataset, allocation, pool, show)
            return

        from gputelemetry.store.history.read import rows_in

        if is_current(dataset.history, request.settings):
            self._notes = dataset.history.misalignments + dataset.history.notes
            yield from map(self._finished, rows_in(dataset, period, until=period.until))
            return
        # Other settings or another version made the history, which is then good only where the samples are gone.
        if (line := dataset.pruned_before) is not None:
            yield from map(self._finished, rows_in(dataset, period, until=line))
        allocation, self._notes = jobs_with_samples(dataset, period)
        yield request.job_table(dataset, allocation, pool, show)

    def _finished(self, rows: pl.DataFrame) -> tuple[pl.DataFrame, int]:
        self._stale.append(rows.filter("is_stale").sort("start", *JOB_KEY).select("job_id", "is_stale"))
        return self._request.finished(rows.with_row_index("job"), self._dataset)


def job_table_of(
    request: TableSpec, period: Period, pool: Workers, show: Progress, recompute: bool, dataset: Dataset
) -> tuple[pl.DataFrame, list[str]]:
    """Make the whole table, and the notes that go with it."""
    table = JobTable(request, period, dataset, recompute=recompute)
    return pl.concat(table.parts(pool, show)), table.notes()
