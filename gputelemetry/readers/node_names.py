"""Tell when one node name stands for two machines: hosts of two domains, or two files that name no host."""

import hashlib
import os
import zlib
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from itertools import permutations
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from gputelemetry.core import limits
from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.core.schema import COUNTERS
from gputelemetry.core.text import short_host

_ROWS_COMPARED = np.unique(np.geomspace(1, 100_000, 64).astype(np.int64)) - 1
_DIGITS = 4  # for each of those rows


def refuse_two_domains(hosts: Iterable[str]) -> None:
    """Raise an error if hosts of two domains have one short name.

    `n1.alpha` may be short for `n1.alpha.org`, but `n1.beta.org` is another machine.
    """
    longest: dict[str, str] = {}
    for host in sorted(hosts, key=lambda host: (-len(host), host)):
        if not (other := longest.setdefault(short_host(host), host)).lower().startswith(host.lower()):
            raise TelemetryError(
                f"{quoted(other)} and {quoted(host)} would both be the node {quoted(short_host(host))}.",
                "Read each cluster's samples apart, and keep a store for each. If this is one machine, take the"
                " domain out of the new files. If they are two of one cluster, write their dots as dashes.",
            )


@dataclass
class HostlessFile:
    """A file that names no host, and so is taken for the `node` that it is named after.

    `file` and `folder` are digests of its place, and `rows` has one for each of some rows from its start.
    """

    node: str
    file: str
    folder: str
    counters: list[str]
    rows: str
    first: int
    last: int

    @classmethod
    def of(cls, path: Path, node: str, samples: pl.DataFrame) -> Self:
        """Describe a file by its first batch of samples. `extend` takes the later ones."""
        counters = [name for name in COUNTERS if name in samples and name != "hbm_total_mib"]  # it may be inferred
        some = samples.select("time", "gpu", *counters).sort("time", "gpu")[
            _ROWS_COMPARED[_ROWS_COMPARED < len(samples)]
        ]
        rows = "".join(f"{zlib.crc32(repr(row).encode()):08x}"[:_DIGITS] for row in some.iter_rows())
        times = samples["time"].to_numpy()
        path = path.resolve()
        return cls(node, _digest(path), _digest(path.parent), counters, rows, int(times.min()), int(times.max()))

    def extend(self, samples: pl.DataFrame) -> None:
        times = samples["time"].to_numpy()
        self.first, self.last = min(self.first, int(times.min())), max(self.last, int(times.max()))


HOSTLESS_FILES = pl.Schema(
    {
        **dict.fromkeys(("node", "file", "folder"), pl.String()),
        "counters": pl.List(pl.String),
        "rows": pl.String(),
        **dict.fromkeys(("first", "last"), pl.Int64()),
    }
)


def table_of(files: Iterable[HostlessFile]) -> pl.DataFrame:
    return pl.DataFrame([astuple(file) for file in files], HOSTLESS_FILES, orient="row")


def shared_nodes(files: pl.DataFrame, others: pl.DataFrame) -> set[str]:
    """Find the node names under which one of the `files` and one of the `others` sampled two machines at once.

    One machine's files follow one another, or are copies, or have other counters.
    """
    own = pl.col

    def other(name: str) -> pl.Expr:
        return pl.col(f"{name}_right")

    overlap = pl.min_horizontal(own("last"), other("last")) - pl.max_horizontal(own("first"), other("first"))
    shorter = pl.min_horizontal(own("last") - own("first"), other("last") - other("first"))
    # Rotation in the middle of a sweep leaves one moment in two files.
    is_same_stretch = (own("first") == other("first")) & (own("last") == other("last"))
    is_meanwhile = (overlap >= shorter / 2) & ((overlap > 0) | is_same_stretch)
    is_beside = own("folder") == other("folder")
    # A copy's last row may have been cut. Without clock times, equal first rows do not show that it is one.
    begins_alike = pl.any_horizontal(
        longer.str.starts_with(start.str.replace(rf"(.+).{{{_DIGITS}}}$", "$1"))
        for longer, start in permutations([own("rows"), other("rows")])
    )
    has_same_counters = pl.when(is_beside).then(own("counters") == other("counters"))
    pairs = files.lazy().join(others.lazy(), on="node")
    pairs = pairs.filter(own("file") != other("file"), is_meanwhile).filter(
        has_same_counters.otherwise(own("counters").list.set_intersection(other("counters")).list.len() > 0),
        ~(begins_alike & (is_beside | (own("first") >= limits.EARLIEST_US))),
    )
    return set(pairs.select("node").collect()["node"])


def _digest(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
