"""The PromQL selectors that find dcgm-exporter's series."""

import json
import re
from collections.abc import Sequence

from gputelemetry.core.counters import COUNTERS
from gputelemetry.readers.headers import ColumnMap
from gputelemetry.readers.series.places import LOOPBACK

FIELDS = [name for counter in COUNTERS.values() for name in counter.exporter.split()]
_MINOR_NUMBER = "FI_DEV_(GPU_)?MINOR_NUMBER"
_HOST_LABELS = ("node", "Hostname", "hostname", "host", "instance")  # in the order in which the reader prefers them


def selectors(matchers: str, hosts: Sequence[str], mapped: ColumnMap, mapped_labels: Sequence[str]) -> list[str]:
    """Selectors that together find each wanted series once.

    A range selector cannot say "this label or that", so with `hosts` there is one for each label that may name them.
    """
    names = [f"DCGM_({'|'.join([*FIELDS, _MINOR_NUMBER])})"]
    names += [_literal(name) for name, column in mapped.items() if column and column.meaning in COUNTERS]
    common = [_matches("__name__", f"(?i){'|'.join(names)}"), *filter(None, [matchers])]
    if not hosts:
        return [f"{{{','.join(common)}}}"]
    any_host = f"({'|'.join(map(_literal, hosts))})([.:].*)?"
    labels = list(dict.fromkeys([*mapped_labels, *_HOST_LABELS]))
    unnamed = [_matches(label, f"|{LOOPBACK}") for label in labels]
    return [
        "{" + ",".join([*common, *unnamed[:at], _matches(label, any_host)]) + "}" for at, label in enumerate(labels)
    ]


def _matches(label: str, pattern: str) -> str:
    return f"{label}=~{json.dumps(pattern)}"


def _literal(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
