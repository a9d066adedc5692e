"""Parse JSON within limits, say where it is wrong, and take values out of documents of unknown shape."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from gputelemetry.core import limits
from gputelemetry.core.errors import TelemetryError
from gputelemetry.files.source import Source, decode

_JSON_START = re.compile(rb'\s*+(?:[^\s{\[][^\n{\[]{0,200}+\n\s*+){0,5}+(?=\{\s*["}]|\[\s*[\[\]{])')
_BETWEEN_DOCUMENTS = re.compile(r"[\s,`\x1a]*")  # backticks close a block of Markdown


def json_head(source: Source) -> bytes:
    """Give the file's head from where JSON starts, perhaps under a few lines of title; or nothing if it is not JSON."""
    start = _JSON_START.match(source.head)
    return source.head[start.end() :] if start else b""


def read_json(source: Source, cure: str = "Export it in parts, as Parquet, or as one object a line.") -> bytes:
    """Read a whole JSON file, with blank lines in place of any title. `cure` is the advice if the file is too large."""
    content = source.read_all(limits.JSON_DOCUMENT_BYTES, "JSON", cure)
    title = content[: len(source.head) - len(json_head(source))]
    return b"\n" * title.count(b"\n") + content[len(title) :] if title.strip() else content


def documents(content: bytes, path: str | Path, object_hook: Callable[..., Any] | None = None) -> Iterator[Any]:
    """Yield each JSON document in the content. Appending one export to another leaves several."""
    text, at, decoder = decode(content), 0, json.JSONDecoder(object_hook=object_hook, strict=False)
    del content
    while (gap := _BETWEEN_DOCUMENTS.match(text, at)) and gap.end() < len(text):
        try:
            document, at = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            is_cut = not text[error.pos :].rstrip().endswith(("}", "]"))
            cause = "the JSON is cut short." if is_cut else f"not valid JSON: {error.msg.lower()}."
            raise TelemetryError(cause, "Export or copy the file again.", path, error.lineno) from error
        except RecursionError as error:
            raise too_deep(path) from error
        except ValueError as error:
            raise TelemetryError(f"not valid JSON: {error}.", "Export the file again.", path) from error
        yield document


def too_deep(path: str | Path) -> TelemetryError:
    return TelemetryError("this JSON is nested too deep.", "Check that it is the right file, and give flat rows.", path)


def are_rows(rows: Any) -> bool:
    return isinstance(rows, list) and all(isinstance(row, dict) for row in rows)


def keys_of(rows: Sequence[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for keys in dict.fromkeys(map(tuple, rows)) for name in keys))


def frame_of(rows: Sequence[dict[str, Any]]) -> pl.DataFrame:
    """Make a frame of JSON rows.

    A column is text unless all its cells are numbers, so one odd cell spoils no others.
    """
    return pl.DataFrame([_column(name, [row.get(name) for row in rows]) for name in keys_of(rows)])


def _column(name: str, cells: list[Any]) -> pl.Series:
    kinds = set(map(type, cells)) - {type(None)}
    try:
        if kinds <= {int, float}:
            return pl.Series(name, cells, dtype=pl.Int64 if kinds == {int} else pl.Float64)
        if kinds in ({str}, {bool}):
            return pl.Series(name, cells).cast(pl.String)
    except (TypeError, OverflowError, ValueError):
        pass
    return pl.Series(name, [cell if cell is None else _encodable(cell) for cell in cells], dtype=pl.String)


def member(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def text_of(value: Any) -> str | None:
    """Give a JSON value as the text that a command would print. From 23.02 on, Slurm wraps numbers that can be unset.

    >>> text_of({"set": True, "number": 3}), text_of({"set": False, "number": 0}), text_of(4.0), text_of(["a", "b"])
    ('3', None, '4', 'a,b')
    """
    if isinstance(value, dict):
        value = value.get("number") if value.get("set", True) and not value.get("infinite") else None
    if isinstance(value, list):
        return ",".join(text for item in value if not isinstance(item, list) and (text := text_of(item)))
    if isinstance(value, float):
        return None if value != value else str(int(value) if value.is_integer() else value)
    return _encodable(value) if isinstance(value, str | int) else None


def _encodable(value: object) -> str:
    """Give a value's text without lone surrogates, which JSON can spell and UTF-8 cannot. Lists and dicts stay JSON."""
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    return text.encode(errors="replace").decode()
