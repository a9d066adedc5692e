"""The way from a job's allocated hours down to those at a roof."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gputelemetry.metrics.busy_hours import BUSY_HOURS

_BEFORE_BUSY = {
    "hours_unobserved": "unobserved",
    "hours_unused": "on unused GPUs",
    "hours_startup": "start-up",
    "hours_tail": "idle tail",
    "hours_imbalance": "imbalance",
    "hours_stalled": "stalled",
}
_WHILE_BUSY = {"busy_hours_sms_idle": "SMs idle", "busy_hours_below_roof": "below the roofs"}


class Step(NamedTuple):
    """A loss of `gpu_hours`, or with `is_total`, what is left of them."""

    name: str
    gpu_hours: float
    is_total: bool = False


def steps(job: Mapping[str, Any]) -> list[Step]:
    """Losses too small to show are left out. It ends at `busy` where the counters cannot tell what became of that."""

    def losses(named: Mapping[str, float | None]) -> list[Step]:
        return [Step(name, hours) for name, hours in named.items() if hours and hours >= 0.0005 * job["gpu_hours"]]

    found = [
        Step("allocated", job["gpu_hours"], is_total=True),
        *losses({name: job[column] for column, name in _BEFORE_BUSY.items()}),
        Step("busy", job["hours_busy"], is_total=True),
        *losses({name: job[column] for column, name in _WHILE_BUSY.items()}),
    ]
    if (at_roof := job["busy_hours_at_roof"]) is None:
        return found
    untold = job["hours_busy"] - sum(job[column] or 0 for column in BUSY_HOURS)
    return [*found, *losses({"SMs idle or below the roofs": untold}), Step("at a roof", at_roof, is_total=True)]
