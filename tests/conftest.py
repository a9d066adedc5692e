import os
import shutil
import subprocess

import pytest

import gputelemetry as gt
from gputelemetry.simulate import Machine

# Fixtures that skip a test where something optional is not installed.
OPTIONAL = {"torch", "prometheus", "slurm"}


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
def slurm():
    """The command that gives a cluster its namespaces: no network but loopback, and no process that outlives it."""
    needed = ("slurmctld", "slurmd", "slurmdbd", "sacct", "munged", "mariadbd", "ip", "unshare", "nsenter", "cc")
    if missing := [name for name in needed if not shutil.which(name, path="/usr/sbin:/usr/bin")]:
        pytest.skip(f"a Slurm cluster needs {', '.join(missing)}; .ci/run lists Debian's packages")
    pytest.importorskip("dask_jobqueue", reason="dask-jobqueue is not installed")
    if os.geteuid():
        pytest.skip("Slurm's daemons need root")
    unshare = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if (tried := subprocess.run([*unshare, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"a Slurm cluster needs namespaces of its own: {tried.stderr.strip()}")
    return unshare


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """A folder with a simulated machine's `ldms`, `sacct.txt` and `truth.csv`, and their `store`. Do not change it."""
    folder = tmp_path_factory.mktemp("simulated")
    Machine(nodes=24, hours=4, seed=1).write(folder)
    gt.ingest(folder / "ldms", folder / "store", jobs=folder / "sacct.txt")
    return folder
