"""Write and read the step log, a CSV file with a line for each training step. Later releases must read it too."""

import errno
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from gputelemetry.core.errors import TelemetryError
from gputelemetry.training.other_columns import other_columns, warn_of_unused
from gputelemetry.training.tables import UserTable

# The times are not last, so that a line cut short inside one of them lacks a cell and is noticed.
STEPS = pl.Schema(
    {
        **dict.fromkeys(("epoch", "step"), pl.Int64()),
        **dict.fromkeys(("start_s", "wait_s", "compute_s"), pl.Float64()),
        **dict.fromkeys(("workers", "cores", "sms"), pl.Int64()),
    }
)
_HEADER = ",".join(STEPS).encode()
_LINE = "%.0f,%.0f,%.6f,%.6f,%.6f,%.0f,%.0f,%.0f\n"
_TAIL_BYTES = 2**16


def start_log(path: Path) -> int:
    """Make the file, or check that it is a step log, and give the number of its next epoch."""
    try:
        with path.open("a+b") as file:
            if not (size := file.seek(0, os.SEEK_END)):
                file.write(_HEADER + b"\n")
                return 0
            file.seek(0)
            if file.readline(len(_HEADER) + 2).strip() != _HEADER:
                raise TelemetryError("this file exists and is not a step log.", "Choose another name.", path, 1)
            file.seek(max(size - _TAIL_BYTES, 0))
            epochs = re.findall(rb"\n(\d+),", file.read())
    except OSError as error:
        raise TelemetryError(f"cannot be written: {error.strerror}.", "Check the folder.", path) from error
    return int(epochs[-1]) + 1 if epochs else 0


def append(path: Path, values: Sequence[float]) -> None:
    """Append rows of `STEPS`, with NaN for unknown. This avoids polars, whose threads do not mix with forks."""
    lines = _LINE * (len(values) // len(STEPS)) % tuple(values)
    with path.open("a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 1, 0))
        # A crash may have cut the last line short, and the file may have been removed.
        opening = {b"": _HEADER + b"\n", b"\n": b""}.get(file.read(1), b"\n")
        content = opening + lines.replace("nan", "").encode()
        if file.write(content) != len(content):
            file.truncate(size)  # so that a later try does not write some steps twice
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def read_steps(given: Any) -> pl.DataFrame:
    """Read and check a step log. Only `wait_s` and `compute_s` are needed, so a log of the user's own serves too."""
    table = UserTable(given, "the step log", ("wait_s", "compute_s"), also=list(STEPS), is_log=True)
    steps = pl.DataFrame(
        [
            table.numbers("epoch", whole=True, optional="epoch" not in table).fill_null(0),
            table.numbers("start_s", optional="start_s" not in table, most=1e10),
            *(table.numbers(name, most=1e9) for name in ("wait_s", "compute_s")),
            table.numbers("workers", whole=True, optional=True),
            *(table.numbers(name, whole=True, optional=True, positive=True) for name in ("cores", "sms")),
        ]
    )
    if "step" in table and "epoch" in table:
        is_first = steps.select("epoch", table.numbers("step", whole=True)).to_struct().is_first_distinct()
        if not is_first.all():
            cause = "this step of this epoch is in the log twice, as when two processes write to one file."
            raise table.error(cause, "Give each rank a log of its own.", (~is_first).arg_true()[0])
    warn_of_unused(other_columns(table, STEPS), table.what)
    return steps.sort("epoch", "start_s", maintain_order=True)
