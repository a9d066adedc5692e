"""Choose a reader by a file's content, and run it."""

from collections.abc import Callable, Iterator

import polars as pl

from gputelemetry.errors import NoSamplesError, NotTelemetryError, TelemetryError
from gputelemetry.readers import collected, dcgmi, frames, json_rows, ldms, tegrastats, text_table
from gputelemetry.readers.inputs import Input
from gputelemetry.readers.reading import Reading, ReadOptions
from gputelemetry.readers.source import Source

_TEXT_READERS = (collected, tegrastats, json_rows, ldms, dcgmi, text_table)


def start_reading(item: Input, options: ReadOptions) -> Reading:
    # A dot would later be taken for the start of a domain.
    return Reading(str(item.path or "data frame"), item.label.replace(".", "_"), options)


def read_batches(
    item: Input, reading: Reading, on_progress: Callable[[int], None] = lambda position: None
) -> Iterator[pl.DataFrame]:
    """Yield an input's samples, cleaned but in the order and with the repeats that they came in."""
    is_resumed, found = reading.bookmark is not None, False
    for batch in _read_file(item, reading, on_progress) if item.path else frames.read_frame(item.content, reading):
        if batch.height:
            found = True
            yield batch
    if not found and not is_resumed:
        if losses := reading.tally.losses():
            cure = "Check that the rows match the header, and that the file is whole."
            raise NoSamplesError(f"no row could be read: {'; '.join(losses)}.", cure, reading.name)
        raise NoSamplesError("there is a header, but no samples.", "Check how it was recorded.", reading.name)
    reading.tally.files_read += 1


def _read_file(item: Input, reading: Reading, on_progress: Callable[[int], None]) -> Iterator[pl.DataFrame]:
    with Source(item.content) as source:
        if frames.sniff(source):
            batches = frames.read(source, reading)
        else:
            source.require_text()
            batches = next(reader for reader in _TEXT_READERS if reader.sniff(source)).read(source, reading)
        for batch in batches:
            yield batch
            on_progress(source.position)
        if source.cut_short:
            reading.note("the compressed file is cut short; what came before the cut was read.")


def pass_over(error: TelemetryError, item: Input, reading: Reading, *, is_alone: bool) -> None:
    """Note an input that gave no samples and go on; but raise if the user meant this very file."""
    excusable = isinstance(error, NoSamplesError) or (isinstance(error, NotTelemetryError) and item.in_folder)
    if not excusable or (is_alone and not item.in_folder):
        raise error
    reading.tally.files_skipped += 1
    reading.note(f"passed over: {error.cause}")
