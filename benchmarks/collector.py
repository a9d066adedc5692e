"""The collector's overhead on eight simulated GPUs, and the speed of reading its traces: collector.py [SECONDS]

The driver is the tests' stand-in, which costs next to nothing, so these figures leave the real driver's time out.
"""

import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

GPUS = 8
SETTLING_S = 5


def plain_loop(path: str) -> None:
    """The rival: what people write by hand. It has 11 counters, against the collector's 23."""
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
    """CPU seconds and peak resident MB, summed over a process and all below it but the command and dcgmi."""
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
    """Run all at once. Gives CPU seconds to start, then the share of a core, and MB at the start and at the end."""
    running = {
        name: subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
        for name, (command, environment) in contestants.items()
    }
    try:
        time.sleep(SETTLING_S)
        before = {name: usage(process.pid) for name, process in running.items()}
        time.sleep(seconds)
        after = {name: usage(process.pid) for name, process in running.items()}
    finally:
        for process in running.values():
            process.terminate()
            process.wait()
    return {
        name: (cpu, (after[name][0] - cpu) / seconds, memory, after[name][1]) for name, (cpu, memory) in before.items()
    }


def overhead(folder: Path, seconds: float) -> None:
    import standins

    built = standins.build(folder)

    def collector(name: str, kind: str, *options: str, **node: object) -> tuple[list, dict]:
        command = [sys.executable, "-m", "gputelemetry", "collect", "-o", folder / f"{name}.csv", "--no-verdict"]
        return [*command, *options, "sleep", "1000000"], standins.environment(built, ",".join([kind] * GPUS), **node)

    rival = [sys.executable, __file__, "plain_loop", folder / "plain.csv"], collector("plain", "h100")[1]
    contestants = {
        "plain NVML loop": rival,
        "collect, GPM": collector("gpm", "h100"),
        "collect, DCGM": collector("dcgm", "a100", tools=["dcgmi"]),
        "collect, NVML only": collector("nvml", "a100"),
    }
    print(f"{GPUS} simulated GPUs at 1 Hz for {seconds:g} s")
    results = watch(contestants, seconds)
    for name, (start, share, _, memory) in results.items():
        ratio = share / results["plain NVML loop"][1]
        print(f"  {name:<20} {share:7.3%} of a core ({ratio:.1f}x) {memory:6.1f} MB   {start:.2f} CPU s to start")

    soak = {"soak": collector("soak", "h100", "--interval", "0.01", STANDIN_HASTE=1)}
    _, _, first, last = watch(soak, seconds)["soak"]
    rows = (folder / "soak.csv").read_bytes().count(b"\n")
    print(
        f"At 100 Hz, {rows:,} rows ({rows / GPUS / 3600:.1f} h at 1 Hz): {first:.1f} MB at first, {last:.1f} MB at last"
    )


def reading(folder: Path) -> None:
    import pandas as pd

    import gputelemetry as gt
    from gputelemetry.readers.trace_format import DECIMALS, HEADER, SIGNATURE, VERSION, label_cells, row

    path, labels = folder / "day.csv", [label_cells("n1", gpu, 1, "Simulated", f"GPU-{gpu:036}") for gpu in range(GPUS)]
    with path.open("w") as file:
        file.write(f"{SIGNATURE} {VERSION}\n{HEADER}\n")
        for second in range(86_400):
            values = dict.fromkeys(DECIMALS, second % 997 / 997) | {"mem_temp_c": 60}
            file.writelines(row(1.8e9 + second + gpu / 1e4, labels[gpu], values) for gpu in range(GPUS))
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
        overhead(Path(scratch), float(sys.argv[1]) if len(sys.argv) > 1 else 60)
        reading(Path(scratch))
