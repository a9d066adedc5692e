"""Samples as the engine takes them: whole series, one after another. A series is one GPU's samples in time order."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Ints
from gputelemetry.core.limits import GPUS_PER_NODE
from gputelemetry.core.schema import to_public
from gputelemetry.samples.consolidate import series_starts


@dataclass(frozen=True)
class Chunk:
    """`samples` are aligned. They have `time` and any of the wanted columns, typed as users get them."""

    samples: pl.DataFrame
    starts: Ints
    node_names: list[str]
    nodes: Ints  # for each series, its place in `node_names`
    gpus: Ints

    @cached_property
    def time(self) -> Ints:
        return self.samples["time"].to_physical().to_numpy()

    def series(self, node_ids: Mapping[str, int]) -> Ints:
        """The number of each series; negative for another node's."""
        numbers: Ints = np.array([node_ids.get(node, -1) for node in self.node_names])[self.nodes] * GPUS_PER_NODE
        return numbers + self.gpus


class Slice(Protocol):
    """The samples with `start` <= time < `end`."""

    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...

    def chunks(self, nodes: Sequence[str], columns: Collection[str]) -> Iterable[Chunk]:
        """At least the series of the given nodes, whose names are sorted."""


def chunk_of(samples: pl.DataFrame, columns: Collection[str]) -> Chunk:
    """Make one of a trace's samples."""
    starts = series_starts(samples)
    wanted = to_public(samples.select(name for name in samples.columns if name in columns or name == "time"))
    return Chunk(
        wanted, starts, samples["node"][starts].to_list(), np.arange(len(starts)), samples["gpu"][starts].to_numpy()
    )
