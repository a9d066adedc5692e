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

_Bounds: TypeAlias = tuple[tuple[int, int], ...]

_RULE = re.compile(r" *-++( +-++)++ *")


def sniff(source: Source) -> bool:
    return any(
        _RULE.fullmatch(rule) and headers.names_jobs(_cells(header, _cell_bounds(rule)) or [])
        for header, rule in pairwise(line for line in source.head_lines(50) if line.strip())
    )


def read(source: Source, context: RecordsContext) -> Iterator[pl.DataFrame]:
    sections: dict[tuple[str, ...], dict[int, list[str]]] = defaultdict(dict)
    header_lines: dict[tuple[str, ...], int] = {}
    bounds: _Bounds = ()
    names: tuple[str, ...] = ()
    lines = pairwise(chain(source.lines(), [(0, "")]))
    for (number, text), (_, following) in lines:
        if bounds and _is_cut(text, bounds) and _is_whole(joined := f"{text}\n{following}", bounds):
            text = joined  # at a line break in a name
            next(lines, None)
        if _RULE.fullmatch(following) and headers.names_jobs(header := _cells(text, _cell_bounds(following)) or []):
            bounds, names = _cell_bounds(following), tuple(header)
            header_lines.setdefault(names, number)
        elif not bounds or _RULE.fullmatch(text):
            continue
        elif (cells := _cells(text, bounds)) is None or (context.is_unfinished(number) and _is_cut(text, bounds)):
            context.skip_lines("the cells do not line up with the header", 1, number)
        elif tuple(cells) != names:
            sections[names][number] = cells
    for names, line in header_lines.items():
        yield headers.rows_as_fields(names, sections[names], context, line)


def _cell_bounds(rule: str) -> _Bounds:
    return tuple(dashes.span() for dashes in re.finditer("-+", rule))


def _is_cut(text: str, bounds: _Bounds) -> bool:
    """Tell whether a line is too short. Cells are padded on the left, so even a stripped line has its full length."""
    return len(text.encode()) < bounds[-1][1]


def _is_whole(text: str, bounds: _Bounds) -> bool:
    return len(text.encode()) - bounds[-1][1] in (0, 1) and text[:1].isdigit() and not text.endswith("\n")


def _cells(text: str, bounds: _Bounds) -> list[str] | None:
    """Cut a line into cells, or give None if they do not line up. sacct pads by bytes, and an editor by characters."""
    for line in (text.encode().decode("latin-1"), text):
        if not "".join(line[end : end + 1] for _, end in bounds).strip():
            cells = [line[start:end].strip(" ") for start, end in bounds]
            return cells if line == text else [cell.encode("latin-1").decode(errors="replace") for cell in cells]
    return None
