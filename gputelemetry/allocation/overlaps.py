"""Settle overlapping claims on one resource: the later start owns the overlap."""

import numpy as np
import polars as pl

from gputelemetry.core.arrays import ranges


def without_overlaps(claims: pl.DataFrame) -> pl.DataFrame:
    """Trim or split claims (`resource`, `from`, `to`, `job`, ...) so that none overlaps another.

    >>> claims = pl.DataFrame({"resource": [0, 0], "from": [10, 11], "to": [14, 13], "job": [0, 1]})
    >>> without_overlaps(claims).sort("from").rows()
    [(0, 10, 11, 0), (0, 11, 13, 1), (0, 13, 14, 0)]
    """
    resource = claims["resource"].to_numpy()
    # Claims mostly come in order of start, and then a stable sort of 16-bit keys is all the sorting needed.
    order = np.argsort(claims["from"].to_numpy(), kind="stable")
    keys = resource.astype(np.uint16) if resource.max(initial=0) < 2**16 else resource
    order = order[np.argsort(keys[order], kind="stable")]
    resource, since, until = (claims[name].to_numpy()[order] for name in ("resource", "from", "to"))
    # If any claims on a resource overlap, then two neighbours do.
    clashes = (resource[1:] == resource[:-1]) & (since[1:] < until[:-1])
    if not clashes.any():
        return claims
    contested = pl.col("resource").is_in(pl.Series(resource[1:][clashes]).implode())
    return pl.concat([claims.filter(~contested), _settled(claims.filter(contested).sort("resource", "from", "job"))])


def _settled(claims: pl.DataFrame) -> pl.DataFrame:
    """Cut time at every claim's ends, and give each stretch to the last of the claims that cover it."""
    ends = pl.concat([claims.select("resource", time=end) for end in ("from", "to")])
    cut = ends.select(pl.struct("resource", "time").rank("dense") - 1).to_series().to_numpy().astype(np.int64)
    times = np.zeros(cut.max() + 1, np.int64)
    times[cut] = ends["time"].to_numpy()
    first, last = np.split(cut, 2)

    owner = np.full(len(times), -1)
    np.maximum.at(owner, ranges(first, last - first), np.repeat(np.arange(claims.height), last - first))
    starts = np.flatnonzero(np.diff(owner, prepend=-2))
    owned = owner[starts[:-1]] >= 0
    starts, stops = starts[:-1][owned], starts[1:][owned]
    return claims[owner[starts]].with_columns(pl.Series("from", times[starts]), pl.Series("to", times[stops]))
