"""Rows as JSON: a NERSC export (an array, bare or in an envelope), or one object a line as LDMS sends them."""

import re
from collections.abc import Iterator
from typing import Any

import polars as pl

from gputelemetry.core import limits
from gputelemetry.core.errors import NoSamplesError, NotTelemetryError
from gputelemetry.files.source import Block, Source, decode
from gputelemetry.readers.context import Bookmark, ReadContext
from gputelemetry.readers.delimited import lines_of
from gputelemetry.readers.json_text import check_depth, documents, json_head, read_whole
from gputelemetry.readers.layouts import AnyTable, Tables

FORMAT = "JSON rows"
_LDMS_INTERVAL_S = 10.0


def sniff(source: Source) -> bool:
    return bool(json_head(source))


def read(source: Source, context: ReadContext) -> Iterator[pl.DataFrame]:
    first = decode(json_head(source).partition(b"\n")[0]).strip().rstrip(",")
    is_one_row = first.startswith("{") and first.endswith("}") and not re.search(r'\[\s*\{|"data"\s*:', first)
    tables = Tables(context)
    yield from (_read_lines if is_one_row else _read_documents)(source, tables, context)
    yield from tables.rest()


def _read_documents(source: Source, tables: Tables, context: ReadContext) -> Iterator[pl.DataFrame]:
    check_depth(content := read_whole(source, context), context)
    for document in documents(content, context):
        for cells in _averages(document, tables, context) or [_export(document, tables, context)]:
            yield tables.under(cells.columns).samples(cells, pl.int_range(1, cells.height + 1, eager=True))


def _export(document: Any, tables: Tables, context: ReadContext) -> pl.DataFrame:
    envelope: dict[str, Any] = document if isinstance(document, dict) else {"data": document}
    rows: Any = envelope.get("data")
    if rows is None and isinstance(envelope.get("jobs", envelope.get("entries")), list):
        raise NotTelemetryError("this holds job records, not GPU samples.", "Give it with --jobs.", context.name)
    if not _are_rows(rows):
        cure = 'Give an array of rows such as {"timestamp": ..., "gpu_id": 0, ...}, bare or under "data".'
        raise NotTelemetryError("this JSON is not a list of samples.", cure, context.name)
    if not rows:
        raise NoSamplesError("the list of samples is empty.", "Check the export's job and time.", context.name)
    if isinstance(stated := envelope.get("num_rows"), int) and stated != len(rows):
        context.note(f"the export says that it has {stated:,} rows, but it has {len(rows):,}.")

    if isinstance(user := envelope.get("userid"), str):
        context.user = user
    return _labelled(_frame_of(rows, tables), envelope.get("job_id"), context)


def _averages(document: Any, tables: Tables, context: ReadContext) -> list[pl.DataFrame]:
    """NERSC's `{job id: rows}`, in which each row is a mean over the job's GPUs; nothing for any other document."""
    by_job = document.items() if isinstance(document, dict) else []
    if not all(job[:1].isdigit() and _are_rows(rows) for job, rows in by_job):
        return []
    jobs = {job: _labelled(_frame_of(rows, tables), job, context) for job, rows in by_job if rows}
    if all(context.match(cells.columns).names_gpus for cells in jobs.values()):
        return list(jobs.values())
    if context.options.gpus != 1:
        cause = "each row is a mean over a job's GPUs, so their number, imbalance and total energy cannot be known."
        raise context.error(cause, "Give --gpus 1 to read each job as one average GPU.")
    context.format = "NERSC export of means"
    context.note("each job is read as one average GPU, so its GPU-hours and energy are those of one.")
    return [cells.with_columns(node=pl.lit(job)) for job, cells in jobs.items()]


def _labelled(cells: pl.DataFrame, job: object, context: ReadContext) -> pl.DataFrame:
    """Put the job that the document names on rows that name none."""
    if not isinstance(job, str | int) or "job_id" in context.match(cells.columns).roles:
        return cells
    return cells.with_columns(job_id=pl.lit(str(job)))


def _are_rows(rows: Any) -> bool:
    return isinstance(rows, list) and all(isinstance(row, dict) for row in rows)


def _frame_of(rows: list[dict[str, Any]], tables: Tables) -> pl.DataFrame:
    names = list(dict.fromkeys(name for keys in dict.fromkeys(map(tuple, rows)) for name in keys))
    tables.under(names)  # refuses too many or unknown columns before any is built
    return pl.DataFrame([_column(name, [row.get(name) for row in rows]) for name in names])


def _column(name: str, cells: list[Any]) -> pl.Series:
    """Numbers if all cells are; otherwise text, so that one odd cell is judged alone."""
    kinds = set(map(type, cells)) - {type(None)}
    try:
        if kinds <= {int, float}:
            return pl.Series(name, cells, dtype=pl.Float64 if float in kinds else pl.Int64)
        if kinds == {str}:
            return pl.Series(name, cells, dtype=pl.String)
    except (TypeError, OverflowError, ValueError):
        pass
    text = [cell if cell is None else str(cell).encode(errors="replace").decode() for cell in cells]
    return pl.Series(name, text, dtype=pl.String)


def _read_lines(source: Source, tables: Tables, context: ReadContext) -> Iterator[pl.DataFrame]:
    context.default_interval = _LDMS_INTERVAL_S
    from_ldms = b'"producer"' in source.head or b'"ProducerName"' in source.head
    if context.bookmark and from_ldms and source.is_plain:
        source.resume_at(context.bookmark.offset, context.bookmark.line)
    known: dict[tuple[str, ...], AnyTable] = {}
    for block in source.blocks():
        cells, lines = _parse_lines(block, context)
        if cells.is_empty():
            continue
        names = tuple(cells.columns)
        if known and not tables.known_in(names):
            context.skip_lines("no GPU counters", len(lines), lines[0])
            continue
        if names not in known:
            known[names] = tables.under(names, dcgm=from_ldms)
        yield known[names].samples(cells, lines)
    context.bookmark = Bookmark(source.offset, source.next_line, None) if from_ldms and source.is_plain else None


def _parse_lines(block: Block, context: ReadContext) -> tuple[pl.DataFrame, pl.Series]:
    text = pl.col("text")
    lines = lines_of(block).with_columns(text.str.strip_chars_end(", "))
    # Rows are flat but for a few arrays, so this bounds their depth before any parser meets it.
    is_object = text.str.contains(r"^\s*\{.*\}\s*$") & (text.str.count_matches(r"[\[{]") <= limits.JSON_DEPTH)
    objects = lines.filter(is_object)
    try:
        cells = _parse_objects(objects)
    except pl.exceptions.PolarsError:
        # C's printf writes nan and inf, which JSON does not allow.
        objects = objects.with_columns(text.str.replace_all(r'(?i)(":\s*)-?(nan|inf(inity)?)\b', '$1"nan"'))
        objects = objects.filter(text.str.json_path_match("$").is_not_null())
        try:
            cells = _parse_objects(objects)
        except pl.exceptions.PolarsError as error:
            cause = f"from here on, the lines do not agree on what their keys hold ({error})."
            raise context.error(cause, "Give flat rows of numbers and text.", block.first_line) from error
    if (broken := lines.join(objects, on="line", how="anti", maintain_order="left")).height:
        reason = "last line cut short" if block.unfinished else "not a flat JSON object"
        context.skip_lines(reason, broken.height, broken["line"][0])
    return cells, objects["line"]


def _parse_objects(objects: pl.DataFrame) -> pl.DataFrame:
    if objects.is_empty():
        return pl.DataFrame()
    return pl.read_ndjson(objects["text"].str.join("\n")[0].encode(), infer_schema_length=None)
