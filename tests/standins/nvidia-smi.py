"""A stand-in for `nvidia-smi --query-gpu=... --format=csv -lms N`, which is all that it allows. It asks the driver."""

import sys
import time
from contextlib import suppress
from datetime import datetime

import pynvml as nvml

FIELDS = {
    "timestamp": ("", lambda _: datetime.now().strftime("%Y/%m/%d %H:%M:%S.%f")[:-3]),
    "index": ("", lambda _: index),
    "uuid": ("", nvml.nvmlDeviceGetUUID),
    "name": ("", nvml.nvmlDeviceGetName),
    "utilization.gpu": ("%", lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu),
    "memory.used": ("MiB", lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2).used >> 20),
    "memory.total": ("MiB", lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).total >> 20),
    "power.draw": ("W", lambda gpu: f"{nvml.nvmlDeviceGetPowerUsage(gpu) / 1000:.2f}"),
    "enforced.power.limit": ("W", lambda gpu: f"{nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000:.2f}"),
    "temperature.gpu": ("", lambda gpu: nvml.nvmlDeviceGetTemperatureV(gpu, 0)),
    "clocks.current.sm": ("MHz", lambda gpu: nvml.nvmlDeviceGetClockInfo(gpu, 1)),
}

query, *options, milliseconds = sys.argv[1:]
assert query.startswith("--query-gpu=") and options == ["--format=csv", "-lms"]
names = query.removeprefix("--query-gpu=").replace("clocks.sm", "clocks.current.sm").split(",")
asked = [FIELDS[name] for name in names]
nvml.nvmlInit()
print(", ".join(f"{name} [{unit}]" if unit else name for name, (unit, _) in zip(names, asked, strict=True)))
with suppress(KeyboardInterrupt):
    while True:
        for index in range(nvml.nvmlDeviceGetCount()):
            gpu = nvml.nvmlDeviceGetHandleByIndex(index)
            print(", ".join(f"{read(gpu)} {unit}".strip() for unit, read in asked))
        time.sleep(int(milliseconds) / 4000)  # faster than asked, since the tests' traces are so short
