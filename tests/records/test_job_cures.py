"""Do what each error about job records suggests. The cures that need Slurm are in test_live_slurm.py."""

import re
import shutil
import subprocess

import pytest
from helpers import T0, at, write

import gputelemetry as gt

SPAN = f"{T0},{T0 + 600}"
LOCAL = "2026-01-01T00:00:00,2026-01-01T00:10:00"
TABLE = f"job_id,start,end,nodelist,gpus\n1,{SPAN},n[1-2],4"


@pytest.mark.parametrize(
    ("content", "cure", "mended", "options"),
    [
        (f"1,{SPAN},n[1-2],4", "--job-columns", None, {"columns": "JobID,Start,End,NodeList,gpus"}),
        (f"job,start,end,host,gpus\n1,{LOCAL},n[1-2],4", "--tz UTC", None, {"tz": "UTC"}),
        (f"job,start,duration,host,gpus\n1,{T0},10,n[1-2],4", r"Add .*\[min\]", ("duration", "duration [min]"), {}),
        (f"job,start,end,host,gpus\n1,{SPAN},n1,2\n1,{SPAN},n2,2", "gpus_per_node", ("gpus", "gpus_per_node"), {}),
        (f"job,start,host,gpus\n1,{T0},n[1-2],4", "job_id, start, end, nodelist and gpus", TABLE, {}),
        ("time,gpu,gpu_util\n1,0,5", "^Give a table with the header job_id,start,end,nodelist,gpus", TABLE, {}),
        (
            f'[{{"run": 1, "start": {T0}, "end": {T0 + 600}, "host": "n[1-2]", "gpus": 4}}]',
            "job_id",
            ("run", "job_id"),
            {},
        ),
        ("job,start,end,host,gpus\n1,00:00:00,00:10:00,n[1-2],4", "epoch seconds", ("00:00:00,00:10:00", SPAN), {}),
        ("job,start,end,host,gpus\n1,01/02/2026 00:00,01/02/2026 00:10,n[1-2],4", "YYYY-MM-DD", TABLE, {}),
    ],
    ids=range(9),
)
def test_the_cure_gives_the_job(content, cure, mended, options, tmp_path):
    with pytest.raises(gt.TelemetryError) as error:
        gt.read_jobs(write(tmp_path / "jobs", content))
    assert re.search(cure, error.value.cure)
    content = content.replace(*mended) if isinstance(mended, tuple) else mended or content
    jobs = gt.read_jobs(write(tmp_path / "jobs", content), **options)
    assert jobs.select("job_id", "start", "end", "hosts", "gpus").rows() == [("1", at(0), at(600), ["n1", "n2"], 4)]


def test_a_log_whose_gpus_could_be_a_count(tmp_path):
    line = f"time={T0} job=1 node=n1 gpus=2"
    with pytest.raises(gt.TelemetryError, match="call the field gpu_ids"):
        gt.read_jobs(write(tmp_path / "log", line))
    given = [write(tmp_path / "log", line.replace("gpus", "gpu_ids")), write(tmp_path / "jobs", TABLE)]
    assert gt.read_jobs(given)["gpu_ids"].to_list() == [["n1:2"]]


@pytest.mark.skipif(not shutil.which("awk"), reason="there is no awk")
def test_the_accounting_log_of_pbs(tmp_path):
    ran = f"user=u group=g start={T0} end={T0 + 600} exec_host=n1/0*8+n2/0*8"
    log = write(
        tmp_path / "FILE",
        "01/01/2026 00:00:00;Q;9.srv;queue=gpu",
        f"01/01/2026 00:10:00;E;9.srv;{ran} exec_vnode=(n1:ngpus=2)+(n2:ngpus=2) Resource_List.ngpus=4",
        f"01/01/2026 00:10:00;E;10.srv;{ran}",
    )
    with pytest.raises(gt.TelemetryError, match="accounting log of PBS") as error:
        gt.read_jobs(log)
    subprocess.run(error.value.cure.partition(": ")[2], shell=True, cwd=tmp_path, check=True)
    jobs = gt.read_jobs(tmp_path / "jobs.csv").select("job_id", "user", "start", "end", "hosts", "gpus")
    assert jobs.rows() == [("9.srv", "u", at(0), at(600), ["n1", "n2"], 4)]


@pytest.mark.parametrize("line", ["JobID|User|Start|End", "03/01/2026 01:00:00;E;9.srv;user=u group=g"])
def test_records_given_as_samples_are_sent_to_the_jobs_option(tmp_path, line):
    (path := tmp_path / "records.txt").write_text(f"{line}\n")
    with pytest.raises(gt.TelemetryError, match="--jobs"):
        gt.classify(path)
