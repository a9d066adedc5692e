"""Choose a reader of job records by a file's content, and run it."""

from pathlib import Path

from gputelemetry.core.errors import NoSamplesError, NotTelemetryError
from gputelemetry.records.batches import Packed, in_blocks
from gputelemetry.records.context import EmptyFileError, NotJobRecordsError, RecordsContext
from gputelemetry.records.formats import delimited, documents, fixed_width, frames, jobcomp, pbs, prolog, scontrol

# Any other text may be a table, whose reader says what is missing if it is not.
_TEXT_READERS = (documents, jobcomp, scontrol, fixed_width, pbs, prolog)


def read_fields(path: Path, context: RecordsContext) -> list[Packed]:
    """The file's tables: a column of text for each field, and the `line` that each record starts on."""
    try:
        with context.open(path) as source:
            if source.is_parquet:
                return in_blocks(frames.read(source, context))
            if source.head.strip() == b"No jobs in the system":  # scontrol's words
                return []
            reader = next((own for own in _TEXT_READERS if own.sniff(source)), delimited)
            return [Packed(context.with_cut_field(fields)) for fields in reader.read(source, context)]
    except NoSamplesError as error:
        raise EmptyFileError(error.cause, error.cure, path) from error
    except NotTelemetryError as error:
        raise NotJobRecordsError(error.cause, error.cure, path) from error
