"""Work out who held which GPU in one period of a store, from the records and labels that bear on it."""

from dataclasses import replace

import polars as pl

from gputelemetry.allocation.holdings import Allocation
from gputelemetry.allocation.lookup import all_jobs, needs_labels, recorded_jobs
from gputelemetry.allocation.open_jobs import MAY_RUN_UNTIL
from gputelemetry.core.schema import FOREVER, conform
from gputelemetry.files.period import Period
from gputelemetry.records.fields import STORED_RECORDS
from gputelemetry.samples.census import Census
from gputelemetry.samples.labels import LABELS
from gputelemetry.store.history import footprints
from gputelemetry.store.state import job_rows
from gputelemetry.store.state.days import END, START
from gputelemetry.store.state.snapshot import Snapshot

# Where a run ends, as far as is known before it is allocated.
LIKELY_END = pl.when(pl.col("reach") < FOREVER).then("reach").otherwise(MAY_RUN_UNTIL)


def allocation_during(store: Snapshot, period: Period, *, with_pruned_labels: bool = False) -> Allocation:
    """Allocate at least the jobs that touch a period. The others are there only for the sake of those.

    A prune lets go of old labels. `with_pruned_labels` takes the GPUs that the history has for each job in their place.
    """
    if not store.has_records:
        allocation = all_jobs(store.name, STORED_RECORDS.to_frame(), census := store.census(labels=True))
        return allocation if census.labels.height or is_one_job(store) else allocation.only(pl.lit(False))
    runs = store.runs_during(period)
    # Nothing is held on a node without samples, so the neighbours of a job there are of no account.
    nodes = store.census(labels=False).gpus["node"].unique()
    is_monitored = pl.col("hosts").list.eval(pl.element().is_in(nodes.implode())).list.any().fill_null(True)
    first, last = runs.filter(is_monitored).select(START.min(), LIKELY_END.max()).row(0)
    around = period if first is None else Period(min(period.since, first), max(period.until, last))
    while True:
        runs = runs if around == period else store.runs_during(around)
        census = store.census_for(runs)
        if with_pruned_labels and needs_labels(runs, census):
            census = _with_pruned_labels(store, census, around)
        allocation = recorded_jobs(runs.drop("reach"), census)
        # A job without an end lasts until another takes its GPUs, which can be later than was thought.
        last = allocation.jobs.filter("is_open", START <= period.until).select(END.max()).item()
        if last is None or last <= around.until:
            return allocation
        around = replace(around, until=min(last, around.until + 2 * (around.until - around.since + 1)))


def is_one_job(store: Snapshot) -> bool:
    """Tell whether a store has neither records nor labels, and never had labels that a prune has let go of."""
    if store.has_records or store.census(labels=True).labels.height:
        return False
    if store.pruned_before is None:
        return True
    first_days = sorted(store.history.all_jobs, key=lambda day: day.start)[:1]
    return all(job_rows.read_columns(store.root, first_days, "job_id")["job_id"] == store.name)


def _with_pruned_labels(store: Snapshot, census: Census, period: Period) -> Census:
    forgotten = period.within(period.since, min(period.until, store.history.needed_from or -FOREVER))
    first = pl.col("first")
    labels = footprints.of_all_jobs(store, forgotten).with_columns(
        last=pl.col("end") - 1, before=first, per_gpu_since=pl.when(census.gpus["has_own_labels"].any()).then(first)
    )
    return replace(census, labels=pl.concat([conform(labels, LABELS), census.labels]))
