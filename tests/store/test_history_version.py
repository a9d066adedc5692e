"""A change to what a history holds must come with a new version, or stores would go on giving the old results."""

import json
import math
import tempfile
import warnings
from pathlib import Path

import polars as pl
import pytest
from helpers import SAMPLE
from messy import messy_machine

import gputelemetry as gt
from gputelemetry.store.state import job_rows as rows
from gputelemetry.store.state import partials
from gputelemetry.store.state.manifest import load_manifest
from gputelemetry.store.state.method import VERSION

PINNED = Path(__file__).with_name("history-version.json")
CURE = f"Raise VERSION in store/history/method.py, then run: PYTHONPATH=tests python {Path(__file__).name}"
HASHES = ("digest", "held")  # of polars, which may change them


def fingerprint(column):
    """One number for a column, which the last bits of its values do not move."""
    if column.dtype.is_numeric() or column.dtype.is_temporal() or column.dtype == pl.Boolean:
        return math.fsum(column.to_physical().cast(pl.Float64).fill_nan(None).drop_nulls()) + column.null_count()
    return sum(sum(str(value).encode()) for value in column.to_list())


def results(folder):
    samples, records = messy_machine(1, folder)
    found = {}
    for name, inputs, jobs in (("sample", SAMPLE / "ldms", SAMPLE / "sacct.txt"), ("messy", samples, records)):
        store = gt.ingest(inputs, folder / name, jobs=jobs)
        history = load_manifest(store.path).history
        tables = {
            "jobs": rows.read_days(store.path, history.jobs).drop(HASHES),
            "gpu_hours": store.gpu_hours().collect(),
            "partial": partials.read(store.path / history.partials[min(history.partials)])["pieces"],
        }
        found |= {f"{name} {table} {each.name}": fingerprint(each) for table in tables for each in tables[table]}
    return found


def test_results_change_only_with_the_version(tmp_path):
    pinned = json.loads(PINNED.read_text())
    assert pinned["version"] == VERSION, CURE
    assert results(tmp_path) == pytest.approx(pinned["results"], rel=1e-6, abs=1e-6), CURE


if __name__ == "__main__":
    assert not PINNED.exists() or json.loads(PINNED.read_text())["version"] < VERSION, CURE
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        pins = {"version": VERSION, "results": results(Path(scratch))}
    PINNED.write_text(json.dumps(pins, indent=0, sort_keys=True) + "\n")
