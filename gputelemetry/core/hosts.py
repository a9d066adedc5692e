"""One spelling for a node's name, shared by the readers and the job records."""

import re

_ADDRESS = re.compile(r"\d+(\.\d+){3}")


def short_host(name: str) -> str:
    """Drop the domain, which telemetry often has and Slurm does not.

    >>> short_host("nid001234.example.org"), short_host("192.0.2.7")
    ('nid001234', '192.0.2.7')
    """
    name = name.strip()
    return name if "." not in name or _ADDRESS.fullmatch(name) else name.partition(".")[0]
