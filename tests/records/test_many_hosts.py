"""A few short ranges can name more hosts than the memory holds."""

import json

import pytest
from helpers import T0, run, sacct, write
from job_files import scontrol_job

import gputelemetry as gt
from gputelemetry.core import limits

WIDE = [(job, 100 * job, 100 * job + 100, "n[1-199999]", 799_996) for job in range(1, 201)]
TIMES = f"{T0},{T0 + 100}"
# In each of these, job 1 and job 2 name 100 hosts or GPUs more than the 16 that are free.
FORMS = {
    "hosts": ["job_id,start,end,nodelist", f"1,{TIMES},a[1-116]", f"2,{TIMES},b[1-116]"],
    "a count": ["job_id,start,end,nodes", f"1,{TIMES},116", f"2,{TIMES},116"],
    "GPUs": ["job_id,start,end,nodelist,gpu_ids", f"1,{TIMES},a[1-2],0-57", f"2,{TIMES},b[1-2],0-57"],
    "a log": [f"time={T0} job={job} node=n{job} gpu_ids=0-115" for job in (1, 2)],
    "scontrol": [scontrol_job(job, 0, 9, "n1", 116, ("n1", "gpu:116(IDX:0-115)")) for job in (1, 2)],
}


def test_the_refusal_names_the_line_and_writes_nothing(tmp_path):
    sacct(tmp_path / "j.txt", (999, 0, 9, "n1", 4), *WIDE)
    result = run("ingest", "--jobs", "j.txt", "--store", "s", cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr.startswith("error: j.txt:3: the job records name more than the limit of 10,000,000 hosts")
    assert not (tmp_path / "s").exists()


def test_json_of_the_controller_is_refused_too(tmp_path):
    job = {"job_state": "RUNNING", "nodes": "n[1-199999]", "gres_detail": ["gpu:4(IDX:0-3)"], "start_time": T0}
    jobs = [job | {"job_id": number, "tres_alloc_str": "gres/gpu=4"} for number in range(1, 2000)]
    with pytest.raises(gt.TelemetryError, match="limit of 10,000,000 hosts"):
        gt.read_jobs(write(tmp_path / "squeue.json", json.dumps({"jobs": jobs})))


@pytest.mark.parametrize("form", FORMS)
def test_every_way_to_name_many_counts(form, tmp_path, monkeypatch):
    path = write(tmp_path / "jobs", *FORMS[form])
    monkeypatch.setattr(limits, "NAMES_IN_RECORDS", 200)
    assert gt.read_jobs(path).height == (0 if form == "a log" else 2)
    monkeypatch.setattr(limits, "NAMES_IN_RECORDS", 199)
    with pytest.raises(gt.TelemetryError, match="limit of 199 hosts or GPUs") as raised:
        gt.read_jobs(path)
    assert raised.value.path == str(path)


def test_files_count_together_and_a_period_at_a_time_is_the_cure(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "NAMES_IN_RECORDS", 150)
    files = [sacct(tmp_path / f"day{day}", (day, 100 * day, 100 * day + 9, "n[1-116]", 464)) for day in (1, 2)]
    with pytest.raises(gt.TelemetryError, match=r"day2:2: .*\n.*a shorter period's records at a time"):
        gt.ingest([], tmp_path / "s", jobs=files)
    for file in files:
        store = gt.ingest([], tmp_path / "s", jobs=file)
    assert store.jobs()["nodes"].to_list() == [116, 116]


def test_any_number_of_small_jobs_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "NAMES_IN_RECORDS", 0)
    assert gt.read_jobs(sacct(tmp_path / "j", *((job, 0, 9, "n[1-16]", 64) for job in range(1, 101)))).height == 100
