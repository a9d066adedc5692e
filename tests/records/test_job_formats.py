"""Job records in all their forms, and as people save them."""

import gzip
import io
import json
from datetime import UTC, datetime, timedelta

import job_files as forms
import polars as pl
import pyarrow as pa
import pytest
from helpers import REAL, T0, at, needs_real, node, run, together, write
from job_files import COMPARED, EXPECTED, FIELDS, FORMS

import gputelemetry as gt
from gputelemetry.records.formats.nersc import is_side_file, side_file_of

PACIFIC = "America/Los_Angeles"
quiet = pytest.mark.filterwarnings("error::gputelemetry.TelemetryWarning")


def read(tmp_path, content, **options):
    (tmp_path / "jobs").write_bytes(content if isinstance(content, bytes) else content.encode())
    return gt.read_jobs(tmp_path / "jobs", **options)


def rows(tmp_path, content, **options):
    return read(tmp_path, content, **options).select(COMPARED).rows()


@quiet
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_records(form, tmp_path):
    assert rows(tmp_path, FORMS[form]) == EXPECTED


SAVED = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Latin-1": lambda text: text.encode("latin-1"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n \n"),
    "twice": lambda text: text + text,
}
TEXTS = ("sacct -P", "fixed width", "scontrol", "table with ';'")


@quiet
@pytest.mark.parametrize("form", [*TEXTS, "sacct --json 23.11"])
def test_however_it_was_saved(form, tmp_path):
    for how, saved in SAVED.items():
        assert rows(tmp_path, saved(FORMS[form])) == EXPECTED, how


@quiet
def test_a_prolog_log_however_it_was_saved(tmp_path):
    export = write(tmp_path / "sacct", forms.delimited())
    logs = [saved(forms.prolog()) for saved in SAVED.values()]
    logs += ["GPU log\n" + forms.prolog(), forms.prolog(forms.spelled("%Y-%m-%dT%H:%M:%S+00:00"))]
    logs += [f"ts,JobId,Host,SLURM_JOB_GPUS\n{T0 + forms.DAY},131,x7,0\n{T0 + forms.DAY},131,n2.example.org,3\n"]
    logs += ["".join(f"[2026-01-15 00:01:01Z] SLURM_JOB_ID=131, Host={at}\n" for at in ("n2, GPUs=3", "x7, GPUs=0"))]
    for log in logs:
        (tmp_path / "log").write_bytes(log if isinstance(log, bytes) else log.encode())
        assert gt.read_jobs([tmp_path / "log", export])["gpu_ids"].to_list() == [None, ["n2:3", "x7:0"], None], log


@quiet
@pytest.mark.parametrize("form", TEXTS)
def test_a_title_above_the_records(form, tmp_path):
    assert rows(tmp_path, "Jobs by user, January\n$ sacct -o JobID,Start,End\n\n" + FORMS[form]) == EXPECTED


@pytest.mark.parametrize("form", TEXTS)
def test_a_last_record_cut_short_is_named(form, tmp_path):
    text = FORMS[form]
    with pytest.warns(gt.TelemetryWarning, match=r"cut short.*jobs:\d"):
        assert rows(tmp_path, text[: text.rindex(str(T0 + forms.DAY + 7200)) + 4]) == EXPECTED[:2]


def test_a_last_field_that_may_be_cut_is_noted(tmp_path):
    with pytest.warns(gt.TelemetryWarning, match="jobs:2: the last line has no line end"):
        assert read(tmp_path, f"job,start,end,gpus,host\n1,{T0},{T0},1,n1")["hosts"].to_list() == [["n1"]]


@quiet
def test_a_later_header_may_have_other_columns_and_rows_any_order(tmp_path):
    first, second, third = forms.sacct_rows()
    text = "\n".join(["|".join(FIELDS), "|".join(third), ";".join(FIELDS[::-1]).upper(), ";".join(second[::-1]), ""])
    assert rows(tmp_path, text + "|".join(FIELDS) + "\n" + "|".join(first) + "\n") == EXPECTED


TIMES = {
    **{unit: lambda s, zeros=zeros: f"{T0 + s}{zeros}" for unit, zeros in (("ms", "000"), ("ns", "0" * 9), ("", ".0"))},
    "µs": lambda seconds: f"{T0 + seconds}000000",
    "offset": lambda seconds: forms.spelled("%Y-%m-%dT%H:%M:%S+02:00")(seconds + 7200),
    "local": lambda seconds: forms.spelled("%Y-%m-%d %H:%M:%S")(seconds + 3600),
    "day first": lambda seconds: forms.spelled("%d/%m/%Y %H:%M:%S")(seconds + 3600),
    "month first": lambda seconds: forms.spelled("%m/%d/%Y %H:%M:%S")(seconds + 3600),
}


@quiet
@pytest.mark.parametrize("form", [forms.delimited, forms.fixed_width, forms.scontrol, forms.table])
def test_however_times_are_spelled(form, tmp_path):
    for how, time in TIMES.items():
        assert rows(tmp_path, form(time=time), tz="Europe/Oslo") == EXPECTED, how


@quiet
def test_units_in_headers_and_cells(tmp_path):
    assert rows(tmp_path, forms.table(time=forms.spelled("%Y-%m-%d %H:%M:%S"), unit=" (UTC)")) == EXPECTED
    for header, cell in (("Duration [h]", "1,5"), ("runtime_min", "90"), ("elapsed", "5400 s"), ("Elapsed", "1:30:00")):
        jobs = read(tmp_path, f"id;start;{header};hosts;gpus\n7,0;{T0},0;{cell};n1 n2;8 GPUs\n")
        assert jobs.select("job_id", "end", "hosts", "gpus").rows() == [("7", at(5400), ["n1", "n2"], 8)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("job,start,end,host\n1,03/04/2026 10:00,03/04/2026 11:00,n1\n", r"jobs:2: .*day or the month first"),
        (f"job,start,duration,host\n1,{T0},90,n1\n", r"(?s)jobs:2: .*'90' has no unit.*\[min\]"),
        (f"job,start,end,host,gpus\n1,{T0},{T0},n1,4\n1,{T0},{T0},n2,4\n", "gpus_per_node"),
        (f"job,start,host\n1,{T0},n1\n", "have no End"),
        ("job=1 node=n1 gpus=2\n", "could be a count or an index"),
        (forms.sacct_json()[:-200], r"jobs:\d+: the JSON is cut short"),
        ('{"jobs": 3}', "not a list of jobs"),
        ("[" * 100_000, "nested too deep"),
        (b"PAR1 and no more", "Parquet file is cut short"),
        ("time,gpu,gpu_util\n1,0,5\n", "no header names a job id"),
        (forms.fixed_width(widths=(12, 12, 9, 10, 19, 19, 10, 15, 10, 19, 12)), r"(?s)jobs:3: AllocTRES is cut.* -P "),
    ],
    ids=range(11),
)
def test_what_cannot_be_read_is_explained(content, message, tmp_path):
    with pytest.raises(gt.TelemetryError, match=message):
        read(tmp_path, content, tz="UTC")


def test_fixed_width_never_takes_a_cut_cell_for_a_whole_one(tmp_path):
    def row(job, raw, nodes, state="CANCELLED by 5"):
        return [job, raw, "u", state, str(T0), str(T0 + 9), "9", nodes, "gres/gpu=1", "", "a"]

    cut = [
        row("1", "1", "n1,n2,n3,n4,n5,n6"),
        row("12345678_1000", "22", "n1", "OUT_OF_MEMORY"),
        row("12345678.batch", "12345678.batch", "n1"),
        row("3", "3", "n1"),
    ]
    with pytest.warns(gt.TelemetryWarning, match=r"1 job record set aside: NodeList is cut short.*jobs:3"):
        jobs = read(tmp_path, forms.fixed_width(rows=cut))
    assert jobs.select("job_id", "state").rows() == [("22", "OUT_OF_MEMORY"), ("3", "CANCELLED")]


@quiet
@pytest.mark.parametrize(("separator", "end"), [("|", ""), ("|", "|"), (",", ""), (";", ""), ("^|^", "")])
def test_without_a_header_the_columns_are_asked_for(separator, end, tmp_path):
    text = forms.delimited(separator, header=False, end=end)
    with pytest.raises(gt.TelemetryError, match="--job-columns"):
        read(tmp_path, text)
    assert rows(tmp_path, text, columns=",".join(FIELDS).lower() + "%30") == EXPECTED
    with pytest.raises(gt.TelemetryError, match="no line has the 30 fields"):
        read(tmp_path, text, columns=FIELDS + ["MaxRSS"] * 19)


def test_fixed_width_without_a_header(tmp_path):
    text = f"7            CANCELLED by 5 {T0} {T0 + 9}    n[1-2]  cpu=1,gres/gpu=8 \n"
    jobs = read(tmp_path, text, columns="JobID,State,Start,End,NodeList,AllocTRES")
    assert jobs.select("state", "hosts", "gpus").rows() == [("CANCELLED", ["n1", "n2"], 8)]


@quiet
def test_frames_and_parquet(tmp_path):
    jobs = read(tmp_path, forms.squeue_json())
    buffer = io.BytesIO()
    jobs.write_parquet(buffer)
    assert jobs["gpu_ids"][1].to_list() == ["n2:0", "x7:0"]
    assert read(tmp_path, buffer.getvalue()).equals(jobs)
    for frame in (jobs, jobs.lazy(), jobs.to_arrow(), jobs.to_pandas(), jobs.to_pandas().set_index("job_id"), [jobs]):
        assert gt.read_jobs(frame).equals(jobs)

    own = pl.DataFrame({"JobID": 7.0, "Start": datetime(2026, 1, 1), "Runtime": timedelta(hours=1), "nodes": "n[1-2]"})
    own = own.with_columns(gpus=[1])
    with pytest.raises(gt.TelemetryError, match=r"(?s)data frame:1: .*--tz"):
        gt.read_jobs(own.rename({"JobID": "job"}))
    found = gt.read_jobs(own, tz="UTC")
    assert found.select("job_id", "end", "gpu_ids").rows() == [("7", at(3600), ["n1:1", "n2:1"])]


def test_a_table_with_a_row_for_each_node(tmp_path):
    jobs = read(tmp_path, f"job,start,end,host,gpus_per_node\n1.pbs,{T0},{T0 + 9},n1,4\n1.pbs,{T0},{T0 + 9},n2,4\n")
    assert jobs.select("job_id", "hosts", "gpus").rows() == [("1.pbs", ["n1", "n2"], 8)]


def test_a_name_cannot_pass_for_a_field_of_scontrol(tmp_path):
    text = forms.scontrol_job(1, 0, 9, "n1", 1, name="x NodeList=n9 JobState=PENDING")
    waiting = forms.scontrol_job(2, 500, None, "", 1, state="PENDING")
    jobs = read(tmp_path, text + waiting)
    assert jobs.select("name", "hosts").rows() == [("x NodeList=n9 JobState=PENDING", ["n1"])]


def test_an_error_that_slurm_reported_is_passed_on(tmp_path):
    with pytest.warns(gt.TelemetryWarning, match="Slurm reported an error.*no database"):
        assert read(tmp_path, json.dumps({"jobs": [], "errors": [{"description": "no database"}]})).is_empty()


def iris(job, qos, nodes, cpus, start, end, elapsed):
    times = {"Start Time": f"2025-12-31 {start}", "End Time": f"2025-12-31 {end}", "Elapsed secs": float(elapsed)}
    sizes = {"No. of nodes Allocated": float(nodes), "CPUs used": float(cpus)}
    return {"Job ID": job, "Job Name": "a", "Project": "m1", "QOS": qos, **times, **sizes}


IRIS = [
    iris(5, "gpu_regular", 2, 256, "16:00", "16:02", 120),
    iris(6, "gpu_shared", 1, 64, "17:00", "17:02", 100),
    iris(7, "regular_1", 1, 256, "18:00", "18:02", 120),
]


def side_file(path, job, *entries):
    listed = [{"nodelist": nodes, "start_ts": T0 + start, "end_ts": T0 + end} for nodes, start, end in entries]
    return write(path, json.dumps({"jobid": job, "userid": "u_1", "entries": listed}))


def test_iris_takes_its_nodes_and_seconds_from_the_samples(tmp_path):
    export = write(tmp_path / "iris.json", json.dumps(IRIS))
    with pytest.raises(gt.TelemetryError, match=f"--tz {PACIFIC}"):
        gt.read_jobs(export)
    jobs = gt.read_jobs(export, tz=PACIFIC)
    assert jobs.select("job_id", "gpus", "hosts").rows() == [("5", 8, None), ("6", 2, None)]
    pl.DataFrame(IRIS).write_csv(tmp_path / "iris.csv")
    assert gt.read_jobs(tmp_path / "iris.csv", tz=PACIFIC).equals(jobs)

    samples = together(*(node(name, start=45, count=12, gpu_util=0.5, job_id=5) for name in ("n1", "n2")))
    for given in (samples, samples.drop("job_id")):
        job = gt.classify(given, jobs=export, tz=PACIFIC)
        assert (job.job_id, job.attribution, job.account, job.coverage) == ("5", "exact", "m1", 1)
        assert job.gpu_hours == pytest.approx(8 * 120 / 3600)
    assert gt.classify(samples.filter(node="n1"), jobs=export, tz=PACIFIC).coverage == 0.5
    shared = node(start=3630, count=9, gpu_util=0.5, job_id=6)
    assert gt.classify(shared, jobs=export, tz=PACIFIC).attribution == "ambiguous"


def test_side_files_are_told_from_samples_and_found_beside_them(tmp_path):
    samples = tmp_path / "day/5_u_1.pq"
    side = side_file(tmp_path / "day/5_u_1.json", "5", (["n1", "n2"], 0, 60), ("n[1-2]", 600, 660))
    together(node("n1", count=66, gpu_util=0.5), node("n2", count=66, gpu_util=0.5)).write_parquet(samples)
    export = write(tmp_path / "export.json", json.dumps({"job_id": "5", "userid": "u", "data": []}))
    assert [is_side_file(path) for path in (side, samples, export, tmp_path / "no.json")] == [True] + [False] * 3
    assert [side_file_of(path) for path in (samples, side, export)] == [side, None, None]

    expected = [("5", 1, "u_1", 8, 1), ("5", 2, "u_1", 8, 1)]
    for name, jobs in {"named": tmp_path / "day", "unasked": None}.items():
        with pytest.warns(gt.TelemetryWarning, match="side files give no number of GPUs") as notes:
            store = gt.ingest(tmp_path / "day", tmp_path / name, jobs=jobs)
        assert len(notes) == 1
        assert gt.characterize(store).select("job_id", "attempt", "user", "gpus", "coverage").rows() == expected
    assert gt.characterize(tmp_path / "day").select("job_id", "attempt", "user", "gpus", "coverage").rows() == expected
    assert gt.classify(samples, attempt=2).start == gt.classify([side, samples], attempt=2).start == at(600)


def test_a_job_over_two_date_folders_is_one_row(tmp_path):
    for day, start in (("01_01_2026", 0), ("01_02_2026", 60)):
        side_file(tmp_path / day / "5_u_1.json", "5", (["n1"], 0, 120))
        node("n1", start=start, count=6, gpu_util=0.5).write_parquet(tmp_path / day / "5_u_1.pq")
    assert gt.characterize(tmp_path).select("job_id", "coverage").rows() == [("5", 1)]


def test_records_without_a_header_on_the_command_line(tmp_path):
    records, fields = write(tmp_path / "jobs", f"7|{T0}|{T0 + 60}|n1|gres/gpu=4"), "JobID,Start,End,NodeList,AllocTRES"
    node(count=6, gpu_util=0.5).write_csv(samples := tmp_path / "samples.csv")
    assert "--job-columns" in run("classify", samples, "--jobs", records).stderr
    assert "Give --jobs too" in run("classify", samples, "--job-columns", fields).stderr
    row = json.loads(run("classify", samples, "--jobs", records, "--job-columns", fields, "--json").stdout)
    assert (row["job_id"], row["attribution"]) == ("7", "exact")
    run("ingest", samples, "--store", tmp_path / "store", "--jobs", records, "--job-columns", fields)
    assert gt.classify(tmp_path / "store").job_id == "7"
    (found,) = json.loads(run("inspect", records, "--job-columns", fields, "--json").stdout)
    assert (found["format"], found["jobs"], found["end"]) == ("job records", 1, at(60).isoformat())


@pytest.mark.parametrize("order", [1, -1])
def test_iris_and_a_side_file_complete_each_other(order, tmp_path):
    files = [write(tmp_path / "iris.json", json.dumps(IRIS[1:])), side_file(tmp_path / "6.json", 6, ("n1", 3630, 3730))]
    jobs = gt.read_jobs(files[::order], tz=PACIFIC)
    assert jobs.select("start", "hosts", "gpus", "user", "account").rows() == [(at(3630), ["n1"], 2, "u_1", "m1")]


def test_among_many_small_files_a_fault_names_its_own(tmp_path):
    for job in (1, 2, 3):
        side_file(tmp_path / f"in/{job}.json", job, ("n1", 0, 9), ("n[1-" if job == 2 else "n1", 100, 200))
    with pytest.warns(gt.TelemetryWarning, match=r"malformed.*2\.json:2\)"):
        store = gt.ingest([], tmp_path / "store", jobs=tmp_path.glob("in/*.json"))
    assert store.jobs().height == 5


def test_a_folder_may_hold_other_files(tmp_path):
    write(tmp_path / "README", "January's exports")
    write(tmp_path / "idle-node.log")
    write(tmp_path / "sacct.txt", forms.delimited())
    with pytest.warns(gt.TelemetryWarning, match="README: passed over"):
        assert gt.read_jobs(tmp_path).height == 3


@needs_real
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cedar_21_08_array", [("2_0", "20", 1, 1, "REQUEUED", 87_989), ("1_7", "10", 1, 1, "NODE_FAIL", 20_615)]),
        ("mila_slurm_22_5_9", [("20247445_100", "20247445", 4, 16, "FAILED", 124_403)]),
        ("mila_slurm_23_2_6", [("4", "4", 1, 2, "RUNNING", None)]),
        ("mila_slurm_23_11_5", [("4", "4", 1, 2, "RUNNING", None)]),
    ],
)
@quiet
def test_real_sacct_json(name, expected):
    seconds = (pl.col("end") - pl.col("start")).dt.total_seconds()
    jobs = gt.read_jobs(REAL / f"sacct/{name}.json")
    assert jobs.select("job_id", "job_id_raw", "nodes", "gpus", "state", seconds).rows() == expected


@needs_real
@quiet
def test_real_sacct_without_a_header():
    path = REAL / "sacct/uio_gpu_noheader.psv"
    known = {0: "JobID", 4: "State", 5: "Start", 6: "End", 27: "NodeList", 29: "AllocTRES"}
    columns = [known.get(at, "other") for at in range(32)]
    with pytest.raises(gt.TelemetryError, match="--job-columns"):
        gt.read_jobs(path)
    with pytest.raises(gt.TelemetryError, match="--tz"):
        gt.read_jobs(path, columns=columns)
    jobs = gt.read_jobs(path, columns=columns, tz="Europe/Oslo")
    lines = [line.split("|") for line in path.read_text().splitlines()]
    counts = {row[0]: row[29].partition("gres/gpu=")[2].partition(",")[0] for row in lines if "." not in row[0]}
    assert dict(jobs.select("job_id", "gpus").rows()) == {job: int(count) for job, count in counts.items() if count}
    assert jobs["start"][0] == datetime(2025, 9, 12, 12, 6, 12, tzinfo=UTC)


@needs_real
def test_real_iris_export_with_its_jobs_samples():
    export = REAL / "nersc/iris_export.json"
    assert gt.read_jobs(export, tz=PACIFIC)["gpus"].to_list() == [16, 1, 1, 8, 16, 8, 1, 8]
    for name in ("job_51911473.json", "records_2n_51911473_raw.json"):
        alone, job = (gt.classify(REAL / "nersc" / name, jobs=jobs, tz=PACIFIC) for jobs in (None, export))
        assert (job.job_id, job.attribution, job.gpu_hours) == ("51911473", "exact", pytest.approx(8 * 138 / 3600))
        assert job.activity_mean == pytest.approx(alone.activity_mean)
    assert gt.classify(REAL / "nersc/job_51906088.json", jobs=export, tz=PACIFIC).attribution == "ambiguous"


@pytest.mark.parametrize(("header", "cell"), [("ElapsedRaw", 120), ("ElapsedRaw [s]", 120), ("ElapsedRaw [min]", 2)])
def test_a_unit_after_elapsedraw_is_believed(header, cell, tmp_path):
    jobs = gt.read_jobs(write(tmp_path / "t.csv", f"job_id,start,{header},nodelist,gpus", f"7,{T0},{cell},n1,4"))
    assert (jobs["end"] - jobs["start"]).dt.total_seconds().to_list() == [120]


@pytest.mark.parametrize("mark", [",", ".", " ", "\u202f", "'"])
def test_epoch_seconds_that_a_spreadsheet_has_grouped(tmp_path, mark):
    start, end = (f"{T0 + seconds:,}".replace(",", mark) for seconds in (0, 60))
    (path := tmp_path / "sacct").write_text(
        f"JobID|Start|End|NodeList|AllocTRES\n1|{start}|{end}|n1|gres/gpu=4\n", "utf-8"
    )
    assert gt.read_jobs(path).select(pl.col("start", "end").dt.epoch("s")).rows() == [(T0, T0 + 60)]
