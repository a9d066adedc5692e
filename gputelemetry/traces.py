"""Samples that fit in memory: one job's trace, or whatever `read` is given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from gputelemetry.errors import NoSamplesError, TelemetryError, warn
from gputelemetry.readers.dispatch import pass_over, read_batches, start_reading
from gputelemetry.readers.inputs import Input, find_inputs
from gputelemetry.readers.mapping import GivenMap
from gputelemetry.readers.reading import Clock, Reading, ReadOptions
from gputelemetry.samples import consolidate
from gputelemetry.schema import SECOND, to_public
from gputelemetry.tally import Tally


@dataclass(frozen=True)
class Trace:
    """Consolidated samples, and what their readers found out on the way."""

    name: str
    samples: pl.DataFrame
    clock: Clock
    default_interval: int
    user: str | None
    tally: Tally


def read(
    paths: Any,
    *,
    tz: str | None = None,
    interval: float | None = None,
    gpus: int | None = None,
    columns: str | Sequence[str] | None = None,
    column_map: GivenMap | None = None,
) -> pl.DataFrame:
    """Read samples into one frame, sorted by node, GPU and time, with a row for each.

    Whatever was set aside or assumed is reported as a `TelemetryWarning`.

    Args:
        paths: Files, folders or patterns in any supported format; a polars, pandas or Arrow frame; or a `Prometheus`.
        tz: The zone of times that have no offset, such as "Europe/Oslo".
        interval: Seconds between samples, for a log without times.
        gpus: GPUs in each sweep, for a log without an index.
        columns: The names of the columns, for a log without a header.
        column_map: What headers that we do not know mean, as in {"Load": "gpu_util:%"}.
    """
    trace = read_trace(find_inputs(paths), ReadOptions(tz, interval, gpus, columns, column_map), Tally())
    for message in trace.tally.notes + trace.tally.losses():
        warn(message)
    return to_public(trace.samples)


def read_trace(inputs: Iterable[Input], options: ReadOptions, tally: Tally) -> Trace:
    inputs = list(inputs)
    batches: list[pl.DataFrame] = []
    readings: dict[str, Reading] = {}
    for item in inputs:
        reading = start_reading(item, options)
        try:
            batches += read_batches(item, reading)
            readings[item.label] = reading
        except TelemetryError as error:
            pass_over(error, item, reading, is_alone=len(inputs) == 1)
        tally.add(reading.tally)
    if not batches:
        raise no_samples(tally)

    clock = _common_clock(list(readings.values()))
    if clock is Clock.ZONELESS:
        tally.note("the times have no zone, and are shown as if they were UTC (--tz).")
    return Trace(
        name=next(iter(readings)),
        samples=consolidate(batches, tally),
        clock=clock,
        default_interval=round(max(reading.interval for reading in readings.values()) * SECOND),
        user=next((reading.user for reading in readings.values() if reading.user), None),
        tally=tally,
    )


def no_samples(tally: Tally) -> NoSamplesError:
    reasons = "".join(f"\n  {note}" for note in tally.notes[:5])
    return NoSamplesError(f"no GPU samples were found.{reasons}", "Check the paths.")


def _common_clock(readings: list[Reading]) -> Clock:
    example = {reading.clock or Clock.ABSOLUTE: reading for reading in readings}
    if len(example) > 1:
        odd = Clock.RELATIVE if Clock.RELATIVE in example else Clock.ZONELESS
        other = next(reading for clock, reading in example.items() if clock is not odd)
        cure = "Read them one at a time." if odd is Clock.RELATIVE else "Give its zone with --tz."
        raise example[odd].error(f"this file has {odd.value}, so it cannot be lined up with {other.name}.", cure)
    return next(iter(example))
