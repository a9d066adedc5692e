"""The table of the GPUs' health, for a terminal."""

import polars as pl

from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure, percent
from gputelemetry.report.terminal import Shown, in_columns, spelled

_WIDTH, _MOST_OTHERS = 110, 20
_SHOWN: Shown = {
    "gpu": ("GPU", str),
    "suspect": ("suspect", lambda suspect: "yes" if suspect else "no"),
    "cost_gpu_hours": ("GPU-h lost", figure),
    "clock_mhz": ("MHz", "{:.0f}".format),
    "clock_ratio": ("vs like", lambda ratio: f"{ratio - 1:+z.1%}"),
    "temp_c": ("°C", "{:.0f}".format),
    "temp_excess_c": ("vs like", "{:+z.0f}".format),
    "power_w": ("W", "{:.0f}".format),
    "slowed_share": ("throttled", percent),
    "jobs_held_up": ("jobs held up", str),
    "users_held_up": ("users", str),
}


def health_as_text(health: pl.DataFrame) -> str:
    """Every suspect with its reason, and the figures of those and of the GPUs that come next."""
    suspects = health.filter("suspect")
    shown = health.head(suspects.height + _MOST_OTHERS)
    verb = "are" if suspects.height > 1 else "is"
    parts = [
        f"{suspects.height or 'None'} of {counted(health.height, 'GPU')} {verb} suspect.",
        in_columns(suspects.select("gpu", "reason").rows(), indent=2, width=_WIDTH),
        in_columns(spelled(shown, _SHOWN)),
        "Clock, temperature and power are means under load. Like GPUs are those of the same model at the same power.",
    ]
    if shown.height < health.height:
        parts[-1] += f"\nFor the other {health.height - shown.height:,} GPUs, add --json or -o FILE."
    return "\n\n".join(filter(None, parts))
