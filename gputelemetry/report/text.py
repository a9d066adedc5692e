"""Keep users' text harmless on a terminal."""

import re

# Control characters, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object, *, keep_lines: bool = False) -> str:
    r"""Spell out what a terminal would obey.

    >>> print(printable("job\x1b[2J"))
    job\x1b[2J
    """
    lines = str(text).split("\n") if keep_lines else [str(text)]
    return "\n".join(_UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], line) for line in lines)
