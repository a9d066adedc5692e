import pytest

import gputelemetry as gt
from gputelemetry.simulate import Machine


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """A folder with a simulated machine's `ldms`, `sacct.txt` and `truth.csv`, and their `store`. Do not change it."""
    folder = tmp_path_factory.mktemp("simulated")
    Machine(nodes=24, hours=4, seed=1).write(folder)
    gt.ingest(folder / "ldms", folder / "store", jobs=folder / "sacct.txt")
    return folder
