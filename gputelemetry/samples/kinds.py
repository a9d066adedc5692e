"""Work out spans where a GPU's counters come at different rates, so that not every row has all of them."""

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Array, Bools, Floats, Ints
from gputelemetry.core.schema import DIRECT_ACTIVITY, INDIRECT_ACTIVITY, SECOND
from gputelemetry.samples.timeline import NEAR, SLOWER, Timeline

# The kinds of counter that a row can have, each with one bit. The direct ones come first, the best of them leading.
KINDS = (*([name] for name in DIRECT_ACTIVITY), INDIRECT_ACTIVITY, ["power_w"], ["energy_j"])
_DIRECT, _INDIRECT, _ELECTRIC = 0b000111, 0b001000, 0b110000


def kinds_in(samples: pl.DataFrame) -> Array:
    """Give each row a bit for each of the `KINDS` of counter that it has."""
    kinds = np.zeros(samples.height, np.uint8)
    for bit, names in enumerate(KINDS):
        if columns := [column for name in names if name in samples and (column := samples[name]).count()]:
            kinds |= 1 << bit
            if all(column.has_nulls() for column in columns):
                lacking = pl.DataFrame(columns).select_seq(pl.arg_where(pl.all_horizontal(pl.all().is_null())))
                kinds[lacking.to_series().to_numpy()] ^= 1 << bit
    return kinds


def spans_by_kind(timeline: Timeline, kinds: Array, default_s: float) -> tuple[Floats, Floats]:
    """Give the seconds that each sample stands for, and those that its activity does: 0 if it has none that counts."""
    spans = timeline.spans_s(default_s)

    def among(is_member: Bools, elsewhere: float) -> Floats:
        if is_member.all():
            return spans.copy()
        own, rows = np.full(len(spans), elsewhere), np.flatnonzero(is_member)
        own[rows] = timeline.only(rows).spans_s(default_s)
        return own

    activity_spans = among(_has_activity(timeline, kinds, spans), 0.0)

    # Where two samplers take turns, a row lasts until its own sampler's next, and not until the other's.
    rows = np.flatnonzero((kinds[:-1] & kinds[1:]) == 0)
    if len(rows := rows[(kinds[rows] > 0) & ~np.isnan(timeline.spacing_s[rows])]):
        present = np.bitwise_or.reduce(kinds[rows])
        families = (family for family in (_DIRECT, _INDIRECT, _ELECTRIC) if family & present)
        spans[rows] = np.min([among((kinds & family) > 0, np.inf)[rows] for family in families], axis=0)
    return spans, activity_spans


def _has_activity(timeline: Timeline, kinds: Array, spans: Floats) -> Bools:
    """Mark the rows whose activity counts.

    A lesser counter fills in for a lost reading of a better one. It does not fill in between the readings of a better
    one that is slower, since the two would take turns. Pipes and DRAM give only a lower bound, and never fill in.
    """
    has_activity: Bools = (kinds & (_DIRECT | _INDIRECT)) > 0
    for bit in (0b001, 0b010):
        rows = np.flatnonzero(((kinds & (2 * bit - 1)) == 0) & has_activity)
        if len(rows) and len(readings := _rows_with(kinds, bit)):
            seconds = timeline.neighbours(rows, range(-2, 4), among=readings)[1]
            spacings = np.diff(seconds, axis=0)
            pace = np.fmin.reduce(spacings)
            is_slower = ((spacings > 0).sum(axis=0) > 1) & (pace > SLOWER * spans[rows])
            has_activity[rows] = ~(is_slower & (np.fmin.reduce(np.abs(seconds)) < SLOWER * pace))
    rows = np.flatnonzero(((kinds & _DIRECT) == 0) & has_activity)
    if len(rows) and len(readings := _rows_with(kinds, _DIRECT)):
        seconds = timeline.neighbours(rows, range(2), among=readings)[1]
        has_activity[rows] = ~(np.fmin.reduce(np.abs(seconds)) <= NEAR / SECOND)
    return has_activity


def _rows_with(kinds: Array, bits: int) -> Ints:
    return np.flatnonzero((kinds & bits) > 0)
