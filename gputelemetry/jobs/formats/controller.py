"""What Slurm's text and JSON have in common: its ids, and the GPUs that the controller says each node gave."""

import re
from collections import Counter
from collections.abc import Iterable

from gputelemetry.jobs import gpu_ids, hostlist
from gputelemetry.jobs.times import STILL_RUNNING

_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?gpu((?::[^(,:]*+)*+)\(IDX:([\d,-]+)\)")


def job_id(raw: str | None, array: str | None, task: str | None, het: str | None, offset: str | None) -> str | None:
    """The id as sacct prints it.

    >>> job_id("123", "120", "0", None, None), job_id("131", "0", None, "130", "1"), job_id("7", "0", "0", "0", "0")
    ('120_0', '130+1', '7')
    """
    if array not in (None, "", "0") and task:
        return f"{array}_{task}"
    return f"{het}+{offset}" if het not in (None, "", "0") and offset else raw


def add_gres(row: dict[str, str | None], details: Iterable[tuple[str, str]]) -> dict[str, str | None]:
    """Add the GPUs in pairs such as `("n[1-2]", "gpu:a100:2(IDX:0,2)")`, or raise `ValueError` with the reason."""
    ids: list[str] = []
    kinds: Counter[str] = Counter()
    for nodes, gres in details:
        for words, indices in _GPUS.findall(gres):
            found = gpu_ids.on_hosts(gpu_ids.parse(indices), hostlist.expand(nodes))
            kinds[re.sub(r":\d+$", "", words)] += len(found)
            ids += found
            gpu_ids.check_count(len(ids))
    # A site's TRES can leave out the GPUs or their types, and a type is what tells a MIG slice.
    tres = row["alloctres"] or ""
    entries = [] if "gres/gpu:" in tres else [f"gres/gpu{kind}={count}" for kind, count in kinds.items() if kind]
    if ids and "gres/gpu=" not in tres:
        entries.append(f"gres/gpu={len(ids)}")
    return row | {"alloctres": ",".join([tres, *entries]), "gpuids": " ".join(ids)}


def without_forecast(row: dict[str, str | None]) -> dict[str, str | None]:
    """The controller gives the start that it expects for a waiting job, and the time limit as a running one's end."""
    if row["state"] == "PENDING":
        return row | {"start": None}
    # A completing job has ended, and only its epilog runs.
    return row | {"end": None} if row["state"] in STILL_RUNNING else row
