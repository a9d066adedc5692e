"""Choose a reader of job records by a file's content, and run it."""

from pathlib import Path

import polars as pl

from gputelemetry.core.errors import NoSamplesError, NotTelemetryError
from gputelemetry.files.source import Source
from gputelemetry.jobs.context import NotJobRecordsError, RecordsContext
from gputelemetry.jobs.formats import delimited, documents, fixed_width, frames, prolog, scontrol
from gputelemetry.readers.frames import sniff as is_parquet

_TEXT_READERS = (documents, scontrol, fixed_width, prolog, delimited)


def read_fields(path: Path, context: RecordsContext) -> list[pl.DataFrame]:
    """The file's tables: a column of text for each field, and the `line` that each record starts on."""
    try:
        with Source(path) as source:
            if is_parquet(source):
                return list(frames.read(source, context))
            source.require_text()
            if source.head.strip() == b"No jobs in the system":  # scontrol's words
                return []
            tables = list(next(reader for reader in _TEXT_READERS if reader.sniff(source)).read(source, context))
            if source.cut_short:
                context.note("the compressed file is cut short; what came before the cut was read.")
            return tables
    except (NoSamplesError, NotTelemetryError) as error:
        raise NotJobRecordsError(error.cause, error.cure, path) from error
