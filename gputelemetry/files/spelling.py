"""The names of columns, without the case and punctuation that people vary."""

import re
from collections.abc import Mapping, Sequence

_MOST_WORDS_IN_A_UNIT = 4  # as in "bytes per second", with one to spare


def words_of(header: str) -> list[str]:
    """Split a header into words in lower case.

    >>> words_of("gpuUtil[%]"), words_of("Time (µs)")
    (['gpu', 'util', '%'], ['time', 'us'])
    """
    return re.findall(r"[a-z0-9]+|%", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header).lower().replace("µ", "u"))


def names_and_units(words: Sequence[str]) -> list[tuple[str, str]]:
    """List each way to split a header's words into a name and a unit, the longest name first.

    >>> names_and_units(["mem", "used", "mib"])
    [('memusedmib', ''), ('memused', 'mib'), ('mem', 'usedmib')]
    """
    return [("".join(words[:cut]), "".join(words[cut:])) for cut in range(len(words), 0, -1)][
        : _MOST_WORDS_IN_A_UNIT + 1
    ]


def ranked(spellings: Mapping[str, str]) -> dict[str, tuple[str, int]]:
    """Turn each meaning's spellings, in order of preference, into each spelling's meaning and rank."""
    return {word: (meaning, rank) for meaning, words in spellings.items() for rank, word in enumerate(words.split())}


def spelling(name: str) -> str:
    """Spell a column's name as we would: in lower case, with underscores between its words and its unit.

    >>> spelling("Time (s)"), spelling("Peak MiB")
    ('time_s', 'peak_mib')
    """
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def listed_names(given: str | Sequence[str] | None) -> list[str]:
    """List the names in an option such as `--columns a,b`."""
    return [name.strip() for name in (given.split(",") if isinstance(given, str) else given or [])]
