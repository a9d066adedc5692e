"""A finding, as data. Its conditions and its words are polars expressions over a job's row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

Limits = Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class Rule:
    """`about` is "job" for advice to the user, "hardware" for the centre, and "data" for faults of the telemetry.

    `applies` gets the `limits`, after a site has changed them. `summary` completes "The job ...". It gives way to the
    rules that it names in `unless`, which say more, or claim the same hours.
    """

    id: str
    about: Literal["job", "hardware", "data"] = "job"
    summary: str
    limits: Limits = field(default_factory=dict)
    applies: Callable[[Limits], pl.Expr]
    unless: tuple[str, ...] = ()
    evidence: pl.Expr
    advice: pl.Expr | str
    where: str | None = None
    since: pl.Expr | None = None
    gpu_hours: pl.Expr | None = None


def at_stake(*about: str) -> pl.Expr:
    """The GPU-hours in a job's findings about the "job", the "hardware" or the "data"."""
    finding = pl.element().struct
    hours = pl.col("finding_details").list.eval(finding["gpu_hours"].filter(finding["about"].is_in(about)))
    return pl.min_horizontal(hours.list.sum(), "gpu_hours")


def recoverable(hours: pl.Expr) -> pl.Expr:
    """The `hours` at stake in a job; or null, if there are none only because nothing of it was observed."""
    is_known = (hours > 0) | (pl.col("hours_unobserved") < pl.col("gpu_hours"))
    return pl.when(is_known).then(hours).alias("recoverable_gpu_hours")
