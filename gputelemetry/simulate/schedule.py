"""Decide which simulated job runs where and when."""

import heapq
from dataclasses import dataclass

import numpy as np

from gputelemetry.core.arrays import Ints
from gputelemetry.simulate.workload import Workload, draw_one, draw_workload

GPUS_PER_NODE = 4
SHORTEST_GAP_S = 5
_SHORTEST_S = 120
_FIRST_ID = 40_000_001


@dataclass(frozen=True)
class Run:
    """A run is one attempt of a job. Times are whole seconds from the machine's start."""

    job_id: str
    raw_id: int
    attempt: int
    start: int
    end: int
    nodes: list[int]
    gpus: Ints  # numbered across the machine
    user: int
    state: str
    constraints: str
    workload: Workload

    @property
    def user_name(self) -> str:
        return f"user{self.user:03}"

    @property
    def is_shared(self) -> bool:
        return len(self.gpus) < GPUS_PER_NODE


def large_nodes(nodes: int) -> int:
    """Count the nodes, at the end of the numbering, that have 80 GB cards: one in seven."""
    return max(nodes // 7, 1) if nodes > 1 else 0


def schedule(rng: np.random.Generator, nodes: int, simulated_s: int, median_s: float, trouble: float) -> list[Run]:
    """Fill each of the two kinds of node, first come first served, and list the runs in order of start."""
    small = nodes - large_nodes(nodes)
    runs: list[Run] = []
    for pool, constraint in ((range(small), "gpu"), (range(small, nodes), "gpu&hbm80g")):
        free = [(int(rng.integers(0, 60)), node) for node in pool]
        heapq.heapify(free)
        requeued: Run | None = None
        array: tuple[int, int] | None = None
        while free and free[0][0] < simulated_s - _SHORTEST_S:
            size = len(requeued.nodes) if requeued else _draw_size(rng, len(pool))
            taken = [heapq.heappop(free) for _ in range(size)]
            start = max(taken[-1][0], requeued.end if requeued else 0) + int(rng.integers(SHORTEST_GAP_S, 60))
            end = min(start + _draw_duration(rng, median_s), simulated_s)
            if end - start >= _SHORTEST_S:
                raw_id = requeued.raw_id if requeued else _FIRST_ID + len(runs)
                array = _next_task(rng, array, raw_id) if size == 1 and not requeued else None
                job_id = requeued.job_id if requeued else f"{array[0]}_{array[1]}" if array else str(raw_id)
                run = _run(
                    rng, job_id, raw_id, start, end, sorted(node for _, node in taken), constraint, requeued, trouble
                )
                runs.append(run)
                requeued = run if run.state == "REQUEUED" else None
            else:
                requeued = None
                # Too late for this job, but its nodes that were free earlier can still take smaller ones.
                end, taken, spare = simulated_s, taken[-1:], taken[:-1]
                for entry in spare:
                    heapq.heappush(free, entry)
            for _, node in taken:
                heapq.heappush(free, (end, node))
    return sorted(runs, key=lambda run: (run.start, run.job_id))


def _draw_size(rng: np.random.Generator, pool: int) -> int:
    return min(2 ** (int(rng.geometric(0.47)) - 1), max(pool // 4, min(pool, 2)))


def _draw_duration(rng: np.random.Generator, median_s: float) -> int:
    return int(min(max(rng.lognormal(np.log(median_s), 1.25), _SHORTEST_S), 48 * 3600))


def _next_task(rng: np.random.Generator, array: tuple[int, int] | None, raw_id: int) -> tuple[int, int] | None:
    if array and rng.random() < 0.8:
        return array[0], array[1] + 1
    return (raw_id, 0) if rng.random() < 0.08 else None


def _run(
    rng: np.random.Generator,
    job_id: str,
    raw_id: int,
    start: int,
    end: int,
    nodes: list[int],
    constraints: str,
    earlier: Run | None,
    trouble: float,
) -> Run:
    gpus = (np.array(nodes)[:, None] * GPUS_PER_NODE + np.arange(GPUS_PER_NODE)).ravel()
    if len(nodes) == 1 and rng.random() < 0.04:
        gpus = gpus[[rng.integers(GPUS_PER_NODE)]]
    states = {"COMPLETED": 0.75, "TIMEOUT": 0.1, "FAILED": 0.08, "CANCELLED by 5012": 0.05, "REQUEUED": 0.02}
    return Run(
        job_id=job_id,
        raw_id=raw_id,
        attempt=earlier.attempt + 1 if earlier else 1,
        start=start,
        end=end,
        nodes=nodes,
        gpus=gpus,
        user=earlier.user if earlier else int(400 * rng.random() ** 3),
        state=draw_one(rng, states),
        constraints=constraints,
        workload=draw_workload(rng, len(gpus), end - start, trouble),
    )
