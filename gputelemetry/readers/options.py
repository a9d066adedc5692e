"""The reading options: what the user tells us because a file does not. Public functions take them as keywords."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Self, TypedDict, TypeVar, get_args

from gputelemetry.core import limits
from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.files.spelling import listed_names
from gputelemetry.files.times import check_zone
from gputelemetry.readers.headers import ColumnMap
from gputelemetry.readers.mapping import GivenMap, parse_map

_Function = TypeVar("_Function", bound=Callable[..., Any])
_DOCS = {
    "tz": 'The zone of times that have no offset, such as "Europe/Oslo".',
    "interval": "Seconds between samples, for a log without times.",
    "gpus": "GPUs in each sweep, for a log without an index.",
    "columns": "The names of the columns, for a log without a header.",
    "column_map": 'What headers that we do not know mean, as in {"Load": "gpu_util:%"}.',
}


class ReadKeywords(TypedDict, total=False):
    """The reading options as keywords, for type checkers."""

    tz: str | None
    interval: float | None
    gpus: int | None
    columns: str | Sequence[str] | None
    column_map: GivenMap | None


@dataclass(frozen=True)
class ReadOptions:
    """The reading options of one call, checked as they are given."""

    tz: str | None = None
    interval: float | None = None
    gpus: int | None = None
    columns: str | Sequence[str] | None = None
    column_map: GivenMap | None = None

    @classmethod
    def given_to(cls, function: Callable[..., Any], keywords: Mapping[str, Any]) -> Self:
        """Take the `**keywords` of a function that `shows_read_options`, and refuse any that it does not show."""
        for name in keywords.keys() - inspect.signature(function).parameters.keys():
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        if self.gpus is not None and not isinstance(self.gpus, Real):
            cure = "Give the number of GPUs in each sweep of a log. To choose some GPUs, give classify only_gpus."
            raise TelemetryError(f"gpus is {quoted(self.gpus)}.", cure)
        check_arguments(ReadOptions.__init__, vars(self))
        check_zone(self.tz)
        _ = self.mapped  # so that a wrong --map is refused before any file is opened
        if self.interval is not None and not 1e-6 <= self.interval <= 86_400:
            raise TelemetryError(f"--interval is {self.interval}.", "Give seconds, above 0 and up to a day.")
        if self.gpus is not None and not 1 <= self.gpus <= limits.GPUS_PER_NODE:
            raise TelemetryError(f"--gpus is {self.gpus}.", f"Give a count from 1 to {limits.GPUS_PER_NODE}.")

    @cached_property
    def mapped(self) -> ColumnMap:
        return parse_map(self.column_map)

    @property
    def column_names(self) -> list[str]:
        return listed_names(self.columns)


def shows_read_options(*, before: str | None = None) -> Callable[[_Function], _Function]:
    """Spell out a function's `**keywords: Unpack[...]` in its signature and its docstring's Args, for `help()`.

    They go before the argument named, or else last. The function is not wrapped, so its warnings point at its caller.
    """

    def spell_out(function: _Function) -> _Function:
        signature = inspect.signature(function)
        *own, keywords = signature.parameters.values()
        types = get_args(keywords.annotation)[0].__annotations__
        added = [inspect.Parameter(name, keywords.KEYWORD_ONLY, default=None, annotation=types[name]) for name in types]
        at = list(signature.parameters).index(before or keywords.name)
        vars(function)["__signature__"] = signature.replace(parameters=[*own[:at], *added, *own[at:]])
        lines = "".join(rf"\g<indent>{name}: {_DOCS[name]}\n" for name in types)
        function.__doc__ = re.sub(r"(?P<indent> *)\*\*keywords: .*\n", lines, function.__doc__ or "")
        return function

    return spell_out
