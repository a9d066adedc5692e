"""sacct's default output: a header, a line of dashes, and padded cells, of which those that were cut end in `+`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import TypeAlias

import polars as pl

from gputelemetry.files.source import Source
from gputelemetry.records.context import RecordsContext
from gputelemetry.records.formats import headers

_Spans: TypeAlias = tuple[tuple[int, int], ...]

_RULE = re.compile(r" *-++( +-++)++ *")


def sniff(source: Source) -> bool:
    return any(
        _RULE.fullmatch(rule) and headers.names_jobs(_cells(header, _spans(rule)) or [])
        for header, rule in pairwise(line for line in source.head_lines(50) if line.strip())
    )


def read(source: Source, context: RecordsContext) -> Iterator[pl.DataFrame]:
    sections: dict[tuple[str, ...], dict[int, list[str]]] = defaultdict(dict)
    header_lines: dict[tuple[str, ...], int] = {}
    spans: _Spans = ()
    names: tuple[str, ...] = ()
    lines = pairwise(chain(source.lines(), [(0, "")]))
    for (number, text), (_, following) in lines:
        if spans and _is_cut(text, spans) and _is_whole(joined := f"{text}\n{following}", spans):
            text = joined  # at a line break in a name
            next(lines, None)
        if _RULE.fullmatch(following) and headers.names_jobs(header := _cells(text, _spans(following)) or []):
            spans, names = _spans(following), tuple(header)
            header_lines.setdefault(names, number)
        elif not spans or _RULE.fullmatch(text):
            continue
        elif (cells := _cells(text, spans)) is None or (context.is_unfinished(number) and _is_cut(text, spans)):
            context.skip_lines("the cells do not line up with the header", 1, number)
        elif tuple(cells) != names:
            sections[names][number] = cells
    for names, line in header_lines.items():
        yield headers.rows_as_fields(names, sections[names], context, line)


def _spans(rule: str) -> _Spans:
    return tuple(dashes.span() for dashes in re.finditer("-+", rule))


def _is_cut(text: str, spans: _Spans) -> bool:
    """Cells but the id are padded on the left, so a line has its full length even if its end was stripped."""
    return len(text.encode()) < spans[-1][1]


def _is_whole(text: str, spans: _Spans) -> bool:
    return len(text.encode()) - spans[-1][1] in (0, 1) and text[:1].isdigit() and not text.endswith("\n")


def _cells(text: str, spans: _Spans) -> list[str] | None:
    """sacct pads by bytes, and an editor by characters. The gaps between the cells show which it was."""
    for line in (text.encode().decode("latin-1"), text):
        if not "".join(line[end : end + 1] for _, end in spans).strip():
            cells = [line[start:end].strip(" ") for start, end in spans]
            return cells if line == text else [cell.encode("latin-1").decode(errors="replace") for cell in cells]
    return None
