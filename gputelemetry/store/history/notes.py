"""What there is to say with every job table of a store. Each commit works it out, for the latest records."""

from gputelemetry.allocation.alignment import misalignments
from gputelemetry.allocation.lookup import recorded_jobs
from gputelemetry.allocation.lost_gpus import fallen_silent, lost_note
from gputelemetry.files.period import Period
from gputelemetry.store.history.allocated import allocation_during, is_one_job
from gputelemetry.store.state.method import version
from gputelemetry.store.state.records import read_weeks
from gputelemetry.store.state.snapshot import Snapshot

_ONE_JOB = "the store has no job records or labels, so all of it is one job (ingest --jobs)."


def notes_of(store: Snapshot) -> tuple[list[str], list[str]]:
    """Give what `worked_out` does, from the history if this version made that."""
    history = store.history
    return (history.misalignments, history.notes) if history.version == version() else worked_out(store)


def worked_out(store: Snapshot) -> tuple[list[str], list[str]]:
    """Say what does not line up between records and samples; and, apart from that, all else."""
    if not store.manifest.slices:
        return [], [_ONE_JOB] if store.pruned_before is not None and is_one_job(store) else []
    census = store.census_for(runs := store.latest_runs())
    notes = [_ONE_JOB] if is_one_job(store) else []
    if fallen_silent(census.presence).height:
        allocation = recorded_jobs(runs, census) if store.has_records else allocation_during(store, Period())
        notes += lost_note(census.presence, allocation, held_only=False, has_clock=True)
    # Without a single run, there may still be the entries of a GPU log.
    records = runs if store.has_records else read_weeks(store.root, store.manifest.records)
    return misalignments(records, census.during(Period(store.latest_period.since))), notes
