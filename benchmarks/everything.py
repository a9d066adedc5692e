"""Time every command and public function on a small and a large simulated input, each against a rival.

python benchmarks/everything.py                   about 4 minutes, and 2 GB of TMPDIR
python benchmarks/everything.py metrics append    only the cases whose names hold one of these words
python benchmarks/everything.py --scale 0.05      with the inputs at a twentieth of their size

A function's time is the best of a few calls in this process. A command or other program runs once, in its own.
cases.py lists them.
"""

import inspect
import math
import os
import re
import shlex
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import typer
from cases import FUNCTIONS, PROGRAMS, WITHOUT_INPUT, Program
from inputs import Inputs
from measure import Result, size_of, time_command, time_program
from shapes import draw, seeded_parser

import gputelemetry as gt
from gputelemetry.cli.commands import app

SIZES_CASE = "the store's size"
ENOUGH_S, MOST_CALLS, SLOW_S = 0.1, 9, 0.7


def two_sizes(seed: int, scale: float, scratch: Path) -> list[Inputs]:
    def scaled(count: int, least: int) -> int:
        return max(round(count * scale), least)

    small, large = draw("small", seed), draw("large", seed)
    large = replace(large, nodes=scaled(large.nodes, 8))
    sizes = {  # hours in the store; rows in the frame; rows in the trace; files of traces; rows in a table
        "small": (small, scaled(48, 4), 10_000, None, 10, 10),
        "large": (large, 2, scaled(1_000_000, 10_000), scaled(200_000, 5000), scaled(500, 10), scaled(500, 10)),
    }
    for name in sizes:
        (scratch / name).mkdir()
    return [Inputs(name, scratch / name, *size) for name, size in sizes.items()]


def measure(case, inputs: Inputs) -> Result:
    if callable(case):
        return Result(_best_seconds(case, inputs), math.nan)

    def filled(field: re.Match) -> str:
        value = getattr(inputs, field[1])
        return shlex.quote(os.fspath(value) if isinstance(value, os.PathLike) else str(value))

    arguments = shlex.split(re.sub(r"{(\w+)}", filled, case.arguments if isinstance(case, Program) else case))
    return time_program(case.code, *arguments) if isinstance(case, Program) else time_command(*arguments)


def _best_seconds(function, inputs: Inputs) -> float:
    needs = [name for name, each in inspect.signature(function).parameters.items() if each.default is each.empty]
    seconds, began = [], None
    for calls in range(1, MOST_CALLS + 1):
        arguments = [getattr(inputs, name) for name in needs]
        started = time.perf_counter()
        function(*arguments)
        seconds.append(time.perf_counter() - started)
        began = began or started
        # A first call may pay for imports, so only a slow one stands alone.
        if time.perf_counter() - began > (SLOW_S if calls == 1 else ENOUGH_S):
            break
    return min(seconds)


def time_group(group: dict, sizes: list[Inputs], is_wanted) -> list[str]:
    """Print a group's cases, the furthest behind its rival first, and return the names of those that failed."""
    rival, *names = group
    if not (names := list(filter(is_wanted, names))):
        return []
    results, failed = {}, []
    for name in (rival, *names):
        try:
            results[name] = [measure(group[name], inputs) for inputs in sizes]
        except Exception as error:  # the other cases are still worth having
            print(f"FAILED: {name}: {error}", flush=True)
            results[name] = [Result(math.nan, math.nan)] * len(sizes)
            failed.append(name)

    def ratios(name: str) -> list[float]:
        return [ours.seconds / theirs.seconds for ours, theirs in zip(results[name], results[rival], strict=True)]

    print()
    for name in (rival, *sorted(names, key=lambda name: max(ratios(name)), reverse=True)):
        cells = (
            f"{ratio:9.1f}x{1000 * seconds:10.1f} ms" + (" " * 8 if math.isnan(peak_gb) else f"{peak_gb:5.2f} GB")
            for ratio, (seconds, peak_gb) in zip(ratios(name), results[name], strict=True)
        )
        label = f"Against {name}" if name == rival else f"  {name}"
        print(f"{label:<66.66}{''.join(cells)}".rstrip(), flush=True)
    return failed


def print_store_size(inputs: Inputs) -> None:
    plain = size_of(inputs.parquet)
    print(f"\nThe {inputs.name} store, against its samples in one zstd Parquet file of {plain / 1e6:,.1f} MB")
    for part in (inputs.store.path, *sorted(inputs.store.path.glob("*/"))):
        name = "in all" if part == inputs.store.path else f"{part.name}/"
        print(f"  {name:<64}{size_of(part) / plain:9.2f}x{size_of(part) / 1e6:10.1f} MB")


def public_names(module=gt, prefix: str = "gt"):
    """Yield the public functions, methods and properties, and the classes that have none."""
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_names(value, f"{prefix}.{name}")
        elif not inspect.isclass(value):
            yield f"{prefix}.{name}"
        else:
            members = [member for member, _ in inspect.getmembers(value, _runs_code) if not member.startswith("_")]
            if not issubclass(value, Exception):
                yield from [f"{prefix}.{name}.{member}" for member in members] or [f"{prefix}.{name}"]


def _runs_code(member: object) -> bool:
    return inspect.isfunction(member) or isinstance(member, property | cached_property)


def command_names(command, prefix: str = "gputelemetry"):
    for name, subcommand in command.commands.items():
        is_group = hasattr(subcommand, "commands")
        yield from command_names(subcommand, f"{prefix} {name}") if is_group else [f"{prefix} {name}"]


def not_covered() -> list[str]:
    cases = [name for group in (*FUNCTIONS, *PROGRAMS, WITHOUT_INPUT) for name in group]
    names = (*public_names(), *command_names(typer.main.get_command(app)))
    return [name for name in names if not any(re.match(rf"{re.escape(name)}($|[ ,:])", case) for case in cases)]


def main() -> None:
    parser = seeded_parser(__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="time only the cases with one of these in their name")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sizes of the inputs")
    options = parser.parse_args()
    warnings.simplefilter("ignore", gt.TelemetryWarning)  # the simulator plants sentinels

    def is_wanted(name: str) -> bool:
        return not options.words or any(word in name for word in options.words)

    with tempfile.TemporaryDirectory() as scratch:
        sizes = two_sizes(options.seed, options.scale, Path(scratch))
        print(f"Simulated data, from seed {options.seed}")
        for inputs in sizes:
            print(f"  {inputs.name} store: {inputs.shape.nodes:,} nodes for {inputs.hours} h; {inputs.shape.samplers}")
        print(
            f"{'Times as long as the rival; time; peak memory':<66}{'small input':>23}{'large input':>31}", flush=True
        )
        failed = [name for group in (*FUNCTIONS, *PROGRAMS) for name in time_group(group, sizes, is_wanted)]
        failed += time_group(WITHOUT_INPUT, sizes[:1], is_wanted)
        for inputs in sizes if is_wanted(SIZES_CASE) else ():
            print_store_size(inputs)
    print(f"\nNot covered: {', '.join(not_covered())}")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
