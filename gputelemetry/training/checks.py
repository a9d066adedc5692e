"""Check the numbers and names that users pass as arguments."""

import math
from collections.abc import Collection
from numbers import Real
from typing import Any

from gputelemetry.core.errors import TelemetryError, quoted


def number(name: str, value: Any, *, least: float = 0, most: float = 1e18) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        limit = f"from {least:g} to {most:g}" if most < 1e18 else f"of at least {least:g}"
        raise TelemetryError(f"{name} is {quoted(value)}.", f"Give a number {limit}.")
    return float(value)


def count(name: str, value: Any, *, least: int = 1) -> int:
    if (checked := number(name, value, least=least)) != math.floor(checked):
        raise TelemetryError(f"{name} is {quoted(value)}.", "Give a whole number.")
    return int(checked)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in options:
        raise TelemetryError(f"there is no {name} {quoted(value)}.", f"Choose from {', '.join(options)}.")
    return value.lower()
