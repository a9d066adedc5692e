"""The table of all the jobs of a store or a frame: from the history where that can answer, else from the samples."""

from dataclasses import replace

import polars as pl

from gputelemetry.api.datasets import Dataset, InMemory, Request, jobs_with_samples, pruned_jobs_note, silence_note
from gputelemetry.core.executors import Progress, Workers
from gputelemetry.core.schema import JOB_KEY
from gputelemetry.files.period import Period
from gputelemetry.metrics.user_terms import checked_extra
from gputelemetry.store.history.method import measures_alike, version

_USE_THE_HISTORY = (
    "The history has them under the store's own settings: leave out --recompute, --method, --site and extra."
)


def job_table_of(
    request: Request, period: Period, pool: Workers, show: Progress, recompute: bool, dataset: Dataset
) -> tuple[pl.DataFrame, list[str]]:
    """Also returns the notes."""
    request = replace(request, extra=checked_extra(request.extra, dataset.columns))
    if (
        isinstance(dataset, InMemory)
        or recompute
        or request.extra
        or not measures_alike(dataset.history, request.settings)
    ):
        allocation, notes = jobs_with_samples(dataset, period.overlaps)
        notes += pruned_jobs_note(dataset, period.overlaps, allocation.jobs.height, _USE_THE_HISTORY)
        table, silent = request.job_table(dataset, allocation, pool, show)
        return table, notes + silence_note(silent, table.height)

    from gputelemetry.store.history.read import rows_in

    history, line = dataset.history, dataset.pruned_before
    if history.version == version():
        rows, notes = rows_in(dataset, period), history.misalignments + history.notes
        parts = [request.finished(rows.with_row_index("job"), dataset)]
    else:  # another version made the history, which is then good only where the samples are gone
        allocation, notes = jobs_with_samples(dataset, period.overlaps)
        parts = [request.job_table(dataset, allocation, pool, show)]
        if line is not None:
            rows = rows_in(dataset, period.within(period.since, line))
            parts.append(request.finished(rows.with_row_index("job"), dataset))
    table = pl.concat(table for table, _ in parts).sort("start", *JOB_KEY)
    return table, notes + silence_note(sum(silent for _, silent in parts), table.height)
