"""`read`: any supported files as one frame of samples."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from gputelemetry.core.errors import warn
from gputelemetry.core.schema import to_public
from gputelemetry.core.tally import Tally
from gputelemetry.readers.context import ReadOptions
from gputelemetry.readers.inputs import find_inputs
from gputelemetry.readers.mapping import GivenMap
from gputelemetry.readers.trace import read_trace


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
