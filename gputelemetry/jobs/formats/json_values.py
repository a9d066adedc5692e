"""Take values out of JSON of which nothing can be assumed."""

from typing import Any


def member(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def text_of(value: Any) -> str | None:
    """A value as sacct would print it. From 23.02 on, Slurm wraps numbers that can be unset.

    >>> text_of({"set": True, "number": 3}), text_of({"set": False, "number": 0}), text_of(4.0), text_of(["a", "b"])
    ('3', None, '4', 'a,b')
    """
    if isinstance(value, dict):
        value = value.get("number") if value.get("set", True) and not value.get("infinite") else None
    if isinstance(value, list):
        return ",".join(text for item in value if not isinstance(item, list) and (text := text_of(item)))
    if isinstance(value, float):
        return None if value != value else str(int(value) if value.is_integer() else value)
    # JSON can spell half of a surrogate pair, which UTF-8 cannot.
    return str(value).encode(errors="replace").decode() if isinstance(value, str | int) else None
