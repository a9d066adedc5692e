"""The training tools reach their targets on other people's measurements, by the benchmark's own methods."""

import re
import runpy
from itertools import islice

import pytest
from helpers import PROJECT, REAL, needs_real


@pytest.fixture(scope="module")
def benchmark():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(PROJECT / "benchmarks")
        return runpy.run_path(PROJECT / "benchmarks/training.py")


@needs_real
@pytest.mark.parametrize(
    ("section", "targets"), [("power_settings", 4), ("workers", 4), ("fitted_memory", 3), ("collocation", 4)]
)
def test_targets(section, targets, benchmark):
    figures = list(islice((figure for figure in benchmark[section](REAL) if figure.target), targets))
    assert len(figures) == targets
    for figure in figures:
        target = float(re.search(r"\d+", figure.target)[0])
        if figure.target.startswith("at"):
            assert 100 * figure.ours <= target if "most" in figure.target else 100 * figure.ours >= target, figure
        else:
            assert figure.ours == target, figure


@needs_real
def test_the_next_batch_size(benchmark):
    models, _ = benchmark["data"].timm_models(REAL)
    models = [runs for runs in models[::10] if runs.height > 2]  # all of them take half a minute
    predicted = [benchmark["training"].fit_memory(runs[:-1]).predict(runs[-1])["peak_mib"][0] for runs in models]
    errors = sorted(benchmark["errors"](predicted, [runs["peak_mib"][-1] for runs in models]))
    assert errors[len(errors) // 2] <= 0.03
