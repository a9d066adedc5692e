"""Which GPUs there were when, how often they were sampled, what they were called, and their job labels.

All of this must be known before any slice is reduced. A census is taken of each slice as it is written, and
the censuses of consecutive slices merge into the census of the whole.
Only `steady` depends on the cuts, and no result does.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import polars as pl

from gputelemetry.core.arrays import run_starts
from gputelemetry.core.schema import DIRECT_ACTIVITY, KEYS, SECOND, conform
from gputelemetry.samples import hardware
from gputelemetry.samples.align import aligned
from gputelemetry.samples.consolidate import series_starts
from gputelemetry.samples.hardware import GPU, SPAN
from gputelemetry.samples.labels import DEVICES, LABELS, kinds_of, labels_of, merged_labels
from gputelemetry.samples.rates import STEADY, joined_steady, steady_spans

# The columns of samples that a census is taken from.
COLUMNS = (*KEYS, *hardware.COLUMNS, *DEVICES, "job_id")
WORK_STEP = 300 * SECOND
_WORKS_ABOVE = 0.05

# A stored census that lacks any of these tables or columns is taken again.
SCHEMAS: dict[str, pl.Schema] = {
    "gpus": pl.Schema(
        {
            **GPU,
            **SPAN,
            "has_own_labels": pl.Boolean(),  # whether any of its labels has a `per_gpu_since`
            "leading_kinds": pl.UInt8(),  # of its rows before its first label, which can end an earlier slice's span
        }
    ),
    "steady": STEADY,
    "presence": hardware.PRESENCE,
    "models": hardware.MODELS,
    "identities": hardware.IDENTITIES,
    "labels": LABELS,
    "job_ids": pl.Schema({"job_id": pl.String(), **SPAN}),  # when each label was on any GPU
    # Stretches of steps in which some GPU of a node worked. Only for samples without labels, which tell far more.
    "work": pl.Schema({"node": pl.String(), **SPAN}),
}


@dataclass(frozen=True)
class Census:
    """The tables of `SCHEMAS`."""

    gpus: pl.DataFrame
    steady: pl.DataFrame
    presence: pl.DataFrame
    models: pl.DataFrame
    identities: pl.DataFrame
    labels: pl.DataFrame
    job_ids: pl.DataFrame
    work: pl.DataFrame

    @classmethod
    @cache
    def empty(cls) -> "Census":
        return cls(**{name: schema.to_frame() for name, schema in SCHEMAS.items()})


def take_census(samples: pl.DataFrame) -> Census:
    """Take the census of consolidated samples."""
    samples = aligned(samples)
    starts = series_starts(samples)
    kinds = kinds_of(samples)
    labels, leading_kinds = labels_of(samples, starts, kinds)
    own = labels.group_by(*GPU).agg(has_own_labels=pl.col("per_gpu_since").count() > 0)
    gpus = hardware.runs_at(samples, starts).join(own, on=[*GPU], how="left", maintain_order="left")
    gpus = gpus.with_columns(pl.col("has_own_labels").fill_null(False), leading_kinds=leading_kinds)
    return Census(
        conform(gpus, SCHEMAS["gpus"]),
        steady_spans(samples, starts),
        labels=labels,
        job_ids=_job_ids(labels),
        work=_work(samples) if labels.is_empty() else SCHEMAS["work"].to_frame(),
        **hardware.hardware_of(samples, starts),
    )


def merge_censuses(parts: Sequence[Census]) -> Census:
    """Merge the censuses of slices that are given in time order. Nothing can be put before the result."""
    by_gpu = pl.concat(part.gpus for part in parts).group_by(*GPU)
    gpus = by_gpu.agg(pl.min("first"), pl.max("last"), pl.any("has_own_labels")).sort(*GPU)
    return Census(
        conform(gpus, SCHEMAS["gpus"]),
        joined_steady(pl.concat(part.steady for part in parts)),
        hardware.joined_presence(pl.concat(part.presence for part in parts)),
        hardware.joined_models(pl.concat(part.models for part in parts)),
        hardware.joined_identities(pl.concat(part.identities for part in parts)),
        merged_labels([part.labels for part in parts], [part.gpus for part in parts]),
        _job_ids(pl.concat(part.job_ids for part in parts)),
        _joined_up(pl.concat(part.work for part in parts)),
    )


def _job_ids(spans: pl.DataFrame) -> pl.DataFrame:
    return spans.group_by("job_id", maintain_order=True).agg(pl.min("first"), pl.max("last"))


def _work(samples: pl.DataFrame) -> pl.DataFrame:
    """When each node worked, in steps of `WORK_STEP`."""
    works = pl.any_horizontal(False, *(pl.col(name) > _WORKS_ABOVE for name in DIRECT_ACTIVITY if name in samples))
    rows = samples.select("node", step=pl.col("time") // WORK_STEP).filter(samples.with_columns(works=works)["works"])
    if rows.is_empty():
        return SCHEMAS["work"].to_frame()
    steps = rows[run_starts(rows["node"].to_physical().to_numpy(), rows["step"].to_numpy())].unique()
    time = pl.col("step") * WORK_STEP
    return _joined_up(steps.select(pl.col("node").cast(pl.String), first=time, last=time))


def _joined_up(work: pl.DataFrame) -> pl.DataFrame:
    """Merge a node's stretches of work that touch."""
    stretches = hardware.stretches(work, "node", WORK_STEP).group_by("node", "stretch", maintain_order=True)
    return stretches.agg(pl.min("first"), pl.max("last")).drop("stretch")
