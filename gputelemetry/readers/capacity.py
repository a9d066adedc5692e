"""Work out each GPU's memory from what is used and what is free, where a table has no total."""

from functools import cache

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array
from gputelemetry.core.hardware import KNOWN_SIZES_MIB


def with_capacity(rows: pl.DataFrame) -> pl.DataFrame:
    """Replace `hbm_free_mib` by the `hbm_total_mib` that it implies."""
    if "hbm_free_mib" not in rows.columns:
        return rows
    has_totals = "hbm_total_mib" in rows.columns and not rows["hbm_total_mib"].null_count()
    if "hbm_used_mib" in rows.columns and not has_totals and rows.height:
        total = pl.Series(_capacities(rows), nan_to_null=True)
        if "hbm_total_mib" in rows.columns:
            total = rows["hbm_total_mib"].fill_null(total)
        rows = rows.with_columns(hbm_total_mib=total)
    return rows.drop("hbm_free_mib")


def _capacities(rows: pl.DataFrame) -> Array:
    """Each row's GPU's median of used + free, snapped. The two are not read together, so their sum wanders."""
    node, index = rows["node"].to_physical().to_numpy(), rows["gpu"].to_numpy()
    gpu = (node - node.min()).astype(np.intp) * (int(index.max()) + 1) + index
    sums = (rows["hbm_used_mib"] + rows["hbm_free_mib"]).to_numpy()
    snapped = _snapped(sums)
    # Nearly always, all of a GPU's rows snap to one size. Then so does their median, which is slow to find.
    sizes = np.zeros(gpu.max() + 1, np.float32)
    sizes[gpu] = snapped
    if np.array_equal(sizes[gpu], snapped):
        return snapped
    medians = pl.DataFrame({"gpu": gpu, "sum": sums}, nan_to_null=True).group_by("gpu").median()
    sizes[medians["gpu"].to_numpy()] = _snapped(medians["sum"].to_numpy())
    return np.asarray(sizes.take(gpu))


def _snapped(mib: Array) -> Array:
    """The largest known size within 5%; or failing that, the whole number of MiB."""
    whole = np.rint(mib).astype(np.float32)
    known = _known_size_by_mib().take(np.fmin(whole, 2**30).astype(np.int32), mode="clip")
    return np.where(known > 0, known, whole)


@cache
def _known_size_by_mib() -> Array:
    table = np.zeros(round(1.06 * max(KNOWN_SIZES_MIB)), np.float32)
    for size in KNOWN_SIZES_MIB:
        table[round(0.95 * size) : round(1.05 * size) + 1] = size
    return table
