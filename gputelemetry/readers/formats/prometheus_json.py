"""Series as JSON: answers of Prometheus's query API, and VictoriaMetrics's export of one series a line."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from gputelemetry.core.errors import NoSamplesError, quoted
from gputelemetry.files.json_text import documents, json_head, read_json
from gputelemetry.files.source import LineTooLongError, Source, decode
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.series.catalogue import UNUSED
from gputelemetry.readers.series.points import Points

FORMAT = "Prometheus API JSON"
_SIGN = re.compile(rb'"resultType"\s*:|"metric"\s*:\s*\{|"errorType"\s*:')
# Inside a label these quotes would be escaped, so this only matches the arrays themselves.
_ARRAY = re.compile(rb'(?<!\\)"(values?|timestamps)"\s*:\s*(\[[^{}:]*\])')


def sniff(source: Source) -> bool:
    return bool(_SIGN.search(json_head(source)))


def read(source: Source, context: ReadContext) -> Iterator[pl.DataFrame]:
    points = Points(context)
    first = json_head(source).partition(b"\n")[0]
    if first.startswith(b"{") and b'"metric"' in first and b'"result' not in first:
        context.format = "VictoriaMetrics export"
        _read_lines(source, points, context)
    else:
        points.add(readings_in(read_json(source), points, context))
    if points.is_empty and not context.tally.rows_read:
        raise NoSamplesError("the query found no series.", "Check its metric names, labels and time.", source.path)
    yield from points.samples()


def readings_in(content: bytes, points: Points, context: ReadContext) -> pl.DataFrame:
    """Parse one answer of the query API, or several appended, into readings for `Points.add`."""
    batch = _Batch()
    skeleton = batch.lift_arrays(content)
    found = [entry for document in documents(skeleton, context.name) for entry in _entries(document, context)]
    for number, entry in enumerate(found, 1):
        if not batch.add(entry, number, points):
            context.skip_lines("not a series of numbers", 1, number)
    return batch.frame()


def _entries(document: Any, context: ReadContext) -> Iterator[Any]:
    """Yield the series in an answer, or in any part of one that jq or promtool left."""
    if isinstance(document, list):
        for part in document:
            yield from _entries(part, context)
    elif not isinstance(document, dict) or "metric" in document:
        yield document
    elif document.get("status") == "error":
        cause = f"this is Prometheus's error, not its data: {quoted(document.get('error'), 200)}."
        raise context.error(cause, "Run the query again over a shorter time, or fetch with ingest --prometheus URL.")
    else:
        for key in ("warnings", "infos"):
            for warning in warnings if isinstance(warnings := document.get(key), list) else []:
                context.note(f"Prometheus says: {quoted(warning, 200)}")
        if document.get("warnings") or document.get("isPartial"):
            context.is_partial = True
            context.note("the answer may lack samples, as when one of the server's stores is down. Fetch it again.")
        yield from _entries(document.get("data", document.get("result")), context)


def _read_lines(source: Source, points: Points, context: ReadContext) -> None:
    try:
        for block in source.blocks():
            batch = _Batch()
            for number, line in enumerate(decode(batch.lift_arrays(block.data)).split("\n"), block.first_line):
                if line.strip(" \t\r,") and not batch.add(_parsed_line(line), number, points):
                    context.skip_lines("not a series", 1, number)
            points.add(batch.frame())
    except LineTooLongError as error:
        raise context.error(error.cause, "Export again with max_rows_per_line=100000.", error.line) from error


def _parsed_line(line: str) -> Any:
    try:
        return json.loads(line.strip("\r, "))
    except (ValueError, RecursionError):
        return None


@dataclass
class _Batch:
    """Series whose arrays stay text until polars reads them all at once, so that no reading becomes an object."""

    arrays: list[bytes] = field(default_factory=list)
    series: list[tuple[int, int, int]] = field(default_factory=list)  # number, line and length
    pairs: list[bytes] = field(default_factory=list)
    split_series: list[tuple[int, int, int]] = field(default_factory=list)
    times: list[bytes] = field(default_factory=list)
    values: list[bytes] = field(default_factory=list)

    def lift_arrays(self, content: bytes) -> bytes:
        """Take the arrays of readings out of the JSON, and leave each one's number in its place, on the same lines."""

        def lift(array: re.Match[bytes]) -> bytes:
            self.arrays.append(array[2].translate(None, b'[]" \t\r\n'))
            return b'"%b":{"array":%d}%b' % (array[1], len(self.arrays) - 1, b"\n" * array[0].count(b"\n"))

        return _ARRAY.sub(lift, content)

    def add(self, entry: Any, line: int, points: Points) -> bool:
        """Add the series that a JSON entry holds, and tell whether it held one."""
        try:
            labels = {str(key): str(value) for key, value in entry["metric"].items()}
            values = self.arrays[entry.get("values", entry.get("value"))["array"]]
            times = self.arrays[entry["timestamps"]["array"]] if "timestamps" in entry else None
        except (TypeError, KeyError, AttributeError, IndexError):
            return False
        length = values.count(b",") + 1
        if values and (length % 2 if times is None else length != times.count(b",") + 1):
            return False
        number = points.number(labels)
        if number == UNUSED or not values:
            return True
        if times is None:
            self.series.append((number, line, length // 2))
            self.pairs.append(values)
        else:
            self.split_series.append((number, line, length))
            self.times.append(times)
            self.values.append(values)
        return True

    def frame(self) -> pl.DataFrame:
        pairs = _cells(self.pairs)
        numbers, lines, lengths = np.array(self.series + self.split_series, np.int64).reshape(-1, 3).T
        return pl.DataFrame(
            {
                "series": np.repeat(numbers, lengths),
                "line": np.repeat(lines, lengths),
                "time": _numbers(pairs.gather_every(2).append(_cells(self.times))),
                "value": _numbers(pairs.gather_every(2, 1).append(_cells(self.values))),
            }
        )


def _cells(arrays: list[bytes]) -> pl.Series:
    if not arrays:
        return pl.Series(dtype=pl.String)
    return pl.Series([decode(b",".join(arrays))]).str.split(",").explode()


def _numbers(cells: pl.Series) -> pl.Series:
    """Cast cells to numbers if all are. Otherwise leave them to the slower readers, which count what is wrong."""
    numbers = cells.cast(pl.Float64, strict=False)
    return cells if numbers.has_nulls() else numbers
