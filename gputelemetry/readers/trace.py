"""Samples that fit in memory: one job's trace, or whatever `read` is given."""

from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from gputelemetry.core.errors import NoSamplesError, TelemetryError
from gputelemetry.core.schema import SECOND
from gputelemetry.core.tally import Tally
from gputelemetry.readers.cards import by_their_cards
from gputelemetry.readers.context import Clock, ReadContext
from gputelemetry.readers.dispatch import pass_over, read_batches, start_reading
from gputelemetry.readers.inputs import Input
from gputelemetry.readers.namesakes import refuse_two_domains, shared_nodes, table_of
from gputelemetry.readers.options import ReadOptions
from gputelemetry.readers.trace_format import Remark
from gputelemetry.samples.align import aligned
from gputelemetry.samples.consolidate import consolidate


@dataclass(frozen=True)
class Trace:
    """Consolidated samples, and what their readers found out on the way."""

    name: str
    samples: pl.DataFrame
    clock: Clock
    default_interval: int
    user: str | None
    tally: Tally
    remarks: list[list[Remark]]  # the collector's, for each file
    nodes_by_default: set[str]  # what each input's node is called if it names none


def read_trace(inputs: Iterable[Input], options: ReadOptions, tally: Tally, *, needs_dates: bool = False) -> Trace:
    inputs = list(inputs)
    batches_of: dict[str, list[pl.DataFrame]] = {}
    contexts: dict[str, ReadContext] = {}
    remarks = []
    for item in inputs:
        context = start_reading(item, options)
        context.is_lone = len(inputs) == 1 and not needs_dates
        try:
            # A server's hours have one label.
            batches_of[item.label] = [*batches_of.get(item.label, []), *read_batches(item, context)]
            contexts[item.label] = context
        except TelemetryError as error:
            pass_over(error, item, context, is_alone=len(inputs) == 1)
        tally.add(context.tally)
        remarks.append(context.remarks)
    if not batches_of:
        raise no_samples(tally)

    refuse_two_domains(set().union(*(context.hosts for context in contexts.values())))
    for label, node in _namesakes_apart(inputs, contexts).items():
        batches_of[label] = [batch.with_columns(node=pl.lit(node, pl.Categorical)) for batch in batches_of[label]]
    batches = [batch for label in contexts for batch in batches_of.pop(label)]
    clock = _common_clock(list(contexts.values()))
    if clock is Clock.ZONELESS:
        tally.note("the times have no zone, and are shown as if they were UTC (--tz).")
    # The collector asks the kernel for its host, and files without clock times only seem to be of one time.
    may_join = clock is not Clock.RELATIVE and not any(remarks)
    rows = consolidate(by_their_cards(batches, tally, may_join=may_join), tally)
    samples = aligned(rows)
    tally.rows_merged += rows.height - samples.height
    return Trace(
        name=next(iter(contexts)),
        samples=samples,
        clock=clock,
        default_interval=round(max(context.interval for context in contexts.values()) * SECOND),
        user=next((context.user for context in contexts.values() if context.user), None),
        tally=tally,
        remarks=remarks,
        nodes_by_default={context.node for context in contexts.values()},
    )


def no_samples(tally: Tally) -> NoSamplesError:
    reasons = "".join(f"\n  {note}" for note in tally.notes[:5])
    return NoSamplesError(f"no GPU samples were found.{reasons}", "Check the paths.")


def _namesakes_apart(inputs: list[Input], contexts: dict[str, ReadContext]) -> dict[str, str]:
    """Longer node names, by label, for files of one name that were written side by side on several machines."""
    files = {label: context.hostless for label, context in contexts.items() if context.hostless}
    renamed: dict[str, str] = {}
    for level in (1, 2) if len({file.node for file in files.values()}) < len(files) else ():
        shared = shared_nodes(table := table_of(files.values()), table)
        for item in inputs:
            if item.label in files and files[item.label].node in shared:
                renamed[item.label] = files[item.label].node = item.node_names[level]
    return renamed


def _common_clock(contexts: list[ReadContext]) -> Clock:
    example = {context.clock or Clock.ABSOLUTE: context for context in contexts}
    if len(example) > 1:
        odd = Clock.RELATIVE if Clock.RELATIVE in example else Clock.ZONELESS
        other = next(context for clock, context in example.items() if clock is not odd)
        cure = "Read them one at a time." if odd is Clock.RELATIVE else "Give its zone with --tz."
        raise example[odd].error(f"this file has {odd.value}, so it cannot be lined up with {other.name}.", cure)
    return next(iter(example))
