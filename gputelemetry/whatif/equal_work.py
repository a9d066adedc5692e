"""Tell whether the counters of two runs contradict that they did equal work."""

from collections.abc import Mapping
from typing import Any

from gputelemetry.core.hardware import model_name
from gputelemetry.core.text import figure

_UNEQUAL_FROM = 1.5  # recomputing activations adds a third to the arithmetic of equal work, and padding a little more
_LEAST_PIPE_MEAN = 0.01  # a pipe that is less busy is read too coarsely for a ratio
_SAME_DURATION_WITHIN = 0.03  # runs that a clock stops differ only by their launch and a last sample
_OTHER_EFFORT_FROM = 1.2  # equal work at equal speed does not differ so much between runs or cards

Row = Mapping[str, Any]


def sign_of_unequal_work(a: Row, b: Row) -> str | None:
    """Say what shows that two jobs, A and B, did unequal work; None if nothing in their rows does."""
    # Tuning changes how fast the arithmetic is done, but hardly how much of it there is.
    if (arithmetic := _arithmetic_ratio(a, b)) and _differs(arithmetic, _UNEQUAL_FROM):
        return f"{_more(arithmetic, 'did')} arithmetic of the other"
    if arithmetic or not (durations := _ratio(a["duration_s"], b["duration_s"])):
        return None
    if _differs(durations, 1 + _SAME_DURATION_WITHIN):
        return None
    for column, effort in (("energy_j", "energy"), ("hours_busy", "busy GPU time")):
        if (ratio := _ratio(a[column], b[column])) and _differs(ratio, _OTHER_EFFORT_FROM):
            return f"both took the same time, as runs do that a clock stops, yet {_more(ratio, 'used')} {effort}"
    return None


def _arithmetic_ratio(a: Row, b: Row) -> float | None:
    """Give B's time in the busiest pipe over A's. Only on one model and one pipe is that a ratio of operations."""
    pipe = a["dominant_pipe"]
    if pipe is None or pipe != b["dominant_pipe"] or model_name(a["gpu_model"]) != model_name(b["gpu_model"]):
        return None
    means = [job.get(f"{pipe}_active_mean") or 0 for job in (a, b)]
    if max(means) < _LEAST_PIPE_MEAN:
        return None
    return _ratio(*(mean * (job["gpu_hours"] or 0) for mean, job in zip(means, (a, b), strict=True)))


def _ratio(a: float | None, b: float | None) -> float | None:
    return b / a if a and b else None


def _differs(ratio: float, factor: float) -> bool:
    return max(ratio, 1 / ratio) >= factor


def _more(ratio: float, verb: str) -> str:
    return f"{'B' if ratio > 1 else 'A'} {verb} {figure(max(ratio, 1 / ratio))} times the"
