"""Work out which node, GPU and job each row belongs to."""

import numpy as np
import polars as pl

from gputelemetry.core import limits
from gputelemetry.core.arrays import run_ends, run_starts
from gputelemetry.core.hosts import short_host
from gputelemetry.samples.consolidate import distinct_labels

_NO_LABEL = r"(?i)^(|\[.*\]|<<<.*>>>|n/a|nan|null)$"
_INDEX_IN_TEXT = r"(?i)^(?:gpu|nvidia|cuda|card)?[ _:#-]?(\d{1,6})(?:[.,]0+)?(?:e\+00)?$"


def labels(cells: pl.Series, meaning: str, long_names: set[str] | None = None) -> pl.Series:
    """Tidy a column of repeated text. Only its distinct values are looked at, which is what makes it cheap.

    The host names that lose a domain are added to `long_names`.
    """
    if cells.dtype.is_float():
        cells = cells.cast(pl.Int64, strict=False)
    if cells.dtype.is_integer() and not cells.has_nulls():
        starts = run_starts(cells.to_numpy())
        runs = np.repeat(np.arange(len(starts), dtype=np.uint32), run_ends(starts, len(cells)) - starts)
        return labels(cells.gather(starts).cast(pl.String), meaning).gather(runs)
    if cells.dtype != pl.Categorical():
        cells = cells.cast(pl.String).cast(pl.Categorical)
    distinct = distinct_labels(cells)
    written = distinct.cast(pl.String)
    tidy = written.str.strip_chars()
    tidy = tidy.set(tidy.str.contains(_NO_LABEL), None)
    if meaning == "node" and tidy.str.contains("[.:]").any():
        tidy = tidy.str.replace(r"^([^:]+|\[.*\]):\d{4,5}$", "$1")  # a port
        if long_names is not None:
            long_names.update(name for name in tidy if name and name != short_host(name))
        tidy = pl.Series([name and (short_host(name) or None) for name in tidy], dtype=pl.String)
    if meaning == "job_id":
        tidy = tidy.str.replace(r"^(\d+)\.0+$", "$1")
        tidy = tidy.set(tidy == "0", None)
    if meaning == "pci_bus_id":  # NVML writes the domain with eight digits, and Linux with four
        tidy = tidy.str.to_lowercase().str.replace(r"^0000([0-9a-f]{4}:)", "$1")
    if meaning in ("gpu_minor", "mig_id"):
        tidy = tidy.str.extract(r"^(?:/dev/)?(?:nvidia)?([0-9]+)(?:\.0+)?$")
    if tidy.eq_missing(written).all():
        return cells.alias(meaning)
    codes = distinct.to_physical().to_numpy()
    position = np.full(codes.max() + 2, len(codes), np.uint32)
    position[codes] = np.arange(len(codes))
    rows = position[cells.to_physical().fill_null(len(position) - 1).to_numpy()]
    return tidy.extend_constant(None, 1).cast(pl.Categorical).gather(rows).alias(meaning)


def gpu_indices(cells: pl.Series) -> pl.Series:
    """Read indices such as `3`, `GPU 3` or `nvidia3`; anything else is null."""
    if not cells.dtype.is_numeric():
        cells = cells.cast(pl.String).str.strip_chars().str.extract(_INDEX_IN_TEXT)
    indices = cells.cast(pl.Int16, strict=False).alias("gpu")
    valid = (indices >= 0) & (indices < limits.GPUS_PER_NODE)
    if cells.dtype.is_float():
        valid &= indices == cells
    return indices if valid.all() else indices.set(~valid, None)


class GpuNumbers:
    """Numbers the GPUs of a table without an index, the same way from block to block."""

    def __init__(self) -> None:
        self._known = pl.Schema({"node": pl.Categorical(), "id": pl.String(), "gpu": pl.Int16()}).to_frame()

    def by_id(self, nodes: pl.Series, ids: pl.Series) -> pl.Series:
        """Number UUIDs or bus ids in the order in which each node first shows them."""
        rows = pl.DataFrame({"node": nodes, "id": ids.cast(pl.String).str.strip_chars()})
        self._known = (
            pl.concat([self._known.drop("gpu"), rows.drop_nulls()])
            .unique(maintain_order=True)
            .with_columns(gpu=pl.int_range(pl.len()).over("node"))
        )
        return gpu_indices(rows.join(self._known, on=["node", "id"], how="left", maintain_order="left")["gpu"])
