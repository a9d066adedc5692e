"""Which GPUs there were when, how often they were sampled, what they were called, and their job labels.

All of this must be known before any slice is reduced. A census is taken of each slice as it is written, and
the censuses of consecutive slices merge into exactly the census of the whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Bools, Ints, run_ends, run_starts
from gputelemetry.core.schema import ACTIVITY_SOURCES, DIRECT_ACTIVITY, KEYS, SECOND, conform
from gputelemetry.samples import hardware
from gputelemetry.samples.hardware import GPU, SPAN
from gputelemetry.samples.labels import DEVICES, LABELS, WITHOUT_ACTIVITY, kinds_of, labels_of, merged_labels

# The columns of samples that a census is taken from.
COLUMNS = (*KEYS, *ACTIVITY_SOURCES, *hardware.COLUMNS, *DEVICES, "job_id")
WORK_STEP = 300 * SECOND
_WORKS_ABOVE = 0.05

# A sample is "timed" if it counts for its node's interval: one with an activity, or any on a node without.
# The columns of a GPU's first and last such sample have these names in stores of format 1.
_FIRST_TIMED, _LAST_TIMED = "first_beat", "last_beat"
# A stored census that lacks any of these tables or columns is taken again.
SCHEMAS: dict[str, pl.Schema] = {
    "gpus": pl.Schema(
        {
            **GPU,
            **SPAN,
            "has_activity": pl.Boolean(),
            _FIRST_TIMED: pl.Int64(),
            _LAST_TIMED: pl.Int64(),
            "has_own_labels": pl.Boolean(),  # whether any of its labels has a `per_gpu_since`
            "leading_kinds": pl.UInt8(),  # of its rows before its first label, which can end an earlier slice's span
        }
    ),
    "spacings": pl.Schema({"node": pl.String, "has_activity": pl.Boolean, "spacing": pl.Int64, "count": pl.Int64}),
    "presence": hardware.PRESENCE,
    "models": hardware.MODELS,
    "identities": hardware.IDENTITIES,
    "labels": LABELS,
    # Stretches of steps in which some GPU of a node worked. Only for samples without labels, which tell far more.
    "work": pl.Schema({"node": pl.String(), **SPAN}),
}


@dataclass(frozen=True)
class Census:
    """The tables of `SCHEMAS`."""

    gpus: pl.DataFrame
    spacings: pl.DataFrame
    presence: pl.DataFrame
    models: pl.DataFrame
    identities: pl.DataFrame
    labels: pl.DataFrame
    work: pl.DataFrame

    @classmethod
    def empty(cls) -> "Census":
        return cls(**{name: schema.to_frame() for name, schema in SCHEMAS.items()})

    def nodes(self, default_interval: int) -> pl.DataFrame:
        """A row per node: its `interval`."""
        commonest = (
            self.spacings.sort("count", "spacing", descending=[True, False])
            .group_by("node")
            .agg(interval=pl.col("spacing").first())
        )
        nodes = self.gpus.select("node").unique()
        return nodes.join(commonest, on="node", how="left").with_columns(pl.col("interval").fill_null(default_interval))


def take_census(samples: pl.DataFrame) -> Census:
    """Take the census of consolidated samples."""
    time, node = samples["time"].to_numpy(), samples["node"].to_physical().to_numpy()
    starts = run_starts(node, samples["gpu"].to_numpy())
    ends = run_ends(starts, len(time))
    kinds = kinds_of(samples)
    labels, leading_kinds = labels_of(samples, starts, kinds)
    gpus = hardware.runs_at(samples, starts).with_columns(leading_kinds=leading_kinds)

    active = kinds != WITHOUT_ACTIVITY
    gpus = gpus.with_columns(has_activity=np.logical_or.reduceat(active, starts)).with_columns(
        pl.col("has_activity").any().over("node")
    )
    if not gpus["has_activity"].all():
        active = active | np.repeat(~gpus["has_activity"].to_numpy(), ends - starts)
    gpus, spacings = _with_spacings(gpus, time, starts, active)
    own = labels.group_by("node", "gpu").agg(has_own_labels=pl.col("per_gpu_since").count() > 0)
    gpus = gpus.join(own, on=["node", "gpu"], how="left", maintain_order="left")
    gpus = gpus.with_columns(pl.col("has_own_labels").fill_null(False))
    work = _work(samples) if labels.is_empty() else SCHEMAS["work"].to_frame()
    gpus = conform(gpus, SCHEMAS["gpus"])
    return Census(gpus, spacings, labels=labels, work=work, **hardware.hardware_of(samples, starts))


def merge_censuses(parts: Sequence[Census]) -> Census:
    """Merge the censuses of slices that are given in time order. Nothing can be put before the result."""
    gpus = pl.concat(part.gpus for part in parts)
    is_timed = pl.col("has_activity") == pl.col("has_activity").any().over("node")
    gpus = gpus.with_columns(pl.when(is_timed).then(pl.col(_FIRST_TIMED, _LAST_TIMED)))
    borders = (
        gpus.drop_nulls(_FIRST_TIMED)
        .with_columns(spacing=pl.col(_FIRST_TIMED) - pl.col(_LAST_TIMED).shift().over("node", "gpu"))
        .drop_nulls("spacing")
    )
    borders = borders.with_columns(spacing=_two_digits(borders["spacing"].to_numpy()), count=1)
    gpus = (
        gpus.group_by("node", "gpu")
        .agg(
            pl.col("first", _FIRST_TIMED).min(),
            pl.col("last", _LAST_TIMED).max(),
            pl.col("has_activity", "has_own_labels").any(),
        )
        .with_columns(pl.col("has_activity").any().over("node"))
        .sort("node", "gpu")
    )
    spacings = pl.concat([*(part.spacings for part in parts), conform(borders, SCHEMAS["spacings"])])
    return Census(
        conform(gpus, SCHEMAS["gpus"]),
        _sum_counts(spacings.join(gpus, on=["node", "has_activity"], how="semi")),
        hardware.joined_presence(pl.concat(part.presence for part in parts)),
        hardware.joined_models(pl.concat(part.models for part in parts)),
        hardware.joined_identities(pl.concat(part.identities for part in parts)),
        merged_labels([part.labels for part in parts], [part.gpus for part in parts]),
        _joined_up(pl.concat(part.work for part in parts)),
    )


def _with_spacings(gpus: pl.DataFrame, time: Ints, starts: Ints, is_timed: Bools) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The GPUs with their first and last timed sample, and how often each spacing occurs between such samples."""
    if not is_timed.all():
        counts = np.add.reduceat(is_timed, starts, dtype=np.int64)
        time, starts = time[is_timed], np.cumsum(counts) - counts
    ends = run_ends(starts, len(time))
    has_timed = pl.Series(ends > starts)
    gpus = gpus.with_columns(
        pl.when(has_timed).then(pl.Series(time.take(starts, mode="clip"))).alias(_FIRST_TIMED),
        pl.when(has_timed).then(pl.Series(time[ends - 1])).alias(_LAST_TIMED),
    )

    spacing = np.empty_like(time)
    np.subtract(time[1:], time[:-1], out=spacing[1:])
    spacing[starts[ends > starts]] = 0
    spacing = _rounded(spacing)
    runs = run_starts(spacing)
    spacings = gpus[np.searchsorted(starts, runs, side="right") - 1, ["node", "has_activity"]].with_columns(
        spacing=spacing[runs], count=run_ends(runs, len(time)) - runs
    )
    return gpus, _sum_counts(spacings.filter(pl.col("spacing") > 0))


def _rounded(spacing: Ints) -> Ints:
    """Round in place. Nearly all spacings are close to one value, and only the others need the arithmetic."""
    typical = int(_two_digits(np.sort(spacing[:1001])[[min(len(spacing), 1001) // 2]])[0])
    others = ((spacing > typical + typical // 250) | (spacing < typical - typical // 250)).nonzero()[0]
    rounded = _two_digits(spacing[others])
    spacing.fill(typical)
    spacing[others] = rounded
    return spacing


_POWERS_OF_TEN = 10 ** np.arange(18)


def _two_digits(spacing: Ints) -> Ints:
    """Round to two significant digits.

    >>> _two_digits(np.array([9_996_000, 10_004_000, 823_000, 7, 0]))
    array([10000000, 10000000,   820000,        7,        0])
    """
    magnitude = np.log10(np.maximum(spacing, 10), dtype=np.float32).astype(np.intp)
    unit = _POWERS_OF_TEN[magnitude - 1]
    rounded: Ints = np.rint(spacing / unit).astype(np.int64) * unit
    return rounded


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
    follows = (pl.col("first") <= pl.col("last").cum_max().shift() + WORK_STEP).over("node").fill_null(False)
    stretches = work.sort("node", "first").group_by("node", (~follows).cum_sum().alias("stretch"), maintain_order=True)
    return stretches.agg(pl.col("first").min(), pl.col("last").max()).drop("stretch")


def _sum_counts(spacings: pl.DataFrame) -> pl.DataFrame:
    return spacings.group_by("node", "has_activity", "spacing").agg(pl.col("count").sum())
