"""Records that a real Slurm wrote, against what its jobs saw from inside. The samples are simulated."""

import json
import re
from pathlib import Path

import polars as pl
import pytest
from helpers import T0, at, gpu, node, together, write
from pytest import approx

import gputelemetry as gt
from gputelemetry.core.tally import Tally
from gputelemetry.records.load import load_records

HERE = Path(__file__).parent / "slurm-22.05"
LOGS = HERE / "gpus-*.log"
ZERO = 1_798_198_000 - T0
HEADER = "JobID|JobIDRaw|User|State|Start|End|NodeList|AllocTRES"
FIELDS = (HERE / "sacct-doc.txt").read_text().partition("\n")[0].replace("|", ",")
quiet = pytest.mark.filterwarnings("error::gputelemetry.TelemetryWarning")

# Job, start, end, and the GPUs: 0 to 3 are n1's, and 4 to 7 are n2's.
RUNS = """
    1 134 149 01234567; 2 150 223 4; 3 151 163 0; 4 151 176 12; 6 167 179 03; 7_0 169 180 56; 7_1 176 187 12;
    7_2 180 190 03; 7_3 180 191 56; 11 203 211 01; 11 234 248 12; 12 203 234 23; 13 215 236 0; 14+0 251 264 0123;
    14+1 251 264 45; 16 264 275 0; 17 264 275 4; 18 265 276 1; 19 265 276 2; 20 265 276 3; 21 265 276 5; 22 265 276 6;
    24 277 288 01234; 25 289 299 01234567; 25 299 314 0123; 26 300 311 4567; 27 315 323 0123; 27 333 348 0123;
    28 323 332 0123; 29_0 350 357 0123; 31 359 369 0123; 32 359 369 456; 33 369 379 4567; 51 844 854 01; 51 976 997 12
"""


def watts(gpus):
    """The mean tells which GPUs it is of."""
    return sum(100 + 2 ** int(number) for number in gpus) / len(gpus)


TRUTH = {
    (job, int(start)): (int(end), len(gpus), approx(watts(gpus)))
    for job, start, end, gpus in map(str.split, RUNS.split(";"))
}
UNLOGGED = {("11", 234): (248, 2, None)}  # Slurm ran no prolog for this restart


@pytest.fixture(scope="module")
def samples():
    times = {"start": ZERO + 120.5, "step": 1, "count": 880}
    return together(*(gpu(n % 4, node=f"n{n // 4 + 1}", gpu_util=0.9, power_w=watts([n]), **times) for n in range(8)))


def seconds(time):
    return round((time - at(ZERO)).total_seconds())


def ended_runs(store):
    table = gt.characterize(store).filter(pl.col("state") != "RUNNING")
    rows = table.select("job_id", "start", "end", "gpus", "power_w_mean").rows()
    return {(job, seconds(start)): (seconds(end), gpus, power) for job, start, end, gpus, power in rows}


def truth(*, only=None, without=()):
    runs = TRUTH | UNLOGGED
    return {run: runs[run] for run in runs if (run[0] in only if only else run[0] != "51") and run not in without}


def record(job, start, end, nodes="n1", tres="gres/gpu=2", *, raw=None, user="u"):
    state, end = ("RUNNING", "Unknown") if end is None else ("COMPLETED", T0 + end)
    return f"{job}|{raw or job}|{user}|{state}|{T0 + start}|{end}|{nodes}|{tres}"


@quiet
def test_the_documented_export_with_the_prolog_logs(samples, tmp_path):
    store = gt.ingest(samples, tmp_path, jobs=[HERE / "sacct-doc.txt", LOGS])
    assert ended_runs(store) == truth()
    whole = gt.classify(store, job=14)
    assert (whole.job_id, whole.nodes, whole.gpus, whole.power_w_mean) == ("14", 2, 6, approx(watts("012345")))
    assert (whole.gpu_hours, whole.coverage, whole.samples.height) == (approx(6 * 13 / 3600), 1, 6 * 13)
    assert [gt.classify(store, job=job).gpus for job in ("14+0", "14+1", 15)] == [4, 2, 2]


def test_a_run_does_not_get_the_gpus_of_an_earlier_one_that_the_export_lacks(samples, tmp_path):
    with pytest.warns(gt.TelemetryWarning, match="'11', the GPUs were logged before the start.*sacct -D"):
        store = gt.ingest(samples, tmp_path, jobs=[HERE / "sacct-noD.txt", LOGS], tz="UTC")
    assert ended_runs(store) == truth(without=[("11", 203), ("27", 315), ("33", 369)])


def test_jobcomp(samples, tmp_path):
    """Job 31 asked for one GPU and got four. Job 25 asked for eight and gave up four."""
    with pytest.warns(gt.TelemetryWarning, match=r"1 job record set aside: .* resized began.*jobcomp.txt:27"):
        store = gt.ingest(samples, tmp_path, jobs=[HERE / "jobcomp.txt", LOGS], tz="UTC")
    assert ended_runs(store) == truth(without=[("25", 289)])
    names = dict(store.jobs().select("job_id", "name").rows())
    assert [names[job] for job in ("17", "18", "21")] == ['sp ace, "q" UserId=x(1)', "new\nline", "=cmd()+"]
    assert store.jobs().filter(job_id="11")["state"].to_list() == ["REQUEUED", "COMPLETED"]


def test_jobcomp_without_slurmdbd_does_not_tell_gpu_jobs_from_others(tmp_path):
    jobcomp = HERE / "jobcomp-without-slurmdbd.txt"
    log = write(tmp_path / "log", "time=1798208066 job=1 node=n1 gpu_ids=0,1")
    with pytest.warns(gt.TelemetryWarning, match="jobcomp counts no GPUs"):
        store = gt.ingest(
            node(count=9, start=1_798_208_062 - T0, step=1, power_w=70), tmp_path / "s", jobs=jobcomp, tz="UTC"
        )
    assert gt.characterize(store)["attribution"].to_list() == ["ambiguous"] * 2
    table = gt.characterize(gt.ingest([], store, jobs=log))
    assert table.select("gpus", "power_w_mean").rows() == [(2, 70), (None, None)]


def test_a_damaged_line_of_jobcomp_is_counted(tmp_path):
    first, second = (HERE / "jobcomp-without-slurmdbd.txt").read_text().splitlines()
    with pytest.warns(gt.TelemetryWarning, match="2 job records set aside: the record is cut short"):
        assert gt.read_jobs(write(tmp_path / "log", first[3:], second, first[3:]), tz="UTC").height == 1


def test_the_controller_without_slurmdbd_still_tells_a_gpu_jobs_end(tmp_path):
    dumps = write(tmp_path / "dumps", (HERE / "scontrol-requeued.txt").read_text().replace(",gres/gpu=2", ""))
    runs = gt.read_jobs(dumps, tz="UTC").select("end", "gpus").rows()
    assert runs == [(at(ZERO + 854), 2), (at(ZERO + 997), 2)]


@quiet
def test_the_controller_alone_tells_when_a_run_was_requeued_or_resized(samples, tmp_path):
    store = gt.ingest(samples, tmp_path, jobs=[HERE / "scontrol.txt", HERE / "scontrol-requeued.txt"], tz="UTC")
    assert ended_runs(store) == truth(only=("17", "25", "33", "51"))
    assert store.jobs().filter(job_id="17").select("user", "name").row(0) == ("root", 'sp ace, "q" UserId=x(1)')


@pytest.mark.parametrize("order", [(0, 1, 3, 4), (4, 3, 1, 0), (0, 4), (0, 1)])
def test_dumps_of_a_requeued_job_can_come_one_by_one(order, tmp_path):
    dumps = re.split("(?=JobId=)", (HERE / "scontrol-requeued.txt").read_text())[1:]
    for number in order:
        store = gt.ingest([], tmp_path / "store", jobs=write(tmp_path / "dump", dumps[number]), tz="UTC")
    runs = [(state, seconds(end)) for state, end in store.jobs().select("state", "end").rows()]
    assert runs == [("REQUEUED", 854), ("COMPLETED", 997)][: 1 + (4 in order)]


def test_a_later_attempt_closes_a_run_until_its_own_end_comes(tmp_path):
    def ends(*records):
        return gt.ingest([], tmp_path / "s", jobs=write(tmp_path / "sacct", HEADER, *records)).jobs()["end"].to_list()

    assert ends(record(7, 0, None)) == [None]
    with pytest.warns(gt.TelemetryWarning, match="'7', no record tells when a run ended.*sacct -D"):
        assert ends(record(7, 500, 900)) == [at(500), at(900)]
    assert ends(record(7, 0, 100), record(7, 500, 900)) == [at(100), at(900)]


def test_a_quick_restart_is_not_lost_under_the_stored_record_of_the_run_before(tmp_path):
    for records in ([record(7, 0, None)], [record(7, 0, 10), record(7, 30, None)]):
        store = gt.ingest([], tmp_path / "s", jobs=write(tmp_path / "sacct", HEADER, *records))
    assert store.jobs()["end"].to_list() == [at(10), None]


@pytest.mark.parametrize("ingests", [1, 2])
def test_arrays_without_raw_ids_are_explained(ingests, tmp_path):
    given = [HERE / "sacct-fixed-wide.txt", LOGS]
    with pytest.warns(gt.TelemetryWarning, match="4 jobs, such as '7_0', the records have no JobIDRaw"):
        for jobs in given if ingests == 2 else [given]:
            gt.ingest([], tmp_path, jobs=jobs, tz="UTC")


@quiet
@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("sacct-noheader.txt", {"16": "a|b|c", "18": "new\nline", "19": "ünï ??"}),
        ("sacct-doc.txt", {"16": "a|b|c", "18": "new\nline"}),
        ("sacct-fixed-wide.txt", {"18": "new\nline"}),
        ("sacct-all.txt", {"16": "a|b|c", "21": "=cmd()+"}),
    ],
)
def test_names_with_separators_and_line_breaks(file, names):
    jobs = gt.read_jobs(HERE / file, tz="UTC", columns=FIELDS)
    assert names.items() <= dict(jobs.select("job_id", "name").rows()).items()


@pytest.mark.parametrize(
    ("trace", "job", "expected"),
    [
        ("t2", None, ("38", "exact", 2, 315)),
        ("t6", "42+1", ("42+1", "exact", 2, 315)),
        ("t6", 42, ("42", "exact", 4, 310)),
        ("t6", None, ("42", "exact", 4, 310)),
        ("t7", None, ("44", "label", 4, 315)),  # it had no GPUs, and so no record; job 37 was its neighbour
    ],
)
def test_a_trace_finds_its_record_by_its_label(trace, job, expected):
    found = gt.classify(HERE / "collect" / trace, jobs=HERE / "collect/sacct.txt", job=job)
    assert (found.job_id, found.attribution, found.gpus, found.power_w_mean) == (
        *expected[:3],
        approx(expected[3], abs=1),
    )


@pytest.mark.parametrize("index", [0, 1])
def test_a_jobs_own_trace_does_not_make_its_node_seem_small(index, tmp_path):
    trace = gpu(index, count=10, start=1, gpu_util=0.5, job_id="1", gpu_minor=str(index))
    records = (record(job, job - 1, 101, tres="gres/gpu=1") for job in (1, 2, 3))
    table = gt.characterize(gt.ingest(trace, tmp_path / "store", jobs=write(tmp_path / "sacct", HEADER, *records)))
    assert table["attribution"].to_list() == ["exact", "ambiguous", "ambiguous"]
    assert table.select("gpu_hours", "activity_mean").row(0) == (approx(101 / 3600), 0.5)


def test_a_heterogeneous_job_is_ambiguous_if_a_part_is_and_needs_no_first_part(tmp_path):
    parts = record("50+1", 0, 100, raw=51), record("50+2", 0, 100, "n2", "gres/gpu=1", raw=52)
    samples = together(*(node(name, 2, count=10, gpu_util=0.5) for name in ("n1", "n2")))
    store = gt.ingest(samples, tmp_path / "store", jobs=write(tmp_path / "sacct", HEADER, *parts))
    job = gt.classify(store, job=50)
    assert (job.attribution, job.gpus, job.activity_mean) == ("ambiguous", 3, None)


def test_shards_and_mps_are_gpu_jobs_whose_samples_nothing_can_tell(samples, tmp_path):
    mps = write(tmp_path / "mps", HEADER, record(61, ZERO + 200, ZERO + 300, "n[1-2]", "cpu=2,gres/mps=100"))
    log = write(tmp_path / "log", f"time={T0 + ZERO + 947} job=1 node=n1 gpu_ids=0")
    store = gt.ingest(samples, tmp_path / "store", jobs=[HERE / "sacct-typed.txt", mps, log])
    for job, gpus in ((1, 1), (61, 2)):
        found = gt.classify(store, job=job)
        assert (found.attribution, found.gpus, found.gpu_hours, found.power_w_mean) == ("ambiguous", gpus, None, None)
        assert "shards or MPS" in found.bound_reason
    with pytest.raises(gt.TelemetryError, match="shards or MPS"):
        gt.classify(store, job=1, start="1s")


@pytest.mark.parametrize(("days", "user"), [(900, "u"), (2, "u"), (0.1, "v")])
def test_an_id_that_was_used_again_is_two_jobs(days, user, tmp_path):
    start = round(-days * 86_400)
    jobs = write(tmp_path / "sacct", HEADER, record(70, start, start + 100, user=user), record(70, 0, 100))
    store = gt.ingest(node(gpus=2, count=10, gpu_util=0.5), tmp_path / "store", jobs=jobs)
    assert gt.characterize(store)["attempt"].to_list() == [1, 1]
    assert gt.classify(store, job=70).activity_mean == 0.5

    gt.ingest(node(gpus=2, count=10, start=start, gpu_util=0.25), store)
    with pytest.raises(gt.TelemetryError, match="2 jobs were given the id") as error:
        gt.classify(store, job=70)
    chosen = [gt.classify(store, job=job) for job in re.findall(r"70@[\d-]+", error.value.cure)]
    assert [job.samples["gpu_util"].mean() for job in chosen] == [0.25, 0.5]


def test_a_store_that_lacks_the_newer_columns_is_read_by_todays_rules(samples, tmp_path):
    reused = write(tmp_path / "reused", HEADER, record(3, 0, 100))
    store = gt.ingest(samples, tmp_path / "store", jobs=[HERE / "sacct-noD.txt", LOGS, reused], tz="UTC")
    older = load_records([HERE / "sacct-noD.txt", LOGS, reused], "UTC", Tally())
    is_11 = (pl.col("job_id") == "11") & pl.col("attempt").is_not_null()
    older.drop("is_end_inferred", "cut_field", "running_at").with_columns(
        gpu_ids=pl.when(is_11).then(["n1:0", "n1:1"]).otherwise("gpu_ids"),
        attempt=pl.col("attempt") + ((pl.col("job_id") == "3") & (pl.col("start") > at(0))).cast(pl.Int32),
    ).write_parquet(store.path / "tables/jobs-old.parquet")
    manifest = json.loads((store.path / "manifest.json").read_text())
    manifest["tables"]["jobs"], manifest["records"], manifest["history"] = "tables/jobs-old.parquet", [], {}
    (store.path / "manifest.json").write_text(json.dumps(manifest))
    assert gt.classify(store, job=11).attribution == "ambiguous"
    assert store.jobs().filter(job_id="3")["attempt"].to_list() == [1, 1]
