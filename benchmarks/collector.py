"""Measure the collector's overhead on eight simulated GPUs, and the speed of reading a trace: collector.py [SECONDS]

It takes about 70 s. The driver is the tests' stand-in. That blocks where nvml.h says that the real one does, but its
other calls cost next to nothing, so these figures leave the real driver's time out; hardware.py measures that.
"""

import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

GPUS = 8


def plain_loop(path: str) -> None:
    """Sample as people do by hand, which is the rival. It has 11 counters, against the collector's 27."""
    import pynvml as nvml

    nvml.nvmlInit()
    handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    with Path(path).open("w", buffering=1) as file:
        while True:
            for index, gpu in enumerate(handles):
                rates, memory = nvml.nvmlDeviceGetUtilizationRates(gpu), nvml.nvmlDeviceGetMemoryInfo(gpu)
                row = [time.time(), index, rates.gpu, rates.memory, memory.used, memory.total]
                row += [nvml.nvmlDeviceGetPowerUsage(gpu), nvml.nvmlDeviceGetTotalEnergyConsumption(gpu)]
                row += [nvml.nvmlDeviceGetTemperature(gpu, 0), nvml.nvmlDeviceGetClockInfo(gpu, 1)]
                row += [nvml.nvmlDeviceGetCurrentClocksEventReasons(gpu)]
                csv.writer(file).writerow(row + [nvml.nvmlDeviceGetPcieThroughput(gpu, way) for way in (0, 1)])
            time.sleep(1)


def usage(root: int) -> tuple[float, float]:
    """Sum the CPU seconds and peak resident MB of a process and all below it, except the command and dcgmi."""
    from standins.fixtures import descendants

    ours = [
        root,
        *(pid for pid, line in descendants(root).items() if not line.startswith("sleep") and "dmon" not in line),
    ]
    # Linux's id for a process's CPU clock, which counts nanoseconds where /proc counts hundredths of a second.
    seconds = sum(time.clock_gettime((~pid << 3) | 2) for pid in ours)
    peaks = (Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0] for pid in ours)
    return seconds, sum(map(int, peaks)) * 1024 / 1e6


def watch(contestants: dict[str, tuple[list, dict]], seconds: float) -> dict[str, tuple[float, float, float, float]]:
    """Run all contestants at once, and give each one's CPU seconds to start, share of a core, and first and last MB."""
    from standins.fixtures import wait_for

    def has_rows(name: str) -> bool:
        trace = next(word for word in contestants[name][0] if isinstance(word, Path))
        return trace.exists() and trace.read_text().count("\n") >= GPUS

    running = {
        name: subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
        for name, (command, environment) in contestants.items()
    }
    try:
        wait_for(lambda: all(map(has_rows, contestants)))
        time.sleep(1)  # for the command to start
        before = {name: usage(process.pid) for name, process in running.items()}
        time.sleep(seconds)
        after = {name: usage(process.pid) for name, process in running.items()}
    finally:
        for process in running.values():
            process.terminate()
        for process in running.values():
            process.wait()
    return {
        name: (cpu, (after[name][0] - cpu) / seconds, memory, after[name][1]) for name, (cpu, memory) in before.items()
    }


def collector(folder: Path, name: str, kind: str, *options: str, **node: object) -> tuple[list, dict]:
    import standins

    command = [sys.executable, "-m", "gputelemetry", "collect", "-o", folder / f"{name}.csv", "--no-verdict"]
    return [*command, *options, "sleep", "1000000"], standins.environment(folder, ",".join([kind] * GPUS), **node)


def overhead(folder: Path, seconds: float) -> None:
    rival = [sys.executable, __file__, "plain_loop", folder / "plain.csv"], collector(folder, "plain", "h100")[1]
    contestants = {
        "plain NVML loop": rival,
        "collect, GPM": collector(folder, "gpm", "h100"),
        "collect, DCGM": collector(folder, "dcgm", "a100", tools=["dcgmi"]),
        "collect, NVML only": collector(folder, "nvml", "a100"),
    }
    print(f"{GPUS} simulated GPUs at 1 Hz for {seconds:g} s")
    results = watch(contestants, seconds)
    for name, (start, share, _, memory) in results.items():
        ratio = share / results["plain NVML loop"][1]
        print(f"  {name:<20} {share:7.3%} of a core ({ratio:.1f}x) {memory:6.1f} MB   {start:.2f} CPU s to start")


def rates(folder: Path, seconds: float) -> None:
    from standins.fixtures import rows

    sources = {"GPM": ("h100", []), "DCGM": ("a100", ["dcgmi"]), "NVML only": ("a100", [])}
    # Those at 100 Hz run alone, or they would take each other's time.
    for interval, names in ((0.1, list(sources)), (0.01, ["GPM"]), (0.01, ["NVML only"])):
        contestants = {
            name: collector(folder, f"{name}-{interval}", kind, f"--interval={interval}", tools=tools)
            for name, (kind, tools) in sources.items()
            if name in names
        }
        for name, (_, share, first, last) in watch(contestants, seconds).items():
            taken = rows(folder / f"{name}-{interval}.csv")
            start, end = (datetime.fromisoformat(row["time"]).timestamp() for row in (taken[0], taken[-1]))
            with_pipes = sum(bool(row["dram_active"]) for row in taken) / len(taken)
            print(
                f"At {interval} s, {name:<10} {(len(taken) / GPUS - 1) / (end - start):5.1f} Hz, pipes in"
                f" {with_pipes:4.0%} of {len(taken):,} rows, {share:5.1%} of a core, {first:.1f} to {last:.1f} MB"
            )


def reading(folder: Path) -> None:
    import pandas as pd

    import gputelemetry as gt
    from gputelemetry.readers.trace_format import DECIMALS, HEADER, SIGNATURE, VERSION, label_cells, row

    path, labels = folder / "day.csv", [label_cells("n1", gpu, 1, "Simulated", f"GPU-{gpu:036}") for gpu in range(GPUS)]
    readings = [dict.fromkeys(DECIMALS, step / 997) | {"mem_temp_c": 60, "power_limit_w": 700} for step in range(997)]
    cells = [row(0, "", values).split(",", 2)[2] for values in readings]
    with path.open("w") as file:
        file.write(f"{SIGNATURE} {VERSION}\n{HEADER}\n")
        for second in range(86_400):
            stamp = f"{datetime.fromtimestamp(1.8e9 + second, UTC):%Y-%m-%dT%H:%M:%S}"
            file.writelines(f"{stamp}.{100 * gpu:06}Z,{labels[gpu]},{cells[second % 997]}" for gpu in range(GPUS))
    readers = {
        "pandas.read_csv": lambda: pd.read_csv(path, comment="#", parse_dates=["time"]),
        "gt.read": lambda: gt.read(path),
    }
    runs = {name: [] for name in readers}
    for _ in range(3):
        for name, read in readers.items():
            start = time.perf_counter()
            read()
            runs[name].append(time.perf_counter() - start)
    print(f"Reading a simulated day of {GPUS} GPUs, {path.stat().st_size / 1e6:.0f} MB (median of 3)")
    for name, seconds in runs.items():
        ratio = statistics.median(seconds) / statistics.median(runs["pandas.read_csv"])
        print(f"  {name:<20} {statistics.median(seconds):6.2f} s ({ratio:.2f}x)")


if __name__ == "__main__":
    if sys.argv[1:2] == ["plain_loop"]:
        plain_loop(sys.argv[2])
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as scratch:
        from standins import build

        seconds = float(sys.argv[1]) if len(sys.argv) > 1 else 30
        overhead(build(Path(scratch)), seconds)
        rates(Path(scratch), seconds / 5)
        reading(Path(scratch))
