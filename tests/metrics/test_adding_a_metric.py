"""The example in docs/development.md is all that a new metric takes."""

import os
import re
import shutil
import subprocess
import sys

from helpers import PROJECT

USE = """
import polars as pl, gputelemetry as gt
from gputelemetry.metrics.memory import hbm_full_share

time = range(1_700_000_000, 1_700_000_004)
samples = gt.read(pl.DataFrame({"time": time, "gpu": 0, "hbm_used_mib": [10, 95, 95, 95], "hbm_total_mib": 100}))
tables = (gt.characterize(gt.ingest(samples, "store")), gt.metrics.summarize(samples), samples.select(hbm_full_share()))
print(*(table["hbm_full_share"].item() for table in tables))
"""


def test_one_declaration_reaches_the_engine_summarize_and_expressions(tmp_path):
    example = re.search(r"```python\n(@per_sample.*?)```", (PROJECT / "docs/development.md").read_text(), re.DOTALL)[1]
    package = shutil.copytree(PROJECT / "gputelemetry", tmp_path / "changed/gputelemetry")
    with (package / "metrics/memory.py").open("a") as subject:
        subject.write(f"from gputelemetry.metrics.definitions import per_sample\n{example}")
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    result = subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.stdout == "0.75 0.75 0.75\n", result.stderr
