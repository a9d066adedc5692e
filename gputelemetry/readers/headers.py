"""Match a table's headers to our columns, forgiving case, punctuation, prefixes and units."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from gputelemetry.readers.counters import COUNTERS, FRACTION, ROLES, TIME_UNITS

_DCGM_PREFIX = re.compile(r"^(nersc ldms dcgm|dcgm fi dev|dcgm fi prof|dcgm) ")
_GPU_GROUP = re.compile(r"(?:^| )gpu ?(\d{1,4})(?: |$)")
_SPELLINGS = {spelling: name for name, counter in COUNTERS.items() for spelling in counter.names}
_ROLES = {word: (role, rank) for role, words in ROLES.items() for rank, word in enumerate(words.split())}


@dataclass(frozen=True)
class Column:
    """A header that we understood.

    `scale` converts its values to our unit. It is `certain` if the header states the unit or DCGM defines it.
    `gpu` is set in a table with a column group per GPU.
    """

    position: int
    header: str
    meaning: str
    scale: float | None = None
    certain: bool = False
    gpu: int | None = None
    rank: int = 0


@dataclass
class Headers:
    names: Sequence[str]
    roles: dict[str, Column] = field(default_factory=dict)
    counters: list[Column] = field(default_factory=list)

    @property
    def names_gpus(self) -> bool:
        """Whether there are counters and a GPU for them. A node's sampler has a MemTotal too."""
        has_gpu = {"gpu", "instance", "gpu_uuid"} & self.roles.keys()
        return any(has_gpu or column.gpu is not None for column in self.counters)

    @property
    def ignored(self) -> list[str]:
        used = {column.position for column in (*self.roles.values(), *self.counters)}
        return [name for position, name in enumerate(self.names) if position not in used and name.strip()]


def match_headers(names: Sequence[str], *, dcgm: bool = False) -> Headers:
    """Find what each header means. With `dcgm`, names are DCGM's own, and so are their units.

    >>> [(c.meaning, c.scale, c.gpu) for c in match_headers(["GPU1_Power (mW)", "util_gpu2 [%]"]).counters]
    [('power_w', 0.001, 1), ('gpu_util', 0.01, 2)]
    """
    headers, taken = Headers(names), set()
    for position, name in enumerate(names):
        if (column := _match(position, name, dcgm)) is None:
            continue
        if column.meaning in ROLES:
            if column.meaning not in headers.roles or column.rank < headers.roles[column.meaning].rank:
                headers.roles[column.meaning] = column
        elif (column.meaning, column.gpu) not in taken:
            taken.add((column.meaning, column.gpu))
            headers.counters.append(column)
    if any(column.gpu is not None for column in headers.counters):
        # Beside column groups, a bare "Power" is the node's or a total, not one GPU's.
        headers.counters = [column for column in headers.counters if column.gpu is not None]
    if "time" not in headers.roles and "date" in headers.roles:
        headers.roles["time"] = headers.roles.pop("date")
    if "gpu" in headers.roles:
        headers.roles.pop("index", None)
    return headers


@lru_cache(maxsize=4096)
def _match(position: int, header: str, dcgm: bool) -> Column | None:
    if len(header) > 200 or re.search(r"[={]|:\s*[\"\[\d]", header):  # a line of JSON or of Prometheus text
        return None
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header).lower().replace("%", " % ").replace("µ", "u")
    text = " ".join(re.findall(r"[a-z0-9%]+", spaced.removesuffix(".value")))
    text, prefixed = _DCGM_PREFIX.subn("", text)
    gpu = None
    if group := _GPU_GROUP.search(text):
        gpu, text = int(group[1]), _GPU_GROUP.sub(" ", text, count=1)
    words = text.split()

    # The last few words may be a unit: "mem used mib", "pcie tx bytes per sec".
    for cut in range(len(words), max(len(words) - 5, 0), -1):
        name, unit = "".join(words[:cut]), "".join(words[cut:])
        if gpu is None and name in _ROLES:
            role, rank = _ROLES[name]
            if not unit or (role == "time" and (unit in TIME_UNITS or unit in ("utc", "iso", "local"))):
                return Column(position, header, role, TIME_UNITS.get(unit), unit == "utc", rank=rank)
        spelling = name if name in _SPELLINGS else name.removeprefix("gpu")
        if meaning := _SPELLINGS.get(spelling):
            counter = COUNTERS[meaning]
            if meaning in ("gpu_util", "mem_util") and prefixed:
                # DCGM_FI_DEV_GPU_UTIL_RATIO is a percentage, whatever its name says.
                return Column(position, header, meaning, 0.01, True, gpu)
            if unit in counter.units:
                return Column(position, header, meaning, counter.units[unit], True, gpu)
            if not unit:
                scale = counter.names[spelling]
                certain = scale is not None and (dcgm or bool(prefixed) or counter.units is not FRACTION)
                return Column(position, header, meaning, scale, certain, gpu)
    return None
