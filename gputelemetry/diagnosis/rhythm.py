"""Find where in time one job waits, and how long its steps are. That takes its samples, not only its row."""

from typing import NamedTuple

import polars as pl

from gputelemetry.core.settings import Settings
from gputelemetry.diagnosis.pauses import PAUSES, find_pauses
from gputelemetry.diagnosis.step_time import Steps, find_steps
from gputelemetry.metrics.groups import with_real_work


class Rhythm(NamedTuple):
    """A job's pauses, and its steps if any show."""

    pauses: pl.DataFrame
    steps: Steps | None = None


def rhythm_of(samples: pl.DataFrame, start: int, settings: Settings, *, is_believed: bool) -> Rhythm:
    """Find the rhythm of a job that began at `start`. Counters that are not believed show none."""
    if samples.is_empty() or not is_believed:
        return Rhythm(PAUSES.to_frame())
    rows = with_real_work(samples, settings)
    pauses = find_pauses(rows, start, settings.used_above)
    return Rhythm(pauses, find_steps(rows, pauses, start))
