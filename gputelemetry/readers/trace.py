"""Samples outside a store: one job's trace, or whatever `read` is given."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from math import inf

import polars as pl

from gputelemetry.core.errors import NoSamplesError, TelemetryError
from gputelemetry.core.schema import SECOND
from gputelemetry.core.tally import Tally
from gputelemetry.readers.cards import settle_by_cards
from gputelemetry.readers.context import Clock, ReadContext
from gputelemetry.readers.dispatch import pass_over, read_batches, start_reading
from gputelemetry.readers.inputs import Input
from gputelemetry.readers.node_names import refuse_two_domains, shared_nodes, table_of
from gputelemetry.readers.options import ReadOptions
from gputelemetry.readers.trace_format import Remark
from gputelemetry.samples.spill import WaitingRows
from gputelemetry.samples.trace_slices import TracePart, parts_of

ROWS_IN_MEMORY = 1_500_000


@dataclass(frozen=True)
class Trace:
    """Consolidated samples, and what their readers found out on the way."""

    name: str
    parts: list[TracePart]  # in order of time. There is only one, unless the samples wait on disk.
    clock: Clock
    default_interval: int
    user: str | None
    tally: Tally
    remarks: list[list[Remark]]  # the collector's, for each file
    nodes_by_default: set[str]  # what each input's node is called if it names none

    @property
    def samples(self) -> pl.DataFrame:
        """Give all the samples of a trace that was read into memory, and so has one part."""
        (whole,) = self.parts
        return whole.samples()


def read_trace(
    inputs: Iterable[Input], options: ReadOptions, tally: Tally, *, needs_dates: bool = False, may_spill: bool = False
) -> Trace:
    """Read inputs into one trace. With `may_spill`, a large one waits in temporary files, and has several `parts`."""
    inputs, rows = list(inputs), WaitingRows(ROWS_IN_MEMORY if may_spill else inf)
    contexts: dict[str, ReadContext] = {}  # by label, which a server's hours share
    remarks, broken_off = [], []
    for number, item in enumerate(inputs):
        context = start_reading(item, options)
        context.is_lone = len(inputs) == 1 and not needs_dates
        try:
            for batch in read_batches(item, context):
                rows.add(batch.hstack([pl.Series("input", [number], pl.UInt32).new_from_index(0, batch.height)]))
            contexts[item.label] = context
        except TelemetryError as error:
            pass_over(error, item, context, is_alone=len(inputs) == 1)
            broken_off.append(number)
        tally.add(context.tally)
        remarks.append(context.remarks)
    if not contexts:
        raise no_samples(tally)

    refuse_two_domains(set().union(*(context.hosts for context in contexts.values())))
    if (renamed := _namesakes_apart(inputs, contexts)) or broken_off:
        rows.change(partial(_by_input, renamed, broken_off))
    clock = _common_clock(list(contexts.values()))
    if clock is Clock.ZONELESS:
        tally.note("the times have no zone, and are shown as if they were UTC (--tz).")
    # The collector asks the kernel for its host, and files without clock times only seem to be of one time.
    may_join = clock is not Clock.RELATIVE and not any(remarks)
    settle_by_cards(rows, tally, may_join=may_join)
    return Trace(
        name=next(iter(contexts)),
        parts=parts_of(rows, tally),
        clock=clock,
        default_interval=round(max(context.interval for context in contexts.values()) * SECOND),
        user=next((context.user for context in contexts.values() if context.user), None),
        tally=tally,
        remarks=remarks,
        nodes_by_default={context.node for context in contexts.values()},
    )


def no_samples(tally: Tally) -> NoSamplesError:
    reasons = "".join(f"\n  {note}" for note in [*tally.notes, *tally.losses()][:5])
    return NoSamplesError(f"no GPU samples were found.{reasons}", "Check the paths.")


def _by_input(renamed: dict[int, str], broken_off: list[int], rows: pl.DataFrame) -> pl.DataFrame:
    """Rename the nodes of some inputs, and drop the rows of the inputs that were `broken_off` and passed over."""
    node = pl.col("input").replace_strict(renamed, default=pl.col("node"), return_dtype=pl.Categorical)
    return rows.filter(~pl.col("input").is_in(broken_off)).with_columns(node=node)


def _namesakes_apart(inputs: list[Input], contexts: dict[str, ReadContext]) -> dict[int, str]:
    """Give longer node names, by input, to files of one name that were written side by side on several machines."""
    files = {label: context.hostless for label, context in contexts.items() if context.hostless}
    renamed: dict[int, str] = {}
    for level in (1, 2) if len({file.node for file in files.values()}) < len(files) else ():
        shared = shared_nodes(table := table_of(files.values()), table)
        for number, item in enumerate(inputs):
            if item.label in files and files[item.label].node in shared:
                renamed[number] = files[item.label].node = item.node_names[level]
    return renamed


def _common_clock(contexts: list[ReadContext]) -> Clock:
    example = {context.clock or Clock.ABSOLUTE: context for context in contexts}
    if len(example) > 1:
        odd = Clock.RELATIVE if Clock.RELATIVE in example else Clock.ZONELESS
        other = next(context for clock, context in example.items() if clock is not odd)
        cure = "Read them one at a time." if odd is Clock.RELATIVE else "Give its zone with --tz."
        raise example[odd].error(f"this file has {odd.value}, so it cannot be lined up with {other.name}.", cure)
    return next(iter(example))
