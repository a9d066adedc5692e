"""`power_cap`: what a cap would cost and save, for one job or for a store."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import partial
from numbers import Real
from typing import Any, Unpack

import polars as pl

from gputelemetry.allocation.holdings import Allocation
from gputelemetry.api.analysis import characterize, classify, store_origin
from gputelemetry.api.profile import JobProfile
from gputelemetry.api.settings import settings_for
from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.errors import TelemetryError, quoted, warn
from gputelemetry.core.executors import Progress, no_progress, workers
from gputelemetry.core.progress import progress_bar
from gputelemetry.core.schema import JOB_KEY
from gputelemetry.datasets.dataset import Dataset
from gputelemetry.datasets.job_table import pruned_jobs_note
from gputelemetry.engine.job_pass import compute
from gputelemetry.files.period import Period
from gputelemetry.metrics.power_cap import FITTED, Response, plan_caps
from gputelemetry.readers.options import ReadKeywords, ReadOptions, shows_read_options
from gputelemetry.store.state.manifest import is_store
from gputelemetry.whatif.power_cap import by_cap, doubts, totals, usable, with_cards

_MOST_CAPS, _MOST_WATTS = 50, 10_000


@shows_read_options()
def power_cap(
    source: Any,
    caps_w: float | Iterable[float],
    *,
    limit_w: float | None = None,
    job: str | int | None = None,
    attempt: int | None = None,
    since: datetime | str | None = None,
    until: datetime | str | None = None,
    **keywords: Unpack[ReadKeywords],
) -> pl.DataFrame:
    """Forecast what capping each GPU's power would do, from the power samples of a run without that cap.

    Where the cap binds, the mean error on real runs was 2.6% in time and 3.3% in energy on an A100, and 5.7% and 5.7%
    on an H100. A `TelemetryWarning` tells of a cap deeper than those tested, a run that was itself capped, or another
    model of GPU.

    Args:
        source: A job's files, a frame of its samples or its `JobProfile`; or a store.
        caps_w: The caps, in watts for each GPU.
        limit_w: The cards' default power limit. Without it, that is taken from their model or their samples.
        job: Which job, where `source` holds several. Without it, a store is taken whole.
        attempt: Which run of a requeued job, from 1.
        since: Of a whole store, leave out the jobs that had ended by then.
        until: Of a whole store, leave out the jobs that started then or later.
        **keywords: The reading options.

    Returns:
        A row for each cap, with `cap_w`, `time_ratio` and `energy_ratio`: capped over uncapped. A whole store also has
        `jobs`; `energy_kwh` and `gpu_hours` under the cap; `saved_kwh` and `added_gpu_hours`; and all these `by_class`.

    >>> run = pl.DataFrame({"time": range(60), "gpu_model": "A100-SXM4-40GB", "power_w": 360})
    >>> gt.power_cap(run, caps_w=[250, 400]).with_columns(pl.all().round(2)).rows()
    [(250.0, 1.15, 0.8), (400.0, 1.0, 1.0)]
    """
    check_arguments(power_cap, locals())
    ReadOptions.given_to(power_cap, keywords)
    caps = _checked_caps(caps_w)
    limit_w = None if limit_w is None else _watts(limit_w, "the limit")
    is_whole_store = is_store(source) and job is None and attempt is None
    if is_whole_store:
        table = characterize(source, since=since, until=until, findings=False, **keywords)
        if table.is_empty():
            raise TelemetryError("there are no jobs to forecast for.", "Check the store, and --since and --until.")
        period = Period.of(since, until, keywords.get("tz") or settings_for(source, None, None).tz)
        with progress_bar(None) as show:
            jobs = store_origin(source).read(partial(_for_store, period, table, caps, limit_w, show))
    elif since is not None or until is not None:
        raise TelemetryError("--since and --until choose among the jobs of a whole store.", "Leave them out.")
    else:
        one = source if isinstance(source, JobProfile) else classify(source, job=job, attempt=attempt, **keywords)
        jobs = one._ask(lambda found: forecast(found.dataset, found.allocation(), one.to_frame(), caps, limit_w))
    jobs, notes = usable(jobs)
    for note in notes + doubts(jobs, caps):
        warn(note)
    rows = by_cap(jobs, caps)
    return totals(rows) if is_whole_store else rows.select("cap_w", "time_ratio", "energy_ratio")


def _for_store(
    period: Period, table: pl.DataFrame, caps_w: Sequence[float], limit_w: float | None, show: Progress, store: Dataset
) -> pl.DataFrame:
    allocation = store.allocation(period)
    for note in pruned_jobs_note(store, period, allocation.jobs.height, "Choose a later --since."):
        warn(note)
    table = table.join(allocation.jobs, on=[*JOB_KEY, "start"], how="semi", nulls_equal=True)
    return forecast(store, allocation, table, caps_w, limit_w, show=show)


def forecast(
    dataset: Dataset,
    allocation: Allocation,
    table: pl.DataFrame,
    caps_w: Sequence[float],
    limit_w: float | None,
    *,
    response: Response = FITTED,
    show: Progress = no_progress,
) -> pl.DataFrame:
    """Add what `plan_caps` gives to the rows of a job table. The allocation has those jobs, and maybe others."""
    # Ids are used again, so the start tells runs apart. Only a trace without clock times has none.
    run = [*JOB_KEY] if table["start"].has_nulls() else [*JOB_KEY, "start"]
    table = with_cards(
        table.select(*run, "gpu_model", "hbm_capacity_mib", "attribution", "bound", "gpu_hours", "energy_j")
    )
    parts = []
    with workers(None) as pool:
        for (assumed_w,), jobs in table.partition_by("assumed_limit_w", as_dict=True).items():
            plan = plan_caps(caps_w, limit_w, assumed_w, response)
            alike = allocation.only(pl.struct(run).is_in(jobs.select(run).to_struct().implode()))
            found = compute(dataset.samples, alike, plan, pool, show).select(*run, *plan.formulas.stage_of)
            parts.append(jobs.join(found, on=run, how="left", nulls_equal=True))
    return pl.concat(parts)


def _checked_caps(given: Any) -> list[float]:
    caps = list(dict.fromkeys(_watts(cap, "a cap") for cap in (given if isinstance(given, Iterable) else [given])))
    if not 1 <= len(caps) <= _MOST_CAPS:
        raise TelemetryError(f"there are {len(caps):,} caps.", f"Give 1 to {_MOST_CAPS}, as in --cap 250 300.")
    return caps


def _watts(given: Any, what: str) -> float:
    if not (isinstance(given, Real) and 1 <= float(given) <= _MOST_WATTS):
        raise TelemetryError(f"{what} is {quoted(given)}.", f"Give watts for each GPU, from 1 to {_MOST_WATTS:,}.")
    return float(given)
