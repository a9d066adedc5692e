"""Describe what a program can rely on: names, arguments, flags, columns and finding ids.

At a release, `python tests/surface.py > tests/releases/VERSION.json` pins it. Those files are never rewritten.
"""

import dataclasses
import inspect
import json
import tempfile
import warnings
from importlib import import_module
from pathlib import Path

import polars as pl
import typer
from helpers import PROJECT, SAMPLE, run

import gputelemetry as gt
from gputelemetry.cli.commands import app
from gputelemetry.diagnosis.findings import RULES
from gputelemetry.simulate import Machine

MODULES = ("", ".metrics", ".plot", ".simulate", ".training", ".training.plot")
SPECIAL_METHODS = ("__enter__", "__fspath__", "__iter__", "__len__", "_repr_html_")


def surface():
    """A flat mapping, so that a later release only has to hold every entry of an earlier one."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        return dict([*_names(), *_commands(typer.main.get_command(app), "gputelemetry"), *_results(Path(folder))])


def _names():
    for module in (import_module(f"gputelemetry{suffix}") for suffix in MODULES):
        for name in getattr(module, "__all__", ()):
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))


def _described(path, value):
    yield path, "exists"
    if inspect.isclass(value):
        for name in dir(value):
            if (not name.startswith("_") or name in SPECIAL_METHODS) and not hasattr(Exception, name):
                yield from _described(f"{path}.{name}", getattr(value, name))
        for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
            if not field.name.startswith("_"):
                yield f"{path}.{field.name}", "exists"
    if inspect.isfunction(value) or value in (gt.Collector, gt.Prometheus, gt.Settings, gt.Store, Machine):
        for place, parameter in enumerate(inspect.signature(value).parameters.values()):
            how = "by name" if parameter.kind is parameter.KEYWORD_ONLY else f"at {place}"
            default = "" if parameter.default is parameter.empty else f", default {parameter.default!r}"
            yield f"{path}({parameter.name})", how + default


def _commands(command, path):
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    yield from ((f"{path} argument {place}", _takes(argument)) for place, argument in enumerate(arguments))
    for option in command.params:
        yield from ((f"{path} {flag}", _takes(option)) for flag in option.opts if flag.startswith("-"))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(subcommand, f"{path} {name}")


def _takes(parameter):
    if getattr(parameter, "is_flag", False):
        return "nothing"
    count = "several" if parameter.multiple or parameter.nargs != 1 else "one"
    return count + (", required" if parameter.required else f", default {parameter.default}")


def _results(folder):
    Machine(nodes=24, hours=24, seed=1).write(folder)
    store = gt.ingest(folder / "ldms", folder / "store", jobs=folder / "sacct.txt")
    table, job = gt.characterize(store), gt.classify(SAMPLE / "one_job.csv")
    study, comparison = gt.study(table), gt.compare(job, job)
    trace = PROJECT / "tests/traces/format-1/simulated.csv"
    noon = "2026-03-01T12:00"
    afternoon = gt.study(store, since=noon, until="2026-03-02", against=f"2026-03-01..{noon}")
    frames = {
        "characterize": table,
        "characterize(findings=False)": gt.characterize(store, findings=False),
        "classify": job.to_frame(),
        "compare": comparison.table,
        "epochs": gt.training.epochs(PROJECT / "tests/step_logs/format-1.csv"),
        "gpu_health": gt.gpu_health(store),
        "gpu_hours": store.gpu_hours().head(0).collect(),
        "job.by": job.by("30s"),
        "phases": gt.phases(trace),
        "power_cap": gt.power_cap(job, [250], limit_w=400),
        "power_cap(store)": gt.power_cap(store, [250], limit_w=400, until="2026-03-01T01:00"),
        "read": gt.read(trace),
        "read_jobs": gt.read_jobs(SAMPLE / "sacct.txt"),
        "scaling": gt.scaling(pl.DataFrame({"gpus": [1, 2], "duration_s": [600, 400]})),
        "summarize": gt.metrics.summarize(job.samples),
        **{f"sql {name}": store.sql(f"from {name} limit 0") for name in ("samples", "jobs", "job_table", "gpu_hours")},
        **{f"study.{name}": frame for name, frame in study.tables.items()},
        **{f"study(store).{name}": frame for name, frame in afternoon.tables.items() if name not in study.tables},
    }
    for source, frame in frames.items():
        yield from ((f"{source}: column {name}", str(dtype)) for name, dtype in frame.schema.items())
    for source, result in {"study": study, "compare": comparison, "store": store, "summary": store.summary}.items():
        yield from ((f"{source}: attribute {name}", "exists") for name in dir(result) if not name.startswith("_"))
    yield from ((f"compare: measure {name}", "exists") for name in comparison.table["measure"])
    for facts in json.loads(run("inspect", trace, SAMPLE / "sacct.txt", "--json").stdout):
        yield from ((f"inspect: key {name}", "exists") for name in facts)
    for rule in RULES:
        yield f"finding {rule.id}", rule.about
        yield from ((f"finding {rule.id}: limit {name}", "exists") for name in rule.limits)


if __name__ == "__main__":
    print(json.dumps(surface(), indent=0, sort_keys=True))
