"""Every name that the user docs show exists, and so does every name that a release's docs showed."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import polars as pl
import pytest
import typer
from helpers import PROJECT, SAMPLE, write
from pages import USER_PAGES, blocks, commands, prose

import gputelemetry as gt
from gputelemetry.cli.commands import app
from gputelemetry.diagnosis.findings import RULES
from gputelemetry.metrics.columns import JOB_TABLE
from gputelemetry.store.state.job_rows import row_schema

# What the docs' variables stand for.
VARIABLES = {
    "training": "gt.training",
    "store": "gt.Store",
    "Store": "gt.Store",
    "job": "gt.JobProfile",
    "study": "gt.FleetStudy",
    "live": "gt.Collector",
    "fit": "gt.training.MemoryModel",
    "model": "gt.training.PowerModel",
    "sweep": "gt.training.WorkerSweep",
}
OTHER_TOOLS_FLAGS = {"--comment"}
SITE = ["price_per_kwh = 0.2", "co2_g_per_kwh = 300", "pue = 1.2"]  # each adds a column to a study


def public_names(path, value):
    """Yield what each module or class has, and under `name()` the arguments that each takes."""
    if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
        yield f"{path}()", set(inspect.signature(value).parameters)
    if inspect.ismodule(value):
        members = {name: getattr(value, name) for name in value.__all__}
    elif inspect.isclass(value) and not issubclass(value, Exception):
        members = dict.fromkeys(value.__dataclass_fields__ if dataclasses.is_dataclass(value) else ())
        members |= {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
    else:
        return
    yield path, set(members)
    for name, member in members.items():
        if inspect.ismodule(member) or inspect.isclass(member) or inspect.isfunction(member):
            yield from public_names(f"{path}.{name}", member)


def flags(path, command):
    subcommands = getattr(command, "commands", {})
    words = [word for option in command.params for word in option.opts + option.secondary_opts]
    yield path, {*subcommands, *(word for word in words if word.startswith("-"))}
    for name, subcommand in subcommands.items():
        yield from flags(f"{path} {name}", subcommand)


@pytest.fixture(scope="module")
def offered(simulated, tmp_path_factory):
    """The names that exist, by what has them: a module, a class, a function, a command, a table or a finding."""
    store, job = gt.Store(simulated / "store"), gt.classify(SAMPLE / "one_job.csv")
    study = gt.study(store, since="2026-03-01T02:00", until="2026-03-01T04:00", against="previous")
    whole = gt.study(store, site=write(tmp_path_factory.mktemp("site") / "site.toml", *SITE))
    trace = PROJECT / "tests/traces/format-1/simulated.csv"
    solo = job.samples.drop("job_id")
    screen = gt.training.collocate(pl.concat(gt.classify(solo.filter(gpu=gpu)).to_frame() for gpu in (0, 1)))
    tables = {
        "characterize": gt.characterize(store),
        "collocate": screen.pairs,
        "epochs": gt.training.epochs(PROJECT / "tests/step_logs/format-1.csv"),
        "gpu_health": gt.gpu_health(store),
        "gpu_hours": store.gpu_hours(),
        "job.by": job.by("30s"),
        "phases": gt.phases(trace),
        "power_cap": gt.power_cap(job, [250], limit_w=400),
        "power_cap(store)": gt.power_cap(store, [250], limit_w=400, until="2026-03-01T01:00"),
        "read": gt.read(trace),
        "read_jobs": gt.read_jobs(SAMPLE / "sacct.txt"),
        "scaling": gt.scaling(pl.DataFrame({"gpus": [1, 2], "duration_s": [600, 400]})),
        **{f"study.{name}": table for name, table in (study.tables | whole.tables).items()},
    }
    names = dict([*public_names("gt", gt), *flags("gputelemetry", typer.main.get_command(app))])
    fit = gt.training.fit_memory({"batch_size": [16, 32], "peak_mib": [3350, 5010]})
    for result in (store, job, study, gt.Collector(), screen, fit):
        home = "gt" if type(result).__name__ in gt.__all__ else "gt.training"
        names[f"{home}.{type(result).__name__}"] |= set(dir(result))
    names |= {f"columns of {name}": set(table.collect_schema()) for name, table in tables.items()}
    names["findings"] = {rule.id for rule in RULES}
    return names | {f"limits of {rule.id}": set(rule.limits) for rule in RULES}


def inline_code(page):
    return re.findall(r"`([^`\n]+)`", prose(page))


def python_nodes(page):
    for text in [*(block.text for block in blocks(page) if block.language == "python"), *inline_code(page)]:
        try:
            yield from ast.walk(ast.parse(text))
        except SyntaxError:  # it is of another language
            continue


def full_name(node):
    variable, dot, rest = ast.unparse(node).partition(".")
    return VARIABLES.get(variable, variable) + dot + rest


def test_what_a_release_showed_is_still_there(offered):
    lines = Path(__file__).with_name("released_names.txt").read_text().splitlines()
    promised = [line.split(": ") for line in lines if not line.startswith("#")]
    assert [(owner, name) for owner, names in promised for name in names.split() if name not in offered[owner]] == []


@pytest.mark.parametrize("page", USER_PAGES)
def test_python_names_and_keywords_exist(page, offered):
    shown = []
    for node in python_nodes(page):
        if isinstance(node, ast.Attribute) and not isinstance(node.value, ast.Call):
            shown.append((full_name(node.value), node.attr))
        elif isinstance(node, ast.Call):
            shown += [(f"{full_name(node.func)}()", keyword.arg) for keyword in node.keywords]
    assert [(owner, name) for owner, name in shown if name not in offered.get(owner, [name])] == []


@pytest.mark.parametrize("page", USER_PAGES)
def test_commands_and_flags_exist(page, offered):
    shells = [block.text for block in blocks(page) if block.language in ("sh", "console", "crontab")]
    for words in commands("\n".join(shells + inline_code(page))):
        command = " ".join(["gputelemetry", *words[: 2 if words[0] == "training" else 1]])
        own = words[: words.index("--")] if "--" in words else words
        assert {word for word in own if word.startswith("-")} <= offered[command], words
    alone = {flag for code in inline_code(page) if code.startswith("--") for flag in re.findall(r"--[\w-]+", code)}
    assert alone - OTHER_TOOLS_FLAGS - set().union(*offered.values()) == set()


@pytest.mark.parametrize("page", USER_PAGES)
def test_the_names_that_tables_define_exist(page, offered):
    """These are the first cells of tables of columns, attributes, settings or findings, and keywords as in `site=`."""
    heads = r"Column[^|]*\| (?:Meaning|Gets|Share)|Attribute|Setting|Id|Of all jobs|Of the kept jobs"
    rows = "".join(re.findall(rf"^\| (?:{heads}) \|.*\n((?:\|.*\n)+)", prose(page), re.MULTILINE))
    defined = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|([^|]*)", rows, re.MULTILINE)))
    keywords = re.findall(r"`([a-z_]+)=`", prose(page))
    assert {*defined, *keywords} - set().union(*offered.values()) == set()


def test_the_working_columns_are_those_that_the_glossary_lists():
    section = prose("docs/development.md").partition("### The history's working columns")[2].partition("\n## ")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|([^|]*)", section, re.MULTILINE)))
    assert set(listed) == {name for name in row_schema() if name not in JOB_TABLE and not name.endswith("_at")}
