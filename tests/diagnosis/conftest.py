import runpy

import pytest
from helpers import PROJECT


@pytest.fixture(scope="session")
def benchmark():
    return runpy.run_path(str(PROJECT / "benchmarks/diagnosis.py"))
