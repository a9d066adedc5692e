"""Users' text stays text in a spreadsheet and in a pipe."""

import csv
import io
import json

import polars as pl
import pytest
from helpers import T0, node, run

import gputelemetry as gt
from gputelemetry.report.export import write_table

ESCAPES = "a\x1b[2J\x9b\u202e\r\tb\nc"
NAMES = ["=1+1", "'=1+1", "@SUM(1)", "^.*$", ESCAPES]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    starts = [T0 + 100 * at for at in range(len(NAMES))]
    records = pl.DataFrame({"job_id": list("12345"), "start": starts, "name": NAMES, "nodelist": "n1", "gpus": 4})
    records = records.with_columns(end=pl.col("start") + 100)
    return gt.ingest(node(count=50, gpu_util=0.9), tmp_path_factory.mktemp("text") / "store", jobs=records).path


def test_a_formula_as_a_columns_name_is_guarded(store, tmp_path):
    query = "pivot (select name, gpus from jobs where job_id < '5') on name using sum(gpus)"
    assert run("sql", store, query, "-o", tmp_path / "t.csv").returncode == 0
    for text in (run("sql", store, query).stdout, (tmp_path / "t.csv").read_text()):
        assert text == "'=1+1,'=1+1,'@SUM(1),^.*$\n4,4,4,4\n"


def test_a_guarded_name_comes_back_from_a_job_table(store, tmp_path):
    write_table(gt.characterize(store).with_columns(pl.lit(7).alias("-O3")), tmp_path / "jobs.csv")
    jobs = gt.study(tmp_path / "jobs.csv").jobs
    assert (jobs["-O3"][0], jobs["name"][-1]) == (7, ESCAPES)


@pytest.mark.parametrize("query", ["select name from {}", "pivot (select name from {}) on name using count(*)"])
def test_a_pipe_gets_no_escapes(query, store):
    text = run("sql", store, query.format("jobs where job_id = '5'")).stdout
    assert ["a\\x1b[2J\\x9b\\u202e\\r\tb\nc"] in list(csv.reader(io.StringIO(text)))


def test_json_has_the_text_and_no_raw_escape(store, tmp_path):
    text = run("compare", store, "--job", 4, "--job", 5, "--json").stdout
    assert json.loads(text)[1]["name"] == ESCAPES
    assert text.strip().isprintable()
