"""Work out which node, GPU and job each row belongs to."""

import numpy as np
import polars as pl

from gputelemetry import limits
from gputelemetry.arrays import run_ends, run_starts
from gputelemetry.hosts import short_host
from gputelemetry.readers.reading import Reading
from gputelemetry.samples import distinct_labels

_NO_LABEL = r"(?i)^(|\[.*\]|<<<.*>>>|n/a|nan|null)$"
_INDEX_IN_TEXT = r"(?i)^(?:gpu|nvidia|cuda)?[ _:#-]?(\d{1,6})(?:[.,]0+)?$"


def labels(cells: pl.Series, meaning: str) -> pl.Series:
    """Tidy a column of repeated text. Only its distinct values are looked at, which is what makes it cheap."""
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
    if meaning == "node" and tidy.str.contains(".", literal=True).any():
        tidy = pl.Series([name and (short_host(name) or None) for name in tidy], dtype=pl.String)
    if meaning == "job_id":
        tidy = tidy.str.replace(r"^(\d+)\.0+$", "$1")
        tidy = tidy.set(tidy == "0", None)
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

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._per_sweep = reading.options.gpus
        self._rows_seen: dict[str, int] = {}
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

    def by_position(self, nodes: pl.Series, times: pl.Series | None) -> pl.Series:
        """Deal each node's rows out to its GPUs in turn."""
        if self._per_sweep is None:
            self._per_sweep = self._count_gpus(nodes, times)
        seen = pl.col("node").replace_strict(self._rows_seen, default=0, return_dtype=pl.Int64)
        rows = nodes.cast(pl.String).to_frame("node")
        rows = rows.with_columns(row=pl.int_range(pl.len()).over("node") + seen)
        self._rows_seen.update(rows.group_by("node").agg(pl.col("row").max() + 1).iter_rows())
        return (rows["row"] % self._per_sweep).cast(pl.Int16).alias("gpu")

    def _count_gpus(self, nodes: pl.Series, times: pl.Series | None) -> int:
        count = None
        if times is not None:
            rows = pl.DataFrame({"node": nodes, "time": times}).drop_nulls()
            counts = {rows_per_sweep(part["time"]) for part in rows.partition_by("node")} or {1}
            count = counts.pop() if len(counts) == 1 else None
        elif len(nodes) == nodes.n_unique():
            count = 1
        if count is None:
            cause = "no column says which GPU a row is from, and the times do not settle how many there are."
            raise self._reading.error(cause, "Give --gpus N, the number of rows in each sweep of a node.")
        if count > 1:
            self._reading.note(f"there is no GPU column; the times show sweeps of {count} GPUs.")
        return count


def rows_per_sweep(times: pl.Series) -> int | None:
    """Count the rows in a sweep: a burst of nearly equal times, then a wait. None if that is not clear.

    >>> rows_per_sweep(pl.Series([0, 3, 1000, 1003, 2000, 2004])), rows_per_sweep(pl.Series([0, 1000, 2010]))
    (2, 1)
    """
    gaps = np.diff(times.sort().to_numpy())
    if not len(gaps):
        return 1
    # Up to 16 GPUs, at least one gap in 16 is a wait; a log's few real interruptions must not count as one.
    wait = np.quantile(gaps, 0.96, method="higher")
    starts = np.flatnonzero(np.append(True, gaps > wait / 3))
    sizes = run_ends(starts, len(times)) - starts
    if sizes.mean() < 1.25 and gaps.min() > 0:
        return 1
    if len(sizes) >= 3 and (sizes[:-1] == sizes[0]).all() and sizes[-1] <= sizes[0] <= 16 and times.is_sorted():
        return int(sizes[0])
    # GPUs of one sweep are read within a few hundredths of a second, so slower rows are one GPU's.
    return 1 if np.quantile(gaps, 0.1) >= min(90_000, wait / 3 + 1) and gaps.min() > 0 else None
