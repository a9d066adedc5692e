"""What a job was given and what it asked for, from Slurm's TRES and constraint strings."""

import re

from gputelemetry.core.mig import share_of_profile

_GPU_ENTRY = re.compile(r"(?:^|,)\s*gres/gpu(?::([^=,]*))?=([^,]*)", re.IGNORECASE)
_SHARED_ENTRY = re.compile(r"(?:^|,)\s*gres/(shard|mps)(?::[^=,]*)?=[1-9]")

SHARED_KINDS = ("shard", "mps")  # these stand for the model of a job that has part of one card on each node
_MOST_GPUS = 10**8  # far more than any machine has, and well within 32 bits


def gpus_in(tres: str) -> tuple[int, str | None]:
    """Count the GPUs over all nodes, and name their type if there is just one.

    >>> gpus_in("cpu=256,gres/gpu:a100=8,gres/gpu=8,gres/gpumem=40G")
    (8, 'a100')
    >>> gpus_in("gres/gpu:a100=2,gres/gpu:v100=1")
    (3, None)

    MIG slices must stay recognisable, so a mix that has one is named in full.

    >>> gpus_in("gres/gpu:1g.5gb=2,gres/gpu:3g.20gb=1")
    (3, '1g.5gb=2,3g.20gb=1')

    So must parts of a card that other jobs use too. A job has them on one card of each node.

    >>> gpus_in("gres/shard=4")
    (1, 'shard')
    """
    if tres.endswith("+"):
        raise ValueError("AllocTRES is cut short")
    counts = {kind: _count(count.strip()) for kind, count in _GPU_ENTRY.findall(tres)}
    kinds = [kind for kind in counts if kind]
    total = counts.get("", sum(counts.values()))
    if not total and (shared := _SHARED_ENTRY.search(tres)):
        return 1, shared[1]
    if total >= _MOST_GPUS:
        raise ValueError("the GPU count in AllocTRES is impossible")
    if len(kinds) > 1 and any(map(share_of_profile, kinds)):
        return total, ",".join(f"{kind}={counts[kind]}" for kind in kinds)
    return total, kinds[0] if len(kinds) == 1 else None


def share_of_a_card(gpu_model: str) -> float:
    """Give the share of a card's multiprocessors that each GPU of a Slurm GPU type has, on average.

    >>> share_of_a_card("a100_7g.40gb"), share_of_a_card("2g.12gb"), share_of_a_card("a30=1,1g.6gb=2")
    (1.0, 0.5, 0.5)
    """
    cards, gpus = 0.0, 0
    for kind, _, written in (entry.partition("=") for entry in gpu_model.lower().split(",")):
        count, share = int(written) if re.fullmatch("[0-9]{1,9}", written) else 1, share_of_profile(kind)
        cards, gpus = cards + count * (share.compute if share else 1), gpus + count
    return cards / max(gpus, 1)


def _count(text: str) -> int:
    if not (count := re.fullmatch(r"([0-9]{1,8}(?:\.[0-9]{1,8})?)(K?)", text)):
        raise ValueError("the GPU count in AllocTRES is unreadable")
    return round(float(count[1]) * (1024 if count[2] else 1))


def hbm_requested_mib(constraints: str) -> float | None:
    """Give the GPU memory that a constraint asks for. Among alternatives it is the least, which would have done.

    >>> hbm_requested_mib("gpu&hbm80g"), hbm_requested_mib("gpu")
    (81920.0, None)
    """
    sizes = re.findall(r"(?<![a-z0-9!])hbm_?([0-9]{1,4})gb?(?![a-z0-9])", constraints.lower())
    return min(map(float, sizes)) * 1024 if sizes else None
