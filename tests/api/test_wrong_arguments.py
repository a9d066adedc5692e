"""What is given in place of the right thing gets a result or our own error."""

import inspect
import subprocess
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from helpers import COMMAND, T0, gpu, sacct
from typer.testing import CliRunner

import gputelemetry as gt
from gputelemetry.cli.commands import app

SAMPLES = gpu(count=6, gpu_util=0.5)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arguments")
    return gt.ingest(SAMPLES, folder / "store", jobs=sacct(folder / "sacct", (1, 0, 60, "n1", 1)))


def test_every_argument_refuses_an_object_of_no_use(store):
    job = gt.classify(store)
    calls = {
        gt.read: {"paths": SAMPLES},
        gt.classify: {"source": SAMPLES},
        gt.characterize: {"source": store},
        gt.ingest: {"paths": SAMPLES, "store": store},
        gt.read_jobs: {"paths": store.jobs()},
        gt.study: {"table": job.to_frame()},
        gt.metrics.summarize: {"samples": SAMPLES},
        gt.Prometheus: {"url": "http://127.0.0.1:1"},
        gt.Store: {},
        gt.Collector: {},
        gt.plot.heatmap: {"job": job},
        store.trace: {"job_id": 1},
        store.sql: {"query": "select 1"},
        job.by: {"by": "gpu"},
        job.save: {},
    }
    for function, needed in calls.items():
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.annotation not in (bool, bool | None):
                with pytest.raises(gt.TelemetryError):
                    function(**needed | {name: object()})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gpus": [4, 5]}, "give classify only_gpus"),
        ({"attempt": "1"}, r"attempt is '1'.\nGive a whole number."),
        ({"columns": [1, 2]}, "Give text or a list."),
        ({"site": 3}, "Give a path."),
        ({"source": ""}, "'' is not a path"),
        ({"source": ["a\0"]}, "is not a path"),
        ({"source": [SAMPLES, 3]}, "Give only frames"),
        ({"jobs": ""}, "'' is not a path"),
    ],
)
def test_the_error_names_the_argument_and_what_it_takes(arguments, message):
    with pytest.raises(gt.TelemetryError, match=message):
        gt.classify(**{"source": SAMPLES} | arguments)


def test_numbers_of_numpy_and_epoch_seconds_will_do(store):
    assert gt.classify(store, job=np.int64(1), attempt=np.int32(1), only_gpus=np.arange(1)).gpus == 1
    assert gt.characterize(store, since=T0, findings=0).height == 1


def test_a_month_or_one_instant_chooses_jobs(store):
    assert gt.characterize(store, since="2026-01", until="2026-03").height == 1
    assert gt.characterize(store, since=T0 + 0.5, until=T0 + 0.5).height == 1


def test_an_empty_path_on_the_command_line_is_not_the_working_folder(store):
    with pytest.raises(gt.TelemetryError, match="'' is not a path"):
        CliRunner().invoke(app, ["ingest", "", "--store", str(store.path)], catch_exceptions=False)


@pytest.mark.parametrize("name", ["jobs.csv", "jobs.json", "jobs.parquet"])
def test_a_job_table_is_said_to_be_one(name, store, tmp_path):
    CliRunner().invoke(app, ["characterize", str(store.path), "-o", str(tmp_path / name)], catch_exceptions=False)
    for function, *sources in [
        (gt.classify, tmp_path / name),
        (gt.compare, tmp_path / name, SAMPLES),
        (gt.characterize, tmp_path),
        (gt.classify, gt.characterize(store)),
    ]:
        with pytest.raises(gt.TelemetryError, match="this is a job table"):
            function(*sources)
    assert gt.study(tmp_path / name).jobs.height == 1
    SAMPLES.write_csv(tmp_path / "run.csv")
    with pytest.warns(gt.TelemetryWarning, match="passed over: this is a job table"):
        assert gt.characterize(tmp_path)["job_id"].to_list() == ["run"]


def test_a_files_name_need_not_be_utf_8(tmp_path):
    (tmp_path / "caf\udce9.csv").write_text(SAMPLES.drop("node").write_csv())
    assert gt.characterize(tmp_path)["job_id"].to_list() == [r"caf\udce9"]
    assert gt.ingest(tmp_path, tmp_path / "store").sql("select distinct node from samples").item() == r"caf\udce9"


def test_sql_gives_types_that_polars_lacks(store):
    query = 'select "end" - start as ran, [interval 1 day] as days, job_id::blob as bytes from jobs'
    assert store.sql(query).rows() == [(timedelta(minutes=1), "[1 day]", b"1")]
    result = CliRunner().invoke(app, ["sql", str(store.path), query], catch_exceptions=False)
    assert result.stdout == "ran,days,bytes\nPT1M,[1 day],31\n"
    with pytest.raises(gt.TelemetryError, match="Cast it to varchar"):
        store.sql("select 'infinity'::timestamptz")
    assert store.sql("select 'infinity'::timestamptz::varchar").item() == "infinity"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
def test_a_full_disk_under_stdout_is_an_error_without_a_traceback():
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([*COMMAND, "--version"], stdout=full, stderr=subprocess.PIPE, text=True, timeout=120)
    assert (result.returncode, result.stderr.count("\n")) == (2, 2)
    assert "No space left" in result.stderr
