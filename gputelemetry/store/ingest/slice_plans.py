"""Decide which periods share a slice. Each slice has a fixed cost, so one with few rows is joined with others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gputelemetry.core.schema import DAY, HOUR
from gputelemetry.store.state.manifest import SliceEntry

FULL_ROWS = 1_000_000  # a slice with this many takes no further periods
_CHEAP_ROWS = 50_000  # a slice with fewer costs less to write again than to keep apart
_LONGEST_GAP, _LONGEST_SLICE = DAY, 32 * DAY  # so that a stray time does not stretch a slice


@dataclass(frozen=True)
class SlicePlan:
    """Whole periods that are to share a slice, with their number of rows. A plan `is_due` if it is to be written."""

    start: int
    end: int
    rows: int
    is_due: bool

    def __add__(self, later: "SlicePlan") -> "SlicePlan":
        return SlicePlan(self.start, max(self.end, later.end), self.rows + later.rows, self.is_due or later.is_due)


def due_plans(
    slices: Sequence[SliceEntry], new_rows: Mapping[int, int], length: int, *, joins_all: bool
) -> list[SlicePlan]:
    """Plan the slices to write, given how many rows have come for the period that begins at each time.

    A stored slice joins a later plan of at least half its size. So hourly appends leave few slices, and write each row
    only a few times. With `joins_all`, small stored slices join one another too. Periods under an hour stay apart.
    """
    stored = (
        SlicePlan(each.start - each.start % length, each.end + -each.end % length, each.rows, False) for each in slices
    )
    new = (SlicePlan(start, start + length, rows, True) for start, rows in new_rows.items())
    plans: list[SlicePlan] = []
    for plan in sorted([*stored, *new], key=lambda plan: plan.start):
        plans.append(plans.pop() + plan if plans and plan.start < plans[-1].end else plan)

    joined: list[SlicePlan] = []
    for plan in plans:
        while joined and length >= HOUR and _may_join(joined[-1], plan, joins_all):
            plan = joined.pop() + SlicePlan(plan.start, plan.end, plan.rows, True)
        joined.append(plan)
    return [plan for plan in joined if plan.is_due]


def _may_join(earlier: SlicePlan, later: SlicePlan, joins_all: bool) -> bool:
    if later.start - earlier.end > _LONGEST_GAP or later.end - earlier.start > _LONGEST_SLICE:
        return False
    if earlier.is_due and later.is_due:
        return earlier.rows < FULL_ROWS and earlier.rows + later.rows <= 2 * FULL_ROWS
    if joins_all and later.rows < FULL_ROWS / 2:
        return earlier.rows < (FULL_ROWS if earlier.is_due else FULL_ROWS / 2)
    is_worth_it = earlier.rows <= max(2 * later.rows, _CHEAP_ROWS)
    return later.is_due and is_worth_it and earlier.rows + later.rows <= FULL_ROWS
