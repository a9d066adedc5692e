"""Docstring examples run as a reader would type them: with `gt` and `pl` imported, beside the sample data."""

import sys
from pathlib import Path

import polars as pl
import pytest

import gputelemetry as gt


@pytest.fixture(autouse=True)
def _as_in_a_clone(request):
    if isinstance(request.node, pytest.DoctestItem):
        folder = request.getfixturevalue("tmp_path")
        (folder / "data").symlink_to(Path(__file__).parent / "data")
        request.getfixturevalue("monkeypatch").chdir(folder)
        request.node.dtest.globs.update(gt=gt, pl=pl)
        request.addfinalizer(
            lambda: "matplotlib.pyplot" in sys.modules and sys.modules["matplotlib.pyplot"].close("all")
        )
