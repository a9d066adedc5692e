"""Parse JSON within limits, and say where it is wrong."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from gputelemetry.core import limits
from gputelemetry.files.source import Source, decode
from gputelemetry.readers.context import ReadContext

_JSON_START = re.compile(rb'\s*+(?:[^\s{\[][^\n{\[]{0,200}+\n\s*+){0,5}+(?=\{\s*["}]|\[\s*[\[\]{])')
_BETWEEN_DOCUMENTS = re.compile(r"[\s\ufeff]*")


def json_head(source: Source) -> bytes:
    """The file's head from where JSON starts, perhaps under a few lines of title; empty if it does not."""
    start = _JSON_START.match(source.head)
    return source.head[start.end() :] if start else b""


def read_whole(source: Source, context: ReadContext) -> bytes:
    content = source.read_all(limits.JSON_DOCUMENT_BYTES)
    if content is None:
        cause = f"this JSON document is larger than the limit of {limits.JSON_DOCUMENT_BYTES // 2**20} MiB."
        raise context.error(cause, "Export it in parts, as Parquet, or as one object a line.")
    title = content[: len(source.head) - len(json_head(source))]
    return b"\n" * title.count(b"\n") + content[len(title) :] if title.strip() else content


def check_depth(content: bytes, context: ReadContext) -> None:
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, bytes(set(range(256)) - set(b'"[]{}'))), np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~is_quote & ~np.logical_xor.accumulate(is_quote)]
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > limits.JSON_DEPTH:
        cause = f"this JSON is nested deeper than the limit of {limits.JSON_DEPTH} levels."
        raise context.error(cause, "Give flat rows, one for each GPU and moment.")


def documents(content: bytes, context: ReadContext) -> Iterator[Any]:
    """Each document in turn: appending one export to another leaves several."""
    text, at, decoder = decode(content), 0, json.JSONDecoder()
    while (gap := _BETWEEN_DOCUMENTS.match(text, at)) and gap.end() < len(text):
        try:
            document, at = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            rest = text[error.pos :].rstrip()
            is_cut = not rest or (not rest.endswith(("}", "]")) and "`" not in rest)
            cause = "the JSON is cut short." if is_cut else f"not valid JSON: {error.msg.lower()}."
            raise context.error(cause, "Export or copy the file again.", error.lineno) from error
        except ValueError as error:
            raise context.error(f"not valid JSON: {error}.", "Export the file again.") from error
        yield document
