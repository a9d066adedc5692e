import shutil

import pytest

import gputelemetry as gt
from gputelemetry.simulate import Machine

# Fixtures that skip a test where something optional is not installed.
OPTIONAL = {"torch", "prometheus"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if OPTIONAL & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.optional)


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch", reason="PyTorch is not installed; 'make torch' adds it")


@pytest.fixture(scope="session")
def prometheus():
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        pytest.skip("prometheus and promtool are not installed; Debian has both in the package prometheus")


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """A folder with a simulated machine's `ldms`, `sacct.txt` and `truth.csv`, and their `store`. Do not change it."""
    folder = tmp_path_factory.mktemp("simulated")
    Machine(nodes=24, hours=4, seed=1).write(folder)
    gt.ingest(folder / "ldms", folder / "store", jobs=folder / "sacct.txt")
    return folder
