"""Time a contestant in a fresh process, read that process's peak memory, and hold figures against their targets."""

import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

MOST_GB = 2
Entry = Sequence[object]  # the name of a function in contestants.py, and its arguments


@dataclass(frozen=True)
class Result:
    seconds: float
    peak_gb: float


class Scores:
    """Prints each figure as soon as it is known, and the verdicts again at the end."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._peaks: dict[str, float] = {}

    def race(self, entries: Mapping[str, Entry], repeats: int = 1, *, rivals: Sequence[str] = ()) -> dict[str, Result]:
        """Run contestants in turns, so that a slow spell of the machine hits them all. Gives medians."""
        rounds = [{name: _run(entry) for name, entry in entries.items()} for _ in range(repeats)]
        results = {}
        for name in entries:
            seconds = statistics.median(each[name].seconds for each in rounds)
            results[name] = Result(seconds, peak_gb := max(each[name].peak_gb for each in rounds))
            how = f"   (median of {repeats})" * (repeats > 1)
            print(f"  {name:<44} {seconds:9.2f} s {peak_gb:6.2f} GB{how}", flush=True)
            if name not in rivals and not math.isnan(peak_gb):
                self._peaks[name] = max(peak_gb, self._peaks.get(name, 0))
        return results

    def once(self, name: str, *entry: object) -> Result:
        return self.race({name: entry})[name]

    def judge(self, measure: str, value: float, *, least: float = -math.inf, most: float = math.inf) -> None:
        target = f"at least {least:g}" if least > -math.inf else f"at most {most:g}" if most < math.inf else ""
        verdict = f"   {target:<14}{'met' if least <= value <= most else 'MISSED'}" * bool(target)
        self._lines.append(f"{measure:<66} {value:7.2f}{verdict}")
        print(self._lines[-1], flush=True)

    def sum_up(self) -> None:
        print("\n".join(["", "In all", *self._lines]))
        if self._peaks:
            name = max(self._peaks, key=self._peaks.__getitem__)
            self.judge(f"highest peak in GB: {name}", self._peaks[name], most=MOST_GB)


def _run(entry: Entry) -> Result:
    """A failure is shown, and gives NaN: it must not throw away the hours that went into the others."""
    child = subprocess.run([sys.executable, __file__, *map(str, entry)], capture_output=True, text=True)
    if child.returncode:
        print(f"FAILED: {' '.join(map(str, entry))}\n{child.stderr[-2000:]}", flush=True)
        return Result(math.nan, math.nan)
    return Result(*json.loads(child.stdout))


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def _peak_gb() -> float:
    # Not getrusage: its figure starts from the parent's size.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e9


if __name__ == "__main__":
    import contestants

    with redirect_stdout(StringIO()):
        timed = getattr(contestants, sys.argv[1])(*sys.argv[2:])
        started = time.perf_counter()
        timed()
    print(json.dumps([time.perf_counter() - started, _peak_gb()]))
