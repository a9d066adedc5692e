"""A line break in a job's name, which makes the rest of the name look like another record."""

import pytest
from helpers import T0, at, node, run, together, write

import gputelemetry as gt

HEADER = "JobID|User|State|Start|End|NodeList|AllocTRES|JobName"


def record(job, user, nodes, *, start=0, end=600, name="prog"):
    state, end = ("RUNNING", "Unknown") if end is None else ("COMPLETED", T0 + end)
    return f"{job}|{user}|{state}|{T0 + start}|{end}|{nodes}|gres/gpu=4|{name}"


def runs(jobs):
    return sorted(jobs.select("job_id", "user", "start", "end").rows())


@pytest.mark.parametrize("is_forgery_first", [False, True])
@pytest.mark.parametrize(("start", "end", "true_end"), [(0, 600, 600), (5, 900, 600), (0, None, 600), (0, None, None)])
@pytest.mark.parametrize("own_header", ["", f"{HEADER.lower()}\n"])
def test_neither_record_replaces_the_other(is_forgery_first, start, end, true_end, own_header, tmp_path):
    forgery = own_header + record(2, "eve", "n2", start=start, end=end)
    lines = [record(1, "eve", "n1", name=f"x\n{forgery}"), record(2, "ada", "n2", end=true_end)]
    path = write(tmp_path / "sacct", HEADER, *(lines if is_forgery_first else lines[::-1]))
    with pytest.warns(gt.TelemetryWarning, match=r"sacct:\d, .*sacct:\d: job '2' is given to 'ada' and to 'eve'"):
        jobs = gt.read_jobs(path)
    assert runs(jobs) == [
        ("1", "eve", at(0), at(600)),
        ("2", "ada", at(0), true_end and at(true_end)),
        ("2", "eve", at(start), end and at(end)),
    ]
    assert sorted(jobs.filter(job_id="2")["attempt"]) == [1, 2]


def test_a_store_keeps_both_and_blames_neither_until_the_cure_settles_it(tmp_path):
    together(node("n1", count=60, gpu_util=0.9), node("n2", count=60, gpu_util=0.0)).write_parquet(tmp_path / "d.pq")
    true, forged = record(2, "eve", "n2", name="x"), record(2, "ada", "n2")
    write(tmp_path / "sacct", HEADER, record(1, "ada", "n1"), true, forged)
    first = run("ingest", "d.pq", "--jobs", "sacct", "--store", "s", cwd=tmp_path)
    assert "note: sacct:3, sacct:4: job '2' is given to 'ada' and to 'eve'." in first.stderr
    store = tmp_path / "s"
    for later in ([true, forged], [forged], [true]):  # as cron's window moves on
        gt.ingest([], store, jobs=write(tmp_path / "later", HEADER, *later))
        table = gt.characterize(store)
        assert table.select("job_id", "attempt", "user").rows() == [("1", 1, "ada"), ("2", 1, "ada"), ("2", 2, "eve")]
        assert table.filter(job_id="2")["attribution"].to_list() == ["ambiguous"] * 2
        assert gt.study(store).users.is_empty()

    gt.ingest([], store, jobs=write(tmp_path / "cure", *(line.rpartition("|")[0] for line in (HEADER, true))))
    table = gt.characterize(store)
    assert table.select("job_id", "attempt", "user").rows() == [("1", 1, "ada"), ("2", 1, "eve")]
    assert table.select("name", "limiter").row(1) == ("x", "idle")


@pytest.mark.filterwarnings("error")
def test_a_later_export_still_corrects_the_user(tmp_path):
    files = [write(tmp_path / user, HEADER, record(2, user, "n2")) for user in ("1001", "ada")]
    assert runs(gt.read_jobs(files)) == [("2", "ada", at(0), at(600))]


def test_every_contested_job_is_named_or_counted(tmp_path):
    lines = [record(job, user, "n1") for job in range(10, 22) for user in ("ada", "eve")]
    with pytest.warns(gt.TelemetryWarning) as notes:
        assert gt.read_jobs(write(tmp_path / "sacct", HEADER, *lines)).height == 24
    assert (len(notes), str(notes[-1].message)) == (11, "2 more jobs have rival records: '20, 21'.")
