"""Time work in a fresh process, and read that process's peak memory."""

import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import NamedTuple

# Peak memory is not taken from getrusage, whose figure starts from the parent's size.
_STATUS = "/proc/self/status"
_SHOW_STATUS_AT_EXIT = f"import atexit, sys; atexit.register(lambda: sys.stderr.write(open({_STATUS!r}).read()))"


class Result(NamedTuple):
    seconds: float
    peak_gb: float


def time_function(work: Callable[[], object]) -> Result:
    """Time a module's function, or a `partial` of one. That module's imports are outside the clock."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_timed, work).result()


def time_in_turns(contestants: Mapping[str, Callable[[], Result]], turns: int) -> dict[str, Result]:
    """Give median seconds and highest peaks. Contestants alternate, so that a slow spell hits them all."""
    rounds = [[measure() for measure in contestants.values()] for _ in range(turns)]
    return {
        name: Result(median(each.seconds for each in results), max(each.peak_gb for each in results))
        for name, results in zip(contestants, zip(*rounds, strict=True), strict=True)
    }


def time_program(code: str, *arguments: object) -> Result:
    """Time a whole Python program, with its start-up and imports."""
    started = time.perf_counter()
    program = [sys.executable, "-c", f"{_SHOW_STATUS_AT_EXIT}\n{code}", *map(str, arguments)]
    child = subprocess.run(program, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if child.returncode:
        raise RuntimeError(child.stderr.partition("Name:\t")[0][-2000:] or f"exit status {child.returncode}")
    return Result(time.perf_counter() - started, _peak_gb(child.stderr))


def time_command(*arguments: object) -> Result:
    """Time `gputelemetry` with these arguments."""
    return time_program("import runpy; runpy.run_module('gputelemetry', run_name='__main__')", *arguments)


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def _timed(work: Callable[[], object]) -> Result:
    warnings.simplefilter("ignore")  # simulated data has sentinels
    started = time.perf_counter()
    work()
    return Result(time.perf_counter() - started, _peak_gb(Path(_STATUS).read_text()))


def _peak_gb(status: str) -> float:
    return int(status.rpartition("VmHWM:")[2].split()[0]) * 1024 / 1e9
