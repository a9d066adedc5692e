"""Run tasks on local threads, on a user's executor, or on a Dask cluster."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from gputelemetry.core.errors import TelemetryError

T = TypeVar("T")
Progress = Callable[[str, float, float | None], None]  # what is being done, how much is done, and of how much

_MOST_THREADS = 8  # beyond this, threads only queue for the interpreter
_ASSUMED_SLOTS = 16  # for an executor of unknown size, and for Dask workers that still wait in a batch queue


@dataclass(frozen=True)
class Workers:
    executor: Executor
    slots: int

    def in_order(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        """Yield results in the order of the tasks. Only a few run ahead, which bounds memory."""
        pending: deque[Future[T]] = deque()
        try:
            for task in tasks:
                pending.append(self.executor.submit(task))
                if len(pending) > 2 * self.slots:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def workers(executor: Any, most_threads: int = _MOST_THREADS) -> Iterator[Workers]:
    """Give `Workers` on a user's executor or Dask client, which is left open; or on local threads if there is none."""
    if executor is None:
        threads = min(cores(), most_threads)
        with ThreadPoolExecutor(threads) as pool:
            yield Workers(pool, threads)
    elif hasattr(executor, "get_executor"):
        yield Workers(executor.get_executor(pure=False), max(sum(executor.nthreads().values()), _ASSUMED_SLOTS))
    elif isinstance(executor, Executor):
        yield Workers(executor, getattr(executor, "_max_workers", _ASSUMED_SLOTS))
    else:
        cure = "Give a concurrent.futures.Executor or a dask.distributed.Client."
        raise TelemetryError(f"executor is a {type(executor).__name__}.", cure)


def side_by_side(tasks: Iterable[Callable[[], T]]) -> list[T]:
    """Run a few tasks at once on threads, and give their results. This pays only for tasks that release the GIL."""
    if len(tasks := list(tasks)) < 2:
        return [task() for task in tasks]
    with ThreadPoolExecutor(min(cores(), _MOST_THREADS)) as pool:
        return [future.result() for future in [pool.submit(task) for task in tasks]]


def one_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Yield the items, while another thread already makes the next one. An item that is None ends them."""
    with ThreadPoolExecutor(1) as aside:
        coming = aside.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = aside.submit(next, items, None)
            yield item


def no_progress(stage: str, done: float, total: float | None) -> None:
    """Show nothing. This is the `Progress` for when no bar is wanted."""
