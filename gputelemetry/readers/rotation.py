"""Logs that logrotate or LDMS has renamed: what they were called, and which came first."""

import glob
import re
from pathlib import Path

from gputelemetry.files.paths import COMPRESSED

_ROTATED = re.compile(rf"(?s)(?P<name>.+?)(?:[.-](?P<date>\d{{8,}}|\d{{4}}-\d\d-\d\d)|\.(?P<count>\d+))?{COMPRESSED}")


def unrotated(path: Path) -> Path:
    """Give a log's path without what rotation and compression added to its name.

    >>> [unrotated(Path(name)).name for name in ("n7.csv.2.gz", "n7.csv-20260301", "dcgm.1772323200", "n-7")]
    ['n7.csv', 'n7.csv', 'dcgm', 'n-7']
    """
    return path.with_name(_parts(path)["name"])


def older_copies(path: Path) -> list[Path]:
    """List the files that the same log filled before this one, the latest first."""
    log = unrotated(path)
    copies = (copy for copy in path.parent.glob(f"{glob.escape(log.name)}?*") if unrotated(copy) == log)
    return sorted((copy for copy in copies if _age(copy) > _age(path)), key=_age)


def _age(path: Path) -> int:
    parts = _parts(path)
    return -int(parts["date"].replace("-", "")) if parts["date"] else int(parts["count"] or -(2**63))


def _parts(path: Path) -> re.Match[str]:
    parts = _ROTATED.fullmatch(path.name)
    assert parts, "any name matches"
    return parts
