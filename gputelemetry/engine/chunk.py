"""Samples as the engine takes them: whole series, one after another. A series is one GPU's samples in time order."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Ints, run_starts
from gputelemetry.core.schema import to_public


@dataclass(frozen=True)
class Chunk:
    """`samples` has `time` and whichever of the wanted columns there are, in the types that users get."""

    samples: pl.DataFrame
    starts: Ints
    node_names: list[str]
    nodes: Ints  # for each series, its place in `node_names`
    gpus: Ints


def chunk_of(samples: pl.DataFrame, columns: Collection[str]) -> Chunk:
    """Make one of consolidated samples."""
    gpu = samples["gpu"].to_numpy()
    starts = run_starts(samples["node"].to_physical().to_numpy(), gpu)
    wanted = to_public(samples.select(name for name in samples.columns if name in columns or name == "time"))
    return Chunk(wanted, starts, samples["node"][starts].to_list(), np.arange(len(starts)), gpu[starts])
