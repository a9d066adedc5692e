"""Work out each GPU's memory from what is used and what is free, where a table has no total."""

from functools import cache

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array
from gputelemetry.core.hardware import KNOWN_SIZES_MIB, MODELS, find_model

_PARTS = ("hbm_free_mib", "hbm_reserved_mib")
_MOST_RESERVED = 0.05  # the share of its memory that a driver keeps for itself
_ROUNDING_MIB = 3  # each of the three parts is rounded


def with_capacity(rows: pl.DataFrame) -> pl.DataFrame:
    """Replace `hbm_free_mib` and `hbm_reserved_mib` by the `hbm_total_mib` that they imply."""
    columns = rows.to_dict()
    has_totals = "hbm_total_mib" in rows.columns and not rows["hbm_total_mib"].null_count()
    if {"hbm_used_mib", "hbm_free_mib"} <= set(rows.columns) and not has_totals and rows.height:
        total = pl.Series("hbm_total_mib", _capacities(rows), nan_to_null=True)
        columns["hbm_total_mib"] = columns["hbm_total_mib"].fill_null(total) if "hbm_total_mib" in columns else total
    return pl.DataFrame([column for name, column in columns.items() if name not in _PARTS])


def _capacities(rows: pl.DataFrame) -> Array:
    """Give each row's capacity: its model's if the parts add up to about that, or else what they usually add up to."""
    sums = rows["hbm_used_mib"] + rows["hbm_free_mib"]
    sizes = _snapped(sums.to_numpy(), is_whole=False)
    if "hbm_reserved_mib" in rows.columns:
        wholes = _snapped((sums + rows["hbm_reserved_mib"]).to_numpy(), is_whole=True)
        sizes = np.where(np.isnan(wholes), sizes, wholes)
    sizes = _usual(sizes, rows)
    if "gpu_model" not in rows.columns:
        return sizes
    known = {name: model.hbm_mib for name in rows["gpu_model"].unique() if (model := find_model(name))}
    nominal = rows["gpu_model"].replace_strict(known, default=None, return_dtype=pl.Float32).to_numpy()
    fits = (np.abs(sums.to_numpy() / nominal - 1) < _MOST_RESERVED) | (np.abs(sizes / nominal - 1) < _MOST_RESERVED)
    return np.where(fits, nominal, sizes)


def _usual(sizes: Array, rows: pl.DataFrame) -> Array:
    """Give each row the median size of its GPU. Used and free memory are not read together, so their sum wanders."""
    if (sizes == sizes[0]).all():
        return sizes
    node, index = rows["node"].to_physical().to_numpy(), rows["gpu"].to_numpy()
    gpu = (node - node.min()).astype(np.intp) * (int(index.max()) + 1) + index
    # Nearly always, all of a GPU's rows have one size, and the median, which is slow to find, is not needed.
    usual = np.zeros(gpu.max() + 1, np.float32)
    usual[gpu] = sizes
    if np.array_equal(usual[gpu], sizes):
        return sizes
    medians = pl.DataFrame({"gpu": gpu, "size": sizes}, nan_to_null=True).group_by("gpu").quantile(0.5, "higher")
    usual[medians["gpu"].to_numpy()] = medians["size"].to_numpy()
    return np.asarray(usual.take(gpu))


def _snapped(mib: Array, *, is_whole: bool) -> Array:
    """Round each sum of memory to the known size that it stands for, or else to a whole number of MiB."""
    whole = np.rint(mib).astype(np.float32)
    known = _known_size_by_mib(is_whole).take(np.fmin(whole, 2**30).astype(np.int32), mode="clip")
    return np.where(known > 0, known, whole)


@cache
def _known_size_by_mib(is_whole: bool) -> Array:
    """Build a table from each sum in MiB to the known size that it stands for, or to 0.

    A sum that lacks the reserved part falls short, so the next size up is then the likeliest.
    """
    table = np.zeros(round(1.06 * max(KNOWN_SIZES_MIB)), np.float32)
    if is_whole:
        for size in KNOWN_SIZES_MIB:
            table[size - _ROUNDING_MIB : size + _ROUNDING_MIB + 1] = size
        return table
    # Less what is reserved, an 80 GB H100 looks like an 80 GB A100, whose size is within 0.5% of its own.
    sizes = [size for size in KNOWN_SIZES_MIB if size != MODELS["H100 PCIE"].hbm_mib]
    for size in sizes:
        table[size : round((1 + _MOST_RESERVED) * size) + 1] = size
    for size in reversed(sizes):
        table[round((1 - _MOST_RESERVED) * size) : size + _ROUNDING_MIB + 1] = size
    return table
