"""Choose a reader of job records by a file's content, and run it."""

from pathlib import Path

import polars as pl

from gputelemetry.core.errors import NoSamplesError, NotTelemetryError
from gputelemetry.jobs.context import NotJobRecordsError, RecordsContext
from gputelemetry.jobs.formats import delimited, documents, fixed_width, frames, prolog, scontrol

_TEXT_READERS = (documents, scontrol, fixed_width, prolog, delimited)


def read_fields(path: Path, context: RecordsContext) -> list[pl.DataFrame]:
    """The file's tables: a column of text for each field, and the `line` that each record starts on."""
    try:
        with context.open(path) as source:
            if source.is_parquet:
                return [frames.read(source, context)]
            if source.head.strip() == b"No jobs in the system":  # scontrol's words
                return []
            return list(next(reader for reader in _TEXT_READERS if reader.sniff(source)).read(source, context))
    except (NoSamplesError, NotTelemetryError) as error:
        raise NotJobRecordsError(error.cause, error.cure, path) from error
