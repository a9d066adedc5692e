"""Time a contestant in a fresh process, and read that process's peak memory."""

import json
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    seconds: float
    peak_gb: float
    runs: int


def race(names: list[str], data: Path, repeats: int) -> dict[str, Result]:
    """Run contestants in turns, so that a slow spell of the machine hits them all. Gives medians."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for _ in range(repeats):
        for name in names:
            child = subprocess.run([sys.executable, __file__, name, data], check=True, stdout=subprocess.PIPE)
            runs[name].append(json.loads(child.stdout))
    results = {
        name: Result(statistics.median(run["seconds"] for run in own), max(run["peak_gb"] for run in own), repeats)
        for name, own in runs.items()
    }
    for name, result in results.items():
        print(
            f"  {name:<20} {result.seconds:9.3f} s {result.peak_gb:6.2f} GB   (median of {repeats})",
            flush=True,
        )
    return results


def race_commands(commands: dict[str, list[str]], repeats: int) -> dict[str, float]:
    """The median wall time of whole commands, start-up included."""
    runs: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            runs[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(own) for name, own in runs.items()}
    for name, seconds in medians.items():
        print(f"  {name:<20} {seconds:9.3f} s             (median of {repeats})", flush=True)
    return medians


def _peak_gb() -> float:
    # Not getrusage: its figure starts from the parent's size.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e9


if __name__ == "__main__":
    import contestants

    timed = getattr(contestants, sys.argv[1])(Path(sys.argv[2]))
    started = time.perf_counter()
    timed()
    print(json.dumps({"seconds": time.perf_counter() - started, "peak_gb": _peak_gb()}))
