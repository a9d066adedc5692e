"""Prove the collector and the verdicts on a real NVIDIA GPU that nothing else is using.

    python benchmarks/hardware.py record FOLDER    on the GPU's machine; about three minutes
    python benchmarks/hardware.py check FOLDER     wherever gputelemetry is installed; exits with 1 if a check fails

`record` needs only Python 3.11, PyTorch, nvidia-ml-py and this checkout, and changes no setting of the card. A part
that fails is noted in run.json, and the others go on.
"""

import argparse
import inspect
import json
import math
import os
import platform
import signal
import statistics
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import gputelemetry as gt
from gputelemetry.core.counters import STORED
from gputelemetry.core.hardware import find_model

# Does a little work and waits for it. Returns how much: operations, bytes or kernels.
Step = Callable[[], float]


class Expected(NamedTuple):
    bounds: tuple[str, ...]
    limiter: str
    pipes: tuple[str, ...] = ()


NO_ROOF = ("memory", "unknown")  # so far below both roofs that the class says nothing
WORKLOADS = {
    "idle_loaded": Expected(("idle",), "idle"),
    "bf16": Expected(("compute",), "compute", ("tensor",)),
    "fp32": Expected(("compute",), "compute", ("fp32",)),
    "fp64": Expected(("compute",), "compute", ("fp64", "tensor")),  # cuBLAS takes FP64 tensor cores where it can
    "copy": Expected(("memory",), "bandwidth"),
    "tiny_kernels": Expected(NO_ROOF, "small_kernels"),
    "host_to_device": Expected(NO_ROOF, "transfer"),
    "starved": Expected(("compute",), "host", ("tensor",)),
}
SHORT_INTERVALS = (0.1, 0.01)
SLOWED = ("bf16", "launches")  # launching kernels shares the driver's locks with the collector
TURNS = 3

SMI_QUERY = (
    "timestamp,index,uuid,name,utilization.gpu,memory.used,memory.total,power.draw,enforced.power.limit,"
    "temperature.gpu,clocks.sm"
)
# How far a mean may be from another: a share of it, or an amount.
POWER_TOLERANCE = (0.1, 5)
SMI_TOLERANCES = {
    "gpu_util": (0, 0.1),
    "hbm_used_mib": (0.01, 16),
    "hbm_total_mib": (0, 1),
    "power_w": POWER_TOLERANCE,
    "power_limit_w": (0, 1),
    "gpu_temp_c": (0, 3),
    "sm_clock_mhz": (0.1, 0),
}
MOST_CORE_SHARE, MOST_MB, MOST_SLOWDOWN = 0.02, 100, 0.03


def keep_to_one_gpu() -> None:
    """Show CUDA only the first GPU in NVML's order, so that PyTorch and the collector mean the same card.

    This must come before CUDA starts, which reads the setting once.
    """
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


class TorchWork:
    """Each method sets a workload up and gives its `Step`. On a CPU the workloads are tiny, to try the script."""

    def __init__(self, device: str) -> None:
        import torch

        self.torch, self.device, self.is_gpu = torch, device, device == "cuda"
        if self.is_gpu and not torch.cuda.is_available():
            raise gt.TelemetryError("PyTorch sees no GPU here.", "Run this on a GPU node, with PyTorch built for CUDA.")
        self.side = 8192 if self.is_gpu else 64
        self.facts: dict[str, Any] = {"torch": str(torch.__version__), "device": device}
        if self.is_gpu:
            card = torch.cuda.get_device_properties(0)
            self.facts |= {"uuid": str(getattr(card, "uuid", "")), "capability": card.major}
        torch.set_float32_matmul_precision("highest")  # or FP32 may run as TF32, on the tensor cores

    def __call__(self, name: str) -> Step:
        self.torch.cuda.empty_cache()
        return getattr(self, name)()

    def idle_loaded(self) -> Step:
        layers = (self.torch.nn.Linear(self.side, self.side, device=self.device) for _ in range(4))
        model = self.torch.nn.Sequential(*layers).requires_grad_(False)
        model(self._random(1, self.side))

        def step(_held: object = model) -> float:
            time.sleep(0.05)
            return 0

        return step

    def bf16(self) -> Step:
        has_bf16 = self.facts.get("capability", 8) >= 8  # tensor cores before Ampere take only FP16
        return self._product(self.side, self.torch.bfloat16 if has_bf16 else self.torch.float16, times=8)

    def fp32(self) -> Step:
        return self._product(self.side, self.torch.float32, times=1)

    def fp64(self) -> Step:
        return self._product(self.side // 2, self.torch.float64, times=1)  # most cards are slow at it

    def copy(self) -> Step:
        source, target = (self._random(4 * self.side**2) for _ in range(2))
        # The driver may leave `copy_` to a copy engine, which is not how programs stream through memory.
        return self._repeated(lambda: self.torch.neg(source, out=target), 16, 2 * source.nbytes)

    def tiny_kernels(self) -> Step:
        # A row is one block, so eight multiprocessors work. Rows are long so that a kernel outlasts its launch, or the
        # host would be the limit; and so that they overflow the cache, or the GPU would seem only to spin.
        rows = self._random(8, 256 * self.side)
        return self._repeated(lambda: rows.softmax(1), 32, 1)

    def host_to_device(self) -> Step:
        target = self._random(self.side**2)
        source = self.torch.ones(self.side**2, pin_memory=self.is_gpu)
        return self._repeated(lambda: target.copy_(source, non_blocking=True), 4, source.nbytes)

    def starved(self) -> Step:
        product = self.bf16()

        def step() -> float:
            start = time.monotonic()
            done = product()
            time.sleep(4 * min(time.monotonic() - start, 0.25))  # as if the next batch took that long to load
            return done

        return step

    def launches(self) -> Step:
        few = self._random(256)
        return self._repeated(few.neg_, 1000, 1)

    def _random(self, *shape: int) -> Any:
        return self.torch.randn(shape, device=self.device)

    def _product(self, side: int, dtype: Any, times: int) -> Step:
        left, right, result = (self._random(side, side).to(dtype) for _ in range(3))
        return self._repeated(lambda: self.torch.mm(left, right, out=result), times, 2 * side**3)

    def _repeated(self, launch: Callable[[], object], times: int, amount: float) -> Step:
        def step() -> float:
            for _ in range(times):
                launch()
            if self.is_gpu:
                self.torch.cuda.synchronize()
            return times * amount

        return step


@contextmanager
def running(step: Step, settling_s: float) -> Iterator[Callable[[float], float]]:
    """Keep a workload going, so that a trace has neither its start nor its end, and give a measure of its speed."""
    is_stopped, latest = threading.Event(), (time.monotonic(), 0.0)

    def repeat() -> None:
        nonlocal latest
        while not is_stopped.is_set():
            done = latest[1] + step()
            latest = time.monotonic(), done

    def speed_over(seconds: float) -> float:
        start, done_before = latest
        if wait([worker], seconds).done:
            worker.result()
        end, done = latest
        return (done - done_before) / (end - start) if end > start else 0

    step()  # loading the kernels can take seconds
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(repeat)
        try:
            speed_over(settling_s)  # utilization and power are means over up to a second
            yield speed_over
        finally:
            is_stopped.set()


@contextmanager
def nvidia_smi(path: Path) -> Iterator[None]:
    command = ["nvidia-smi", f"--query-gpu={SMI_QUERY}", "--format=csv", "-lms", "200"]
    with path.open("w") as file:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, env=os.environ | {"TZ": "UTC0"})
    try:
        yield
    finally:
        child.send_signal(signal.SIGINT)  # on which it writes what it has buffered
        with suppress(subprocess.TimeoutExpired):
            child.wait(5)
        child.kill()


def record_trace(step: Step, path: Path, interval: float, seconds: float, settling_s: float) -> dict[str, float]:
    """Record a workload's trace, and give its speed and what the sampling process costs once it has started."""
    with running(step, settling_s) as speed_over, gt.Collector(path, interval=interval) as collector:
        pid, start = collector._sampler._process.pid, time.monotonic()
        before, speed, after = process_usage(pid), speed_over(seconds), process_usage(pid)
        return {"speed": speed, "seconds": time.monotonic() - start, "cpu_s": after[0] - before[0], "mb": after[1]}


def process_usage(pid: int) -> tuple[float, float]:
    """Give a process's CPU seconds and resident MB."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    ticks, pages = int(fields[11]) + int(fields[12]), int(fields[21])
    return ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def record_slowdown(step: Step, seconds: float) -> dict[str, list[float]]:
    """Measure the workload's speed without the collector and with it, in turns."""
    speeds: dict[str, list[float]] = {"alone": [], "collected": []}
    with running(step, seconds) as speed_over:
        for _ in range(TURNS):
            speeds["alone"].append(speed_over(seconds))
            with gt.Collector():
                speeds["collected"].append(speed_over(seconds))
    return speeds


def record_driver(step: Step, seconds: float) -> dict[str, dict[str, Any]]:
    """Measure how long the driver takes over each of the collector's calls, and find which it refuses."""
    import pynvml

    from gputelemetry.collect.request import Request
    from gputelemetry.collect.sources import open_probes

    times: dict[str, list[float]] = {}
    refusals: dict[str, str] = {}

    def timed(function: Callable[..., Any], *arguments: object, **keywords: object) -> Any:
        start = time.perf_counter()
        try:
            return function(*arguments, **keywords)
        except pynvml.NVMLError as error:
            refusals[function.__name__] = str(error)
            raise
        finally:
            times.setdefault(function.__name__, []).append(1000 * (time.perf_counter() - start))

    functions = inspect.getmembers(pynvml, inspect.isfunction)
    wrapped = {name: partial(timed, each) for name, each in functions if name.startswith(("nvmlDeviceGet", "nvmlGpm"))}
    with running(step, 0), patch.multiple(pynvml, **wrapped), ExitStack() as cleanup:
        probe = open_probes(Request("", 0.1, None, False, None), "this node", warnings.warn, cleanup)[0]
        for _ in range(10):
            time.sleep(seconds / 10)
            probe.read()
    return {name: {"ms": statistics.median(each), "refusal": refusals.get(name)} for name, each in times.items()}


def record(folder: Path, work: Callable[[str], Step], facts: dict[str, Any], seconds: float) -> bool:
    """Record every part into a folder, and tell whether all succeeded."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob("*.csv")):
        raise gt.TelemetryError("this folder has a recording, which is kept.", "Name a new one.", folder)
    run = {"python": platform.python_version(), "version": gt.__version__, **facts, "parts": {}, "errors": {}}

    @contextmanager
    def part(name: str) -> Iterator[dict[str, Any]]:
        print(f"{name} ...", file=sys.stderr, flush=True)
        try:
            yield run["parts"].setdefault(name, {})
        except Exception:
            run["errors"][name] = traceback.format_exc()
            print(run["errors"][name], file=sys.stderr)
        (folder / "run.json").write_text(json.dumps(run, indent=1))

    with ExitStack() as witness:
        with part("nvidia-smi"):
            witness.enter_context(nvidia_smi(folder / "nvidia-smi.csv"))
        for name in WORKLOADS:
            with part(name) as result:
                result |= record_trace(work(name), folder / f"{name}.csv", max(seconds / 12, 0.1), seconds, seconds / 6)
    for interval in SHORT_INTERVALS:
        with part(name := f"interval_{interval}") as result:
            result |= record_trace(work("bf16"), folder / f"{name}.csv", interval, seconds / 2, seconds / 6)
    for name in SLOWED:
        with part(f"slowdown_{name}") as result:
            result |= record_slowdown(work(name), seconds / 4)
    with part("driver") as result:  # last, since it alone calls NVML in this process
        result |= record_driver(work("bf16"), seconds / 6)
    return not run["errors"]


class Check(NamedTuple):
    """A check is one comparison with what was expected. `passed` is None where the recording cannot tell."""

    what: str
    found: str
    passed: bool | None


def one_of(what: str, found: str | None, wanted: tuple[str, ...], can_tell: bool = True) -> Check:
    is_open = not can_tell and found in (None, "unknown")
    return Check(what, f"{found}; expected {' or '.join(wanted)}", None if is_open else found in wanted)


def close(what: str, ours: float | None, other: float | None, share: float, amount: float = 0) -> Check:
    if ours is None or other is None:
        return Check(what, f"{ours} against {other}", None)
    return Check(what, f"{ours:.5g} against {other:.5g}", math.isclose(ours, other, rel_tol=share, abs_tol=amount))


def check_workload(path: Path, speed: float, smi: Any) -> Iterator[Check]:
    import polars as pl

    job, expected = gt.classify(path), WORKLOADS[path.stem]
    samples, has_pipes = gt.read(path), job.dram_active_mean is not None
    yield one_of("class", job.bound, expected.bounds, has_pipes)
    limiter = one_of("limiter", job.limiter, (expected.limiter,), has_pipes)
    yield limiter if limiter.passed else limiter._replace(found=f"{limiter.found}. {job.limiter_reason}")
    if expected.pipes:
        yield one_of("busiest pipe", job.dominant_pipe, expected.pipes, has_pipes)
    if has_pipes and path.stem == "copy" and (model := find_model(job.gpu_model)):
        yield close("DRAM activity against the copy's share", job.dram_active_mean, speed / 1e9 / model.hbm_gb_s, 0.2)
    if path.stem == "host_to_device":  # the link also carries the packets' headers
        yield close("PCIe RX against the copies' bytes/s", job.pcie_rx_bytes_s_mean, speed, 0.25)

    # Not from the job's energy, which falls back on power when the counter is implausible.
    counted = samples.drop_nulls("energy_j")
    rise_w = None
    if counted.height > 1:
        span_s = (counted["time"][-1] - counted["time"][0]).total_seconds()
        rise_w = (counted["energy_j"][-1] - counted["energy_j"][0]) / span_s
    yield close("energy counter's W against power", rise_w, job.power_w_mean, *POWER_TOLERANCE)
    yield close("job's energy per hour against power", job.energy_wh_per_gpu_hour, job.power_w_mean, *POWER_TOLERANCE)

    if smi is not None:
        is_alongside = pl.col("time").is_between(samples["time"].min(), samples["time"].max())
        theirs = smi.filter(is_alongside, pl.col("gpu_uuid").cast(pl.String) == samples["gpu_uuid"][0])
        yield Check("nvidia-smi's readings of those seconds", str(theirs.height), theirs.height > 0)
        for counter, tolerance in SMI_TOLERANCES.items():
            ours, other = samples[counter].mean(), theirs[counter].mean()
            check = close(f"{counter} against nvidia-smi", ours, other, *tolerance)
            yield check._replace(passed=False) if ours is None and other is not None else check


def check_interval(path: Path, interval: float) -> Iterator[Check]:
    samples = gt.read(path)
    due = (samples["time"].max() - samples["time"].min()).total_seconds() / interval
    yield Check("rows", f"{samples.height} of {round(due) + 1} due", samples.height >= 0.95 * due)
    with_pipes = samples["dram_active"].count()
    yield Check("rows with pipe activity", str(with_pipes), with_pipes >= 0.9 * samples.height if with_pipes else None)


def check_slowdown(speeds: dict[str, list[float]]) -> Iterator[Check]:
    alone, collected = (statistics.median(speeds[turn]) for turn in ("alone", "collected"))
    spread = (max(speeds["alone"]) - min(speeds["alone"])) / alone
    slowdown = 1 - collected / alone
    # A slowdown within the workload's own spread proves nothing either way.
    passed = slowdown <= MOST_SLOWDOWN or (None if slowdown <= spread else False)
    yield Check("slowdown", f"{slowdown:+.1%}; alone, its turns differ by {spread:.1%}", passed)


def check_collector(folder: Path, run: dict[str, Any]) -> Iterator[Check]:
    recorded = {name: run["parts"][name] for name in WORKLOADS if run["parts"].get(name)}
    trace = folder / f"{list(recorded)[-1]}.csv"
    samples = gt.read(trace)
    uuid, model = samples.select("gpu_uuid", "gpu_model").row(0)
    can_tell = run.get("uuid") and "mig_instances=" not in trace.read_text()  # PyTorch would have the instance's
    yield Check("the card is PyTorch's", f"{model}, {uuid}", run["uuid"] in uuid if can_tell else None)
    empty = [name for name in STORED if not samples[name].count()]
    has_gpm = run.get("capability") in (9, 10)  # Hopper, and Blackwell for data centres
    passed = "dram_active" not in empty or (False if has_gpm else None)
    yield Check("pipe activity", f"empty columns: {', '.join(empty) or 'none'}", passed)
    share = sum(each["cpu_s"] for each in recorded.values()) / sum(each["seconds"] for each in recorded.values())
    yield Check("the sampler's share of a core", f"{share:.2%}", share <= MOST_CORE_SHARE)
    megabytes = max(each["mb"] for each in recorded.values())
    yield Check("the sampler's memory", f"{megabytes:.0f} MB", megabytes <= MOST_MB)


def check(folder: Path) -> dict[str, list[Check]]:
    """Check each part of a recording."""
    try:
        run = json.loads((folder / "run.json").read_text())
    except (OSError, ValueError) as error:
        raise gt.TelemetryError(
            f"this is no recording ({error}).", "Name a folder that `record` wrote.", folder
        ) from error
    parts, checks, smi = run["parts"], {}, None

    @contextmanager
    def part(name: str) -> Iterator[list[Check]]:
        """Guard one part's checks, so that a part that was not recorded, or cannot be read, fails alone."""
        found = checks[name] = []
        with warnings.catch_warnings(record=True, action="always", category=gt.TelemetryWarning) as notes:
            try:
                yield found
            except Exception as error:
                cause = run["errors"].get(name, f"{type(error).__name__}: {error}")
                found.append(Check("recording", cause.strip(), False))
        found += [Check("note", text, None) for text in dict.fromkeys(str(note.message) for note in notes)]

    with part("nvidia-smi"):
        smi = gt.read(folder / "nvidia-smi.csv", tz="UTC")
    for name in WORKLOADS:
        with part(name) as found:
            found += check_workload(folder / f"{name}.csv", parts[name]["speed"], smi)
    for interval in SHORT_INTERVALS:
        with part(name := f"interval_{interval}") as found:
            found += check_interval(folder / f"{name}.csv", interval)
    for name in (f"slowdown_{name}" for name in SLOWED):
        with part(name) as found:
            found += check_slowdown(parts[name])
    with part("collector") as found:
        found += check_collector(folder, run)
    with part("driver") as found:
        for name, call in parts["driver"].items():
            if call["refusal"] or call["ms"] >= 1:
                found.append(Check("note", f"{name}: {call['refusal'] or format(call['ms'], '.1f') + ' ms'}", None))
    return checks


def report(checks: dict[str, list[Check]]) -> bool:
    """Print the checks, and tell whether none failed."""
    words, outcomes = {True: "ok", False: "FAILED", None: "-"}, []
    for name, found in checks.items():
        for each in found:
            print(f"{words[each.passed]:<7} {name:<18} {each.what:<40} {each.found}")
        outcomes += [each.passed for each in found if each.what != "note"]
    print(f"{outcomes.count(True)} passed, {outcomes.count(False)} failed, {outcomes.count(None)} could not be told")
    return False not in outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("record", "check"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=12, help="of each workload's trace; 12 by default")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries the script")
    given = parser.parse_args()
    if not 0 < given.seconds <= 3600:
        parser.error("--seconds must be above 0, and at most 3600")
    try:
        if given.step == "check":
            return 0 if report(check(given.folder)) else 1
        keep_to_one_gpu()
        work = TorchWork(given.device)
        return 0 if record(given.folder, work, work.facts, given.seconds) else 1
    except (gt.TelemetryError, ModuleNotFoundError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
