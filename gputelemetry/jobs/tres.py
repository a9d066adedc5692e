"""What a job was given and what it asked for, from Slurm's TRES and constraint strings."""

import re

_GPU_ENTRY = re.compile(r"(?:^|,)\s*gres/gpu(?::([^=,]*))?=([^,]*)", re.IGNORECASE)


def gpus_in(tres: str) -> tuple[int, str | None]:
    """Count the GPUs over all nodes, and name their type if there is just one.

    >>> gpus_in("cpu=256,gres/gpu:a100=8,gres/gpu=8,gres/gpumem=40G")
    (8, 'a100')
    >>> gpus_in("gres/gpu:a100=2,gres/gpu:v100=1")
    (3, None)
    """
    if tres.endswith("+"):
        raise ValueError("AllocTRES is cut short")
    counts = {kind: _count(count.strip()) for kind, count in _GPU_ENTRY.findall(tres)}
    kinds = [kind for kind in counts if kind]
    total = counts.get("", sum(counts.values()))
    if total >= 10**8:
        raise ValueError("the GPU count in AllocTRES is impossible")
    return total, kinds[0] if len(kinds) == 1 else None


def _count(text: str) -> int:
    if not (count := re.fullmatch(r"([0-9]{1,8}(?:\.[0-9]{1,8})?)(K?)", text)):
        raise ValueError("the GPU count in AllocTRES is unreadable")
    return round(float(count[1]) * (1024 if count[2] else 1))


def hbm_requested_mib(constraints: str) -> float | None:
    """The GPU memory that a constraint asks for. Of alternatives, the job was content with the least.

    >>> hbm_requested_mib("gpu&hbm80g"), hbm_requested_mib("gpu")
    (81920.0, None)
    """
    sizes = re.findall(r"(?<![a-z0-9!])hbm_?([0-9]{1,4})gb?(?![a-z0-9])", constraints.lower())
    return min(map(float, sizes)) * 1024 if sizes else None
