"""Slurm's compressed host lists."""

import math
import re
from itertools import groupby, product

from gputelemetry.core import limits

_NAME = re.compile(r"(?:[\w.-]++|\[[0-9,-]++\])++")
_LIST = re.compile(rf"{_NAME.pattern}(?:,{_NAME.pattern})*+")
_BRACKETS = re.compile(r"\[(.*?)\]")
_LONGEST_NAME = 255


def expand(hostlist: str) -> list[str]:
    """List the hosts, or raise `ValueError` with the reason why not.

    >>> expand("nid[008-010,020],login2")
    ['nid008', 'nid009', 'nid010', 'nid020', 'login2']
    >>> expand("r[1-2]n[9-10]")
    ['r1n9', 'r1n10', 'r2n9', 'r2n10']
    """
    if count(hostlist) > limits.HOSTS_PER_JOB:
        raise ValueError(f"the node list has more than the limit of {limits.HOSTS_PER_JOB:,} hosts")
    hosts: list[str] = []
    for name in _NAME.findall(hostlist):
        parts = _BRACKETS.split(name)
        ranges = [_ranges(part) for part in parts[1::2]]
        if sum(map(len, parts[::2])) + sum(max(width for _, width in own) for own in ranges) > _LONGEST_NAME:
            raise ValueError("the node list has a name too long for a host")
        choices = [[part] for part in parts]
        choices[1::2] = [[str(n).zfill(width) for numbers, width in own for n in numbers] for own in ranges]
        hosts += map("".join, product(*choices))
    return list(dict.fromkeys(hosts))


def count(hostlist: str) -> int:
    """Count the hosts, repeats too, without listing them; or raise `ValueError` with the reason why not.

    >>> count("r[1-2]n[1-100000],login2")
    200001
    """
    if not _LIST.fullmatch(hostlist):
        raise ValueError("the node list is malformed or cut short")
    return sum(
        math.prod(sum(len(numbers) for numbers, _ in _ranges(part)) for part in _BRACKETS.findall(name))
        for name in _NAME.findall(hostlist)
    )


def _ranges(brackets: str) -> list[tuple[range, int]]:
    """Read the ranges inside brackets, each with the width to which its lower bound is padded."""
    ranges = []
    for item in brackets.split(","):
        bounds = re.fullmatch(r"(\d{1,12})(?:-(\d{1,12}))?", item)
        if not bounds or int(bounds[2] or bounds[1]) < int(bounds[1]):
            raise ValueError("the node list has a malformed range")
        ranges.append((range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1), len(bounds[1])))
    return ranges


def compress(prefix: str, numbers: list[int], width: int) -> str:
    """Write hosts as Slurm does.

    >>> compress("nid", [1, 2, 3, 7], 3), compress("nid", [7], 3)
    ('nid[001-003,007]', 'nid007')
    """
    groups = [[n for _, n in group] for _, group in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0])]
    ranges = ",".join(f"{own[0]:0{width}}" + (f"-{own[-1]:0{width}}" if own[1:] else "") for own in groups)
    return f"{prefix}[{ranges}]" if numbers[1:] else prefix + ranges
