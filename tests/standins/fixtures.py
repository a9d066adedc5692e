"""What the collector's tests share. They wait for what they need, never for a time, so that load cannot fail them."""

import csv
import ctypes
import os
import shutil
import sys
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pynvml
import pytest

import standins
from gputelemetry.collect.request import Request
from gputelemetry.collect.sources import open_probes

needs_standins = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="the stand-in driver needs Linux and a C compiler"
)


@cache
def _built(base):
    (base / "standins").mkdir()
    return standins.build(base / "standins")


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return _built(tmp_path_factory.getbasetemp())


@pytest.fixture
def node(tmp_path_factory, monkeypatch):
    """Call it to put this process, and so all that it starts, on a simulated node."""
    built = _built(tmp_path_factory.getbasetemp())

    def move_in(*gpus, **options):
        wanted = standins.environment(built, *gpus, **options)
        for name in os.environ.keys() - wanted.keys():
            monkeypatch.delenv(name)
        for name, value in wanted.items():
            monkeypatch.setenv(name, value)

    return move_in


@pytest.fixture
def opened(node, tmp_path, monkeypatch):
    """Call it for the probes of a simulated node, in this process, and the list that their notes go to."""

    def open_node(*gpus, interval=0.1, all_gpus=False, **options):
        node(*gpus, STANDIN_CALLS=tmp_path / "calls", **options)
        driver = Path(os.environ["LD_LIBRARY_PATH"].split(os.pathsep)[0], "libnvidia-ml.so.1")
        monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(driver)) if driver.exists() else None)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        notes = []
        return open_probes(Request("", interval, None, all_gpus, None), "n1", notes.append, cleanup), notes

    with ExitStack() as cleanup:
        yield open_node


def calls():
    """The name of each call so far to the driver about a GPU, and "dcgmi" for each run of that."""
    return Path(os.environ["STANDIN_CALLS"]).read_text().split()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def rows(path, gpu=None):
    """The whole rows of a trace or a folder of them, read without the product."""
    found = []
    for file in [path] if Path(path).is_file() else sorted(Path(path).glob("*.csv")):
        lines = Path(file).read_text().split("\n")[:-1]
        found += csv.DictReader(line for line in lines if not line.startswith("#"))
    return [row for row in found if gpu is None or row["gpu"] == str(gpu)]


def wait_for_rows(path, count, *, gpu=None, having="time"):
    wait_for(lambda: sum(bool(row[having]) for row in rows(path, gpu)) >= count)


def descendants(parent):
    """The command line of each process below this one, by id."""
    found = {}
    for child in Path("/proc").glob("[0-9]*"):
        try:
            if int((child / "stat").read_text().rpartition(")")[2].split()[1]) == parent:
                found[int(child.name)] = (child / "cmdline").read_text()
                found |= descendants(int(child.name))
        except OSError:
            continue
    return found


def sampler_of(parent):
    [pid] = [pid for pid, command in descendants(parent).items() if "collect.sampler" in command]
    return pid


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
