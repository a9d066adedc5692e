"""The table of the GPUs' health, for a terminal."""

import polars as pl

from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure, percent
from gputelemetry.diagnosis.wording import counted as number_of
from gputelemetry.diagnosis.wording import only_if, sentences
from gputelemetry.diagnosis.wording import percent as share
from gputelemetry.metrics.definitions import whole
from gputelemetry.report.terminal import Shown, in_columns, spelled

_WIDTH, _MOST_OTHERS = 110, 20
col = pl.col
GPU_HEALTH = pl.Schema(
    {
        "gpu": pl.String(),
        "suspect": pl.Boolean(),
        "reason": pl.String(),
        "cost_gpu_hours": pl.Float64(),
        "gpu_model": pl.String(),
        **dict.fromkeys(
            (
                *("loaded_hours", "power_w", "clock_mhz", "clock_ratio", "temp_c", "temp_excess_c", "score"),
                *("slowed_share", "capped_share"),
            ),
            pl.Float64(),
        ),
        **dict.fromkeys(("jobs_held_up", "users_held_up", "jobs_with_faulty_counters", "jobs"), pl.UInt32()),
        "findings": pl.String(),
        "example_job": pl.String(),
    }
)
_OF_SUSPECTS = ("gpu", "jobs", "findings", "example_job", "reason", "cost_gpu_hours", "jobs_held_up", "users_held_up")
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


def with_reasons(health: pl.DataFrame) -> pl.DataFrame:
    """Give the public table of GPUs, with a `reason` in place of the signs that `fleet` found."""
    worded = health.with_columns(reason=_reason().replace("", None))
    return worded.select(col(name).cast(dtype) for name, dtype in GPU_HEALTH.items())


def suspects_with_reasons(suspects: pl.DataFrame) -> pl.DataFrame:
    return with_reasons(suspects).select(_OF_SUSPECTS)


def _reason() -> pl.Expr:
    """Word what speaks against a GPU. The text is empty for one that is not suspect."""
    users = pl.when(col("users_held_up") > 0).then(pl.format(" of {}", number_of("users_held_up", "user")))
    texts = {
        "Under load its clock was {} MHz, {} below that of like GPUs.": (
            col("is_slow"),
            whole(col("clock_mhz")),
            share(1 - col("clock_ratio")),
        ),
        "It ran at {} °C, {} °C above like GPUs at the same power.": (
            col("is_hot"),
            whole(col("temp_c")),
            whole(col("temp_excess_c")),
        ),
        "Heat or a hardware fault held its clocks down {} of the time.": (
            col("is_throttled"),
            share(col("slowed_share")),
        ),
        "The others waited for it in {} of its jobs on several GPUs.": (
            col("is_straggler") & ~col("is_slow"),
            share(col("straggling_share")),
        ),
        "It held up {}{}{}.": (
            col("has_held_up"),
            number_of("jobs_held_up", "job"),
            users.fill_null(""),
            only_if(col("is_named_slow") & ~col("is_slow"), ", at a lower clock than their other GPUs").fill_null(""),
        ),
        "Its counters were faulty in {}, for {} of its time in jobs.": (
            col("is_misread"),
            number_of("jobs_with_faulty_counters", "job"),
            share(col("faulty_share")),
        ),
        "Findings name it in {}.": (
            col("is_named"),
            number_of("jobs", "job"),
        ),
    }
    return sentences(*(pl.when(applies).then(pl.format(text, *figures)) for text, (applies, *figures) in texts.items()))


def health_as_text(health: pl.DataFrame) -> str:
    """Word the GPUs' health: every suspect with its reason, and the figures of those and of the next few GPUs."""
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
