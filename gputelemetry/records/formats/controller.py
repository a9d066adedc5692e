"""What Slurm's text and JSON have in common: its ids, and the GPUs that the controller says each node gave."""

import re
from collections import Counter
from collections.abc import Iterable

from gputelemetry.records import gpu_ids, hostlist
from gputelemetry.records.times import NO_TIME, STILL_RUNNING

_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?gpu((?::[^(,:]*+)*+)\(IDX:([\d,-]+)\)")
_SHARDS = re.compile(r"(?:^|,)(?:gres[:/])?(shard|mps)[:(]")


def job_id(raw: str | None, array: str | None, task: str | None, het: str | None, offset: str | None) -> str | None:
    """Put a job's id together as sacct prints it.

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
    shared: set[str] = set()
    for nodes, gres in details:
        shared.update(_SHARDS.findall(gres))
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
    entries += (f"gres/{kind}=1" for kind in sorted(shared))
    return row | {"alloctres": ",".join([tres, *entries]), "gpuids": " ".join(ids)}


def as_accounted(row: dict[str, str | None]) -> dict[str, str | None]:
    """Turn the controller's one record of all a job's runs into that of the latest run, as sacct would give it."""
    # Requeueing submits the job anew, so that time is also the end of the run before.
    row = row | {"requeued": row["submitted"] if row["restarts"] not in (None, "", "0") else None}
    if row["resized"] not in (None, "", *NO_TIME):
        row |= {"start": row["resized"], "elapsed": None}
    # It gives the start that it expects for a waiting job, and the time limit as a running one's end.
    if row["state"] == "PENDING":
        return row | {"start": None}
    # A completing job has ended, and only its epilog runs.
    return row | {"end": None} if row["state"] in STILL_RUNNING else row
