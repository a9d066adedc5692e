"""Job records that cron meets while they are being written."""

from pathlib import Path

import pytest
from helpers import T0, node, sacct, write

import gputelemetry as gt

SPAN = f"{T0}|{T0 + 600}"
JOBCOMP = (Path(__file__).parent / "slurm-22.05/jobcomp.txt").read_bytes().splitlines(keepends=True)[6].decode()
# Each file, and how many characters it lacks when it is caught.
FILES = {
    "GPUs": (f"JobID|Start|End|NodeList|AllocTRES\n5|{SPAN}|n[1-4]|gres/gpu=16\n", 2),
    "model": (f"JobID|Start|End|NodeList|AllocTRES\n5|{SPAN}|n1|gres/gpu:a=1,gres/gpu:b=1\n", 14),
    "name": (f"JobID|Start|End|NodeList|AllocTRES|JobName\n5|{SPAN}|n1|gres/gpu=2|training\n", 4),
    "id": (f"Start|End|NodeList|AllocTRES|JobID\n{SPAN}|n1|gres/gpu=2|4711\n", 3),
    "cluster": (f"JobID|Start|End|NodeList|AllocTRES|Cluster\n5|{SPAN}|n1|gres/gpu=2|lab\n", 2),
    "index": (f"time={T0} job=9 node=n1 gpu_ids=0,12\n", 2),
    "UUID": (f"time={T0} job=9 node=n1 gpu_ids=0,1 uuids=GPU-aa11,GPU-bb22\n", 3),
    "node": (f"time={T0} job=9 gpu_ids=0,1 node=n12\n", 2),
    "jobcomp": (JOBCOMP, 40),
}


def jobs_after(folder, *texts):
    other = sacct(folder / "sacct", (9, 0, 600, "n1,n12", 2))
    for text in texts:
        (folder / "growing").write_text(text)
        store = gt.ingest([], folder / "store", jobs=[other, folder / "growing"], tz="UTC")
    return store.jobs().rows()


@pytest.mark.parametrize("last", FILES)
def test_once_the_file_is_whole_nothing_is_left_of_a_cut_line(last, tmp_path):
    whole, lacking = FILES[last]
    assert jobs_after(tmp_path / "cut", whole[:-lacking], whole) == jobs_after(tmp_path / "whole", whole)


@pytest.mark.parametrize("last", ["GPUs", "model", "name", "cluster", "index", "UUID"])
def test_a_cut_line_does_not_replace_a_whole_one(last, tmp_path):
    whole, lacking = FILES[last]
    assert jobs_after(tmp_path / "cut", whole, whole[:-lacking]) == jobs_after(tmp_path / "whole", whole)


def test_a_last_line_that_only_lacks_its_end_is_kept_and_can_be_corrected(tmp_path):
    log = f"time,job,node,gpu_index\n{T0},9,n1,1\n{T0},9,n1,3"
    assert jobs_after(tmp_path / "log", log, log)[0][-1] == ["n1:1", "n1:3"]
    table = f"job,start,end,host,gpus\n5,{T0},{T0 + 600},n1,"
    assert jobs_after(tmp_path / "a", table + "1", table + "2") == jobs_after(tmp_path / "b", table + "2\n")


@pytest.mark.parametrize("lines", [[], [""]])
def test_an_empty_export_does_not_stop_an_ingest(lines, tmp_path):
    with pytest.warns(gt.TelemetryWarning, match="sacct: passed over: the file is empty"):
        store = gt.ingest(node(count=3, gpu_util=0.5), tmp_path / "store", jobs=write(tmp_path / "sacct", *lines))
    assert store.scan().collect().height == 12


def test_a_record_with_zero_bytes_is_reported(tmp_path):
    rows = [f"{job}|{SPAN}|n1|gres/gpu=2|{name}\n" for job, name in enumerate(["a", "b\0", "c"], 1)]
    (tmp_path / "sacct").write_text("JobID|Start|End|NodeList|AllocTRES|JobName\n" + "".join(rows))
    with pytest.warns(gt.TelemetryWarning, match="1 job record set aside: the line is damaged by zero bytes"):
        assert gt.read_jobs(tmp_path / "sacct")["job_id"].to_list() == ["1", "3"]
