"""The census: which GPUs there were when, what they were called, and which job labels they carried.

All of this must be known before any slice is reduced. A census is taken of each slice as it is written, and
the censuses of consecutive slices merge into the census of the whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Ints, run_ends, run_starts, union
from gputelemetry.core.schema import DIRECT_ACTIVITY, KEYS, SECOND, conform
from gputelemetry.files.period import Period
from gputelemetry.samples import hardware
from gputelemetry.samples.consolidate import series_starts
from gputelemetry.samples.hardware import GPU, STRETCH
from gputelemetry.samples.labels import DEVICES, LABELS, kinds_of, labels_of, merged_labels
from gputelemetry.samples.timeline import two_digits

# The columns of samples that a census is taken from.
COLUMNS = (*KEYS, *hardware.COLUMNS, *DEVICES, "job_id")
WORK_WINDOW = 300 * SECOND
_WORKS_ABOVE = 0.05  # activity; monitoring alone causes less

# A stored census that lacks any of these tables or columns is taken again.
SCHEMAS: dict[str, pl.Schema] = {
    "gpus": pl.Schema(
        {
            **GPU,
            **STRETCH,
            "has_own_labels": pl.Boolean(),  # whether any of its labels has a `per_gpu_since`
            "leading_kinds": pl.UInt8(),  # of its rows before its first label, which can end an earlier slice's stretch
            "spacing": pl.Int64(),  # between its latest samples. It is only a first guess, so a census may lack it.
        }
    ),
    "presence": hardware.PRESENCE,
    "models": hardware.MODELS,
    "identities": hardware.IDENTITIES,
    "labels": LABELS,
    "job_ids": pl.Schema({"job_id": pl.String(), **STRETCH}),  # when each label was on any GPU
    # Stretches of windows in which some GPU of a node worked. Only for samples without labels, which tell far more.
    "work": pl.Schema({"node": pl.String(), **STRETCH}),
}


@dataclass(frozen=True)
class Census:
    """The tables that describe some samples' GPUs and labels. `SCHEMAS` has their columns."""

    gpus: pl.DataFrame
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

    def during(self, period: Period) -> "Census":
        """Keep only the job labels, the work and the GPUs' time that lie in a period."""
        touches = (pl.col("last") >= period.since) & (pl.col("first") < period.until)
        within = pl.col("first", "last").clip(period.since, period.until)
        gpus, work = self.gpus.with_columns(within), self.work.filter(touches).with_columns(within)
        return replace(self, gpus=gpus, job_ids=self.job_ids.filter(touches), work=work)


def take_census(samples: pl.DataFrame) -> Census:
    """Take the census of consolidated and aligned samples."""
    starts = series_starts(samples)
    kinds = kinds_of(samples)
    labels, leading_kinds = labels_of(samples, starts, kinds)
    own = labels.group_by(*GPU).agg(has_own_labels=pl.col("per_gpu_since").count() > 0)
    gpus = hardware.stretches_at(samples, starts).join(own, on=[*GPU], how="left", maintain_order="left")
    gpus = gpus.with_columns(
        pl.col("has_own_labels").fill_null(False),
        leading_kinds=leading_kinds,
        spacing=_spacings(samples, starts, kinds),
    )
    return Census(
        conform(gpus, SCHEMAS["gpus"]),
        labels=labels,
        job_ids=_job_ids(labels),
        work=_work(samples, starts) if labels.is_empty() else SCHEMAS["work"].to_frame(),
        **hardware.hardware_of(samples, starts),
    )


def merge_censuses(parts: Sequence[Census]) -> Census:
    """Merge the censuses of slices that are given in time order. Nothing can be put before the result."""
    by_gpu = pl.concat(part.gpus for part in parts).group_by(*GPU)
    gpus = by_gpu.agg(pl.min("first"), pl.max("last"), pl.any("has_own_labels"), pl.col("spacing").drop_nulls().last())
    return Census(
        conform(gpus.sort(*GPU), SCHEMAS["gpus"]),
        hardware.joined_presence(pl.concat(part.presence for part in parts)),
        hardware.joined_models(pl.concat(part.models for part in parts)),
        hardware.joined_identities(pl.concat(part.identities for part in parts)),
        merged_labels([part.labels for part in parts], [part.gpus for part in parts]),
        _job_ids(pl.concat(part.job_ids for part in parts)),
        _joined_work(pl.concat(part.work for part in parts)),
    )


def _spacings(samples: pl.DataFrame, starts: Ints, kinds: Ints) -> pl.Series:
    """Give the median of each GPU's last three spacings, to two digits; between readings of activity if it has two."""

    def among(time: Ints, first: Ints) -> pl.Series:
        times = time.take(np.maximum(run_ends(first, len(time)) - 1 - np.arange(4)[:, None], first), mode="clip")
        spacings = np.sort(times[:-1] - times[1:], axis=0)
        return pl.Series(two_digits(np.where(spacings[1], spacings[1], spacings[2]))).replace(0, None)

    of_all = among(time := samples["time"].to_numpy(), starts)
    if not 0 < np.count_nonzero(is_direct := kinds == 1) < len(kinds):
        return of_all
    rows = np.flatnonzero(is_direct)
    return among(time[rows], rows.searchsorted(starts)).fill_null(of_all)


def _job_ids(labels: pl.DataFrame) -> pl.DataFrame:
    return labels.group_by("job_id", maintain_order=True).agg(pl.min("first"), pl.max("last"))


def _work(samples: pl.DataFrame, series_starts: Ints) -> pl.DataFrame:
    """Find the stretches in which each node worked, rounded to `WORK_WINDOW`."""
    if not (direct := [pl.col(name) > _WORKS_ABOVE for name in DIRECT_ACTIVITY if name in samples]):
        return SCHEMAS["work"].to_frame()
    works = samples.select_seq(pl.any_horizontal(direct).fill_null(False)).to_series().to_numpy()
    window = samples["time"].to_numpy() // WORK_WINDOW
    starts = union(run_starts(window), series_starts)
    starts = starts[np.logical_or.reduceat(works, starts)]
    windows = samples[starts, ["node"]].with_columns(window=window[starts])
    goes_on = (pl.col("window").diff() == 1) & (pl.col("node") == pl.col("node").shift())
    time, is_first = pl.col("window") * WORK_WINDOW, ~goes_on.fill_null(False)
    worked = windows.select(
        pl.col("node").filter(is_first).cast(pl.String),
        first=time.filter(is_first),
        last=time.filter(is_first.shift(-1, fill_value=True)),
    )
    return _joined_work(worked)


def _joined_work(work: pl.DataFrame) -> pl.DataFrame:
    """Merge a node's stretches of work that touch."""
    stretches = hardware.stretches(work, "node", WORK_WINDOW).group_by("node", "stretch", maintain_order=True)
    return stretches.agg(pl.min("first"), pl.max("last")).drop("stretch")
