"""Small builders that the tests share."""

import io
import os
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from gputelemetry.cli import main
from gputelemetry.core.schema import SPANS

PROJECT = Path(__file__).resolve().parents[1]
SAMPLE = PROJECT / "data/sample"
REAL = PROJECT.parent / "shared/real"
needs_real = pytest.mark.skipif(not REAL.is_dir(), reason="other people's recordings are not in ../shared/real")

# Set this to run the property tests on more seeds than there is time for in every run.
SEEDS = range(int(os.environ.get("PROPERTY_SEEDS", "3")))

T0 = 1_767_225_600  # 2026-01-01T00:00:00Z
COMMAND = [sys.executable, "-m", "gputelemetry"]


def at(seconds):
    return datetime.fromtimestamp(T0, UTC) + timedelta(seconds=seconds)


def gpu(index=0, *, node="n1", count=None, start=0, step=10, **counters):
    """One GPU's samples. Each counter is a list, or one value for all samples."""
    count = count or max(len(values) for values in counters.values() if isinstance(values, list))
    columns = {name: values if isinstance(values, list) else [values] * count for name, values in counters.items()}
    times = [at(start + step * n) for n in range(count)]
    frame = pl.DataFrame({"time": times, "node": node, "gpu": index, **columns}, strict=False)
    return frame.with_columns(pl.col(pl.Int64, pl.Null).exclude("gpu", "job_id").cast(pl.Float64))


def together(*frames):
    return pl.concat(frames, how="diagonal")


def node(name="n1", gpus=4, **arguments):
    return together(*(gpu(index, node=name, **arguments) for index in range(gpus)))


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(line + "\n" for line in lines))
    return path


def sacct(path, *jobs):
    """Records from (id, start, end, node list, GPUs), with times in seconds from T0."""
    lines = [
        f"{job}|{T0 + start}|{'Unknown' if end is None else T0 + end}|{nodes}|gres/gpu={gpus}"
        for job, start, end, nodes, gpus in jobs
    ]
    return write(path, "JobID|Start|End|NodeList|AllocTRES", *lines)


LDMS_HEADER = "#Time,Time_usec,ProducerName,job_id,app_id,gpu_id,gpu_utilization,power_usage"


def ldms_rows(seconds, nodes=("n1",), gpus=2):
    return [
        f"{T0 + t}.000100,100,{name},7,0,{index},90,250.5" for t in seconds for name in nodes for index in range(gpus)
    ]


def run(*arguments, cwd=".", **options):
    """The command's result. Starting Python costs more than most commands do, so it runs here if it can."""
    if options or "collect" in arguments:  # it handles signals, and hands its own streams to a child
        return run_process(*arguments, cwd=cwd, **options)
    words, out, err = ["gputelemetry", *map(str, arguments)], io.StringIO(), io.StringIO()
    with (
        chdir(cwd),
        patch("sys.argv", words),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as end,
    ):
        main()
    return subprocess.CompletedProcess(words, end.value.code or 0, out.getvalue(), err.getvalue())


def run_process(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)


def as_recorded(samples):
    """Without the columns that are worked out from a sample's neighbours."""
    return samples.drop(SPANS)


def all_samples(store):
    return store.scan().collect().sort("node", "gpu", "time")


def close_to(expected, **tolerance):
    """`pytest.approx` for a row that also has text, lists and nulls."""
    return {
        name: pytest.approx(value, **tolerance) if isinstance(value, float) else value
        for name, value in expected.items()
    }


def assert_nearly_same_table(left, right, **options):
    """For what a release made of evenly sampled jobs, each of whose samples then stood for the same time."""
    assert_frame_equal(left, right, rel_tol=0.005, abs_tol=1e-5, **options)


def assert_same_table(left, right):
    assert_frame_equal(left, right, rel_tol=1e-9, abs_tol=1e-12)


def assert_no_stray_files(store):
    """Check that a store's folder has its fixed files and those that its manifest names, and no others."""
    from gputelemetry.store.state.manifest import load_manifest  # most tests need no store

    manifest = load_manifest(store)
    on_disk = {str(path.relative_to(store)) for path in store.rglob("*") if path.is_file()}
    fixed = {"lock", "manifest.json", "reserve", f"spare/manifest-{manifest.generation}.json"}
    assert on_disk - fixed == manifest.files.union(*manifest.retired)
