"""What there is to say of how the jobs of a store or a trace were found."""

import polars as pl

from gputelemetry.jobs.allocation import Allocation
from gputelemetry.jobs.lost_gpus import lost_note
from gputelemetry.jobs.running import stale_note
from gputelemetry.samples.census import Census

ONE_STORE = "the store has no job records or labels, so all of it is one job (ingest --jobs)."
ONE_FRAME = "the frame has no job_id, so all of it is one job."


def dataset_notes(
    records: pl.DataFrame,
    census: Census,
    allocation: Allocation,
    *,
    if_one_job: str = ONE_STORE,
    has_clock: bool = True,
) -> list[str]:
    """Of an allocation of all jobs."""
    is_one_job = records.is_empty() and census.labels.is_empty() and allocation.jobs.height > 0
    return [
        *[if_one_job] * is_one_job,
        *stale_note(allocation.jobs),
        *lost_note(census.presence, allocation, held_only=False, has_clock=has_clock),
    ]
