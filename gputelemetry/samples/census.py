"""Which GPUs there are, how often they were sampled, what else they are called, and their job labels.

All of this must be known before any slice is reduced. A census is taken of each slice as it is written, and
the censuses of consecutive slices merge into exactly the census of the whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Bools, Ints, run_ends, run_starts, union
from gputelemetry.core.schema import ACTIVITY_SOURCES, DIRECT_ACTIVITY, SECOND, conform
from gputelemetry.samples.consolidate import label_runs

WORK_STEP = 300 * SECOND
_WORKS_ABOVE = 0.05

# A sample is "timed" if it counts for its node's interval: one with an activity, or any on a node without.
# The columns of a GPU's first and last such sample have these names in stores of format 1.
_FIRST_TIMED, _LAST_TIMED = "first_beat", "last_beat"
_GPU = {"node": pl.String, "gpu": pl.Int16}
_SPAN = {"first": pl.Int64, "last": pl.Int64}
_LABEL = ("job_id", "node", "gpu")
SCHEMAS = {
    "gpus": pl.Schema(
        {
            **_GPU,
            **_SPAN,
            "gpu_model": pl.String,
            "has_activity": pl.Boolean,
            _FIRST_TIMED: pl.Int64,
            _LAST_TIMED: pl.Int64,
            "has_own_labels": pl.Boolean,  # whether any of its labels `is_per_gpu`
        }
    ),
    "spacings": pl.Schema({"node": pl.String, "has_activity": pl.Boolean, "spacing": pl.Int64, "count": pl.Int64}),
    "labels": pl.Schema({"job_id": pl.String, **_GPU, **_SPAN, "is_per_gpu": pl.Boolean}),
    # UUIDs, PCI ids and device names, spelled as in job records.
    "identities": pl.Schema({"id": pl.String, **_GPU, **_SPAN}),
    # Stretches of steps in which some GPU of a node worked. Only for samples without labels, which tell far more.
    "work": pl.Schema({"node": pl.String, **_SPAN}),
}


@dataclass(frozen=True)
class Census:
    """The tables of `SCHEMAS`."""

    gpus: pl.DataFrame
    spacings: pl.DataFrame
    labels: pl.DataFrame
    identities: pl.DataFrame
    work: pl.DataFrame

    @classmethod
    def empty(cls) -> "Census":
        return cls(**{name: schema.to_frame() for name, schema in SCHEMAS.items()})

    def nodes(self, default_interval: int) -> pl.DataFrame:
        """A row per node: its `interval`, and how many GPUs it is known to have."""
        commonest = (
            self.spacings.sort("count", "spacing", descending=[True, False])
            .group_by("node")
            .agg(interval=pl.col("spacing").first())
        )
        # Indices start at 0, so a silent GPU below the highest index still counts.
        nodes = self.gpus.group_by("node").agg(node_gpus=pl.col("gpu").max().cast(pl.Int32) + 1)
        return nodes.join(commonest, on="node", how="left").with_columns(pl.col("interval").fill_null(default_interval))


def take_census(samples: pl.DataFrame) -> Census:
    """Take the census of consolidated samples."""
    time, node = samples["time"].to_numpy(), samples["node"].to_physical().to_numpy()
    starts = run_starts(node, samples["gpu"].to_numpy())
    ends = run_ends(starts, len(time))
    gpus = (
        samples[starts, ["node", "gpu"]].cast({"node": pl.String}).with_columns(first=time[starts], last=time[ends - 1])
    )
    if "gpu_model" in samples.columns:
        named = _last_known_rows(samples["gpu_model"], starts, ends)
        gpus = gpus.with_columns(samples["gpu_model"].gather(named))

    active = _has_activity(samples)
    gpus = gpus.with_columns(has_activity=np.logical_or.reduceat(active, starts)).with_columns(
        pl.col("has_activity").any().over("node")
    )
    if not gpus["has_activity"].all():
        active = active | np.repeat(~gpus["has_activity"].to_numpy(), ends - starts)
    gpus, spacings = _with_spacings(gpus, time, starts, active)
    labels = _labels(samples, starts, gpus, active) if "job_id" in samples.columns else SCHEMAS["labels"].to_frame()
    own = labels.group_by("node", "gpu").agg(has_own_labels=pl.col("is_per_gpu").any())
    gpus = gpus.join(own, on=["node", "gpu"], how="left", maintain_order="left")
    gpus = gpus.with_columns(pl.col("has_own_labels").fill_null(False))
    work = _work(samples) if labels.is_empty() else SCHEMAS["work"].to_frame()
    return Census(conform(gpus, SCHEMAS["gpus"]), spacings, labels, _identities(samples, starts), work)


def merge_censuses(parts: Sequence[Census]) -> Census:
    """Merge the censuses of slices that are given in time order."""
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
            pl.col("gpu_model").last(ignore_nulls=True),
            pl.col("has_activity", "has_own_labels").any(),
        )
        .with_columns(pl.col("has_activity").any().over("node"))
        .sort("node", "gpu")
    )
    spacings = pl.concat([*(part.spacings for part in parts), conform(borders, SCHEMAS["spacings"])])
    return Census(
        conform(gpus, SCHEMAS["gpus"]),
        _sum_counts(spacings.join(gpus, on=["node", "has_activity"], how="semi")),
        _merged_labels([part.labels for part in parts]),
        _widest_spans(pl.concat(part.identities for part in parts)),
        _joined_up(pl.concat(part.work for part in parts)),
    )


def _merged_labels(parts: list[pl.DataFrame]) -> pl.DataFrame:
    """The first part can be a month's, in which nearly all jobs have ended. Only the others need grouping."""
    first, later = parts[0], pl.concat([parts[0].clear(), *parts[1:]])
    goes_on = first["job_id"].is_in(later["job_id"].unique().implode())
    return pl.concat([first.filter(~goes_on), _widest_spans(pl.concat([first.filter(goes_on), later]))])


def _has_activity(samples: pl.DataFrame) -> Bools:
    sources = [name for name in ACTIVITY_SOURCES if name in samples.columns]
    if not sources:
        return np.zeros(samples.height, bool)
    return samples.select(pl.any_horizontal(pl.col(sources).is_not_null())).to_series().to_numpy()


def _last_known_rows(column: pl.Series, starts: Ints, ends: Ints) -> Ints:
    """For each series, its last row that is not null; or a null row, if it has no other."""
    if not column.null_count():
        return ends - 1
    known_rows = np.where(column.is_not_null().to_numpy(), np.arange(len(column)), 0)
    return np.maximum(np.maximum.reduceat(known_rows, starts), starts)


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


def _spans(samples: pl.DataFrame, name: str, series_starts: Ints) -> pl.DataFrame:
    """Each run of one value of a label column on one GPU."""
    starts = union(label_runs(samples[name]), series_starts)
    time = samples["time"].to_numpy()
    runs = samples[starts, [name, "node", "gpu"]].with_columns(
        pl.col(name, "node").cast(pl.String), first=time[starts], last=time[run_ends(starts, len(time)) - 1]
    )
    return runs.drop_nulls(name)


def _identities(samples: pl.DataFrame, series_starts: Ints) -> pl.DataFrame:
    spellings = {
        "gpu_uuid": "GPU-" + pl.col("gpu_uuid").str.to_lowercase().str.strip_prefix("gpu-"),
        "pci_bus_id": pl.col("pci_bus_id"),
        "gpu_minor": "nvidia" + pl.col("gpu_minor"),
    }
    spans = [
        conform(_spans(samples, name, series_starts).with_columns(id=spelling), SCHEMAS["identities"])
        for name, spelling in spellings.items()
        if name in samples.columns
    ]
    return _widest_spans(pl.concat([SCHEMAS["identities"].to_frame(), *spans]))


def _labels(samples: pl.DataFrame, series_starts: Ints, gpus: pl.DataFrame, is_timed: Bools) -> pl.DataFrame:
    """A label `is_per_gpu` if it is shown not to be the whole node's, as LDMS's is.

    That it is on only some GPUs shows nothing, since the others may be silent. Either another GPU has a sample of
    the same instant without it, or it comes with a device name, as from dcgm-exporter or our collector.
    """
    spans = _widest_spans(_spans(samples, "job_id", series_starts))
    devices = [name for name in ("gpu_minor", "exporter_device") if name in samples.columns]
    proofs = [samples.select(*_LABEL, name).drop_nulls().select(_LABEL) for name in devices]
    # Nearly all of LDMS's labels are on all of a node's GPUs at once, and their rows need no look.
    partial = (
        spans.group_by("job_id", "node")
        .agg(labelled=pl.len(), in_turn=pl.col("first").max() > pl.col("last").min())
        .join(gpus.group_by("node").len(), on="node")
        .filter(pl.col("in_turn") | (pl.col("labelled") < pl.col("len")))
    )
    if partial.height:
        is_near = np.repeat(gpus["node"].is_in(partial["node"].implode()), np.diff(series_starts, append=len(is_timed)))
        rows = samples.select("time", *_LABEL).filter(is_near & is_timed)
        proofs.append(rows.filter(pl.col("job_id").n_unique().over("node", "time") > 1).select(_LABEL))
    if not proofs:
        return spans.with_columns(is_per_gpu=False)
    proven = pl.concat(proofs).unique().with_columns(pl.col("job_id", "node").cast(pl.String), is_per_gpu=True)
    spans = spans.join(proven, on=_LABEL, how="left", maintain_order="left")
    return spans.with_columns(pl.col("is_per_gpu").fill_null(False))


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


def _widest_spans(spans: pl.DataFrame) -> pl.DataFrame:
    """One span for each label or id on each GPU, which are the first three columns."""
    return spans.group_by(spans.columns[:3], maintain_order=True).agg(
        pl.col("first").min(), pl.col("last").max(), pl.col("^is_per_gpu$").any()
    )
