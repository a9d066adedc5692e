"""Consolidated samples as bare numpy arrays, which is how the store hands them to the metrics."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Bools, Floats, Ints, run_starts
from gputelemetry.core.schema import AVERAGED

METRIC_INPUTS = (*AVERAGED, "hbm_total_mib", "energy_j", "throttle_reasons")
NO_ROWS = np.empty(0, np.intp)


@dataclass(frozen=True)
class Readings:
    """One counter. Unknown values are few, so they are listed in `missing`, and 0 stands in their place."""

    values: Floats
    missing: Ints

    def is_missing(self, rows: Ints) -> Bools:
        if not len(self.missing):
            return np.zeros(len(rows), bool)
        found: Bools = self.missing.take(np.searchsorted(self.missing, rows), mode="clip") == rows
        return found

    def with_nan(self) -> Floats:
        if not len(self.missing):
            return self.values
        values = self.values.copy()
        values[self.missing] = np.nan
        return values


@dataclass(frozen=True)
class Chunk:
    """Whole series, one after another. A series is one GPU's samples in time order."""

    starts: Ints
    node_names: list[str]
    nodes: Ints  # for each series, its place in `node_names`
    gpus: Ints
    time: Ints
    counters: dict[str, Readings]


def chunk_of(samples: pl.DataFrame) -> Chunk:
    gpu = samples["gpu"].to_numpy()
    starts = run_starts(samples["node"].to_physical().to_numpy(), gpu)
    counters = {
        column.name: Readings(column.fill_null(0).to_numpy(), np.flatnonzero(column.is_null().to_numpy()))
        for column in samples
        if column.name in METRIC_INPUTS
    }
    return Chunk(
        starts,
        samples["node"][starts].to_list(),
        np.arange(len(starts)),
        gpu[starts],
        samples["time"].to_numpy(),
        counters,
    )
