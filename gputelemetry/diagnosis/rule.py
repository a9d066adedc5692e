"""The form in which a finding is declared, and the GPU-hours that a job's findings put at stake."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

Limits = Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A rule declares one finding. Its conditions and sentences are polars expressions over a job's row.

    `about` is "job" for advice to the user, "hardware" for the centre, and "data" for faults of the telemetry.
    `summary` completes "The job ...". `applies` is given the `limits`, after a site has changed them. The finding is
    not reported where a rule named in `unless` applies, since that one says more or claims the same hours.

    `where` names a column that lists the GPUs concerned, `since` is when the trouble began, and `gpu_hours` is what it
    cost.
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
    """Sum the GPU-hours of a job's findings about the "job", the "hardware" or the "data", up to all that it held."""
    finding = pl.element().struct
    hours = pl.col("finding_details").list.eval(finding["gpu_hours"].filter(finding["about"].is_in(about)))
    return pl.min_horizontal(hours.list.sum(), "gpu_hours")


def recoverable(hours: pl.Expr) -> pl.Expr:
    """Make `recoverable_gpu_hours` of the `hours` at stake: null, not 0, for a job of which nothing was observed."""
    is_known = (hours > 0) | (pl.col("hours_unobserved") < pl.col("gpu_hours"))
    return pl.when(is_known).then(hours).alias("recoverable_gpu_hours")
