"""Hold the arguments of a public function against its annotations, so that a wrong one fails at once and by name."""

import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from gputelemetry.core.errors import TelemetryError, quoted, without_secrets

_WORDS: dict[Any, str] = {
    str: "text",
    int: "a whole number",
    float: "a number",
    os.PathLike: "a path",
    Mapping: "a dict",
    Sequence: "a list",
    Iterable: "a list",
    Callable: "a function",
}


def check_arguments(function: Callable[..., Any], given: Mapping[str, Any]) -> None:
    """Refuse the arguments that do not fit the function's annotations. Call this first thing, with `locals()`.

    A decorator would make warnings point at itself and not at the caller.
    """
    for name, annotation in function.__annotations__.items():
        if name in given and not _fits(given[name], annotation):
            kinds = (get_origin(kind) or kind for kind in _choices(annotation) if kind is not NoneType)
            words = dict.fromkeys(_WORDS.get(kind) or f"an object of type {kind.__name__}" for kind in kinds)
            if _WORDS[os.PathLike] in words:
                del words[_WORDS[str]]
            value = given[name]
            shown = quoted(value) if isinstance(value, str) else _shown(value)
            raise TelemetryError(f"{name} is {shown}.", f"Give {' or '.join(words)}.")


def _shown(value: Any) -> str:
    """Describe a wrong argument for a message. A list with an address is not shown: a cut could leave its password."""
    is_plain = isinstance(value, Real | list) and without_secrets(repr(value)) == repr(value)
    return reprlib.repr(value) if is_plain else f"of type {type(value).__name__}"


def checked_path(given: str | os.PathLike[str]) -> Path:
    """Give a path, but refuse a URL and an empty name, which pathlib would take for the working folder."""
    if given == "" or "\0" in os.fspath(given):
        raise TelemetryError(f"{quoted(given)} is not a path.", "Name a file or a folder.")
    if address := re.match(r"\s*([A-Za-z][\w+.-]+(?=://)|(?i:https?)(?=:/))", os.fspath(given)):
        cause = f"an address, {address[1]}://..., was given where a path belongs."  # the rest may hold a password
        raise TelemetryError(
            cause, "Name a file or a folder. A Prometheus goes after --prometheus, or in gt.Prometheus."
        )
    return Path(given)


def _choices(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _fits(value: Any, annotation: Any) -> bool:
    choices = _choices(annotation)
    if isinstance(value, str) and any(get_origin(choice) is os.PathLike for choice in choices):
        checked_path(value)
    return any(_is_a(value, choice) for choice in choices)


def _is_a(value: Any, annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    # Anything has a truth value, and a time is read from its text, with an error of its own.
    if kind in (Any, bool, datetime) or not isinstance(kind, type):
        return True
    if kind in (int, float):  # numpy's too; and pandas makes floats of whole numbers
        return isinstance(value, Real) and (kind is float or value % 1 == 0)
    if kind in (Sequence, Iterable):  # a Series will do; an iterator must not be used up here
        items = value if isinstance(value, list | tuple | set) else ()
        is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        return is_list and all(_fits(item, get_args(annotation)[0]) for item in items)
    return isinstance(value, kind)
