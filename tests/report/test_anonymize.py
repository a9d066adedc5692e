"""Job tables and reports that are fit to hand to outsiders."""

import json
import re
import subprocess
from datetime import UTC, datetime, timedelta

import polars as pl
import polars.selectors as cs
import pytest
from helpers import T0, assert_same_table, at, node, run, sacct, together, write
from polars.testing import assert_frame_equal

import gputelemetry as gt
from gputelemetry.fleet.selection import applications
from gputelemetry.simulate import Machine

DAY = datetime(2026, 3, 1, tzinfo=UTC)
NAMED = ("job_id", "user", "account", "name", "partition", "qos")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("anonymize")
    Machine(nodes=12, hours=4, seed=1, sick_gpus=["gross"]).write(folder)
    records = gt.read_jobs(folder / "sacct.txt").with_columns(cluster=pl.lit("tundra"), partition=pl.lit("smithlab"))
    return gt.ingest(folder / "ldms", folder / "store", jobs=records.with_columns(qos=pl.lit("joneslab")))


@pytest.fixture(scope="module")
def table(store):
    return gt.characterize(store)


@pytest.fixture
def key(tmp_path):
    return write(tmp_path / "key", "0123456789abcdef" * 2)


def leaks(text, store):
    """The names, ids and times of day that are in a text."""
    jobs, text = store.jobs(), re.sub(r"base64,[^\"]+|\d\.\d+", "", text)
    names = pl.concat([*jobs.select(*NAMED, "cluster", "job_id_raw"), jobs["hosts"].explode()]).drop_nulls().unique()
    found = [name for name in names if re.search(rf"\b{re.escape(name)}\b", text)]
    return found + [time for time in re.findall(r"(?<![\d+:])\d\d:\d\d(?::\d\d)?", text) if time.strip("0:")]


def one_job(**columns):
    row = {"job_id": "7", "gpus": 4, "gpu_hours": 4.0, "bound": "idle", "start": at(100), "end": at(3700)}
    return pl.DataFrame([row | columns])


@pytest.mark.parametrize("name", ["report.html", "report.json"])
@pytest.mark.parametrize("options", [[], ["--month", "2026-03"], ["--user", "user000"], ["--against", "jobs.parquet"]])
def test_a_report_has_nothing_to_look_a_job_up_by(name, options, store, table, tmp_path):
    table.write_parquet(tmp_path / "jobs.parquet")
    result = run("report", store.path, "-o", name, "--tickets", "t", "--anonymize", *options, cwd=tmp_path)
    tickets = [f"{path.name} {path.read_text()}" for path in (tmp_path / "t").iterdir()]
    text = " ".join([(tmp_path / name).read_text(), result.stdout, result.stderr, *tickets])
    assert re.search(r"Job job-[a-z]{10}_[a-z]{10} \(app-", text)
    assert leaks(text, store) == []


@pytest.mark.parametrize("name", ["jobs.csv", "jobs.json", "jobs.parquet"])
def test_nor_has_a_job_table_and_it_still_makes_a_report(name, store, table, tmp_path):
    assert len(leaks(table.write_json(), store)) > 2 * table.height
    assert run("characterize", store.path, "--anonymize", "-o", name, cwd=tmp_path).returncode == 0
    path = tmp_path / name
    assert leaks(pl.read_parquet(path).write_json() if "parquet" in name else path.read_text(), store) == []
    assert run("report", name, "--month", "2026-03", "-o", "report.html", cwd=tmp_path).returncode == 0
    shared, true = gt.study(path), gt.study(table)
    assert shared.tables.keys() == true.tables.keys()
    assert shared.hours["gpu_hours"].to_list() == pytest.approx(true.hours["gpu_hours"].to_list(), rel=0.03)
    for rows in ("findings", "applications", "users", "suspect_gpus"):
        assert sorted(shared.tables[rows]["jobs"]) == sorted(true.tables[rows]["jobs"])


def test_only_names_times_and_lengths_change(table):
    """A new column of text is emptied, and fails here, until the pseudonyms know what it can hold."""
    shared = gt.anonymize(table.with_columns(row_max=pl.int_range(pl.len()).cast(pl.Float64)))
    assert not shared["row_max"].is_sorted()
    shared = shared.sort("row_max").drop("row_max")
    assert shared.schema == table.schema
    assert shared.null_count().equals(table.null_count())
    lengths = cs.contains("hours_") | cs.by_name("gpu_hours", "recoverable_gpu_hours", "duration_s", "energy_j")
    changed = lengths | cs.by_name(*NAMED, "cluster", "start", "end", "finding_details")
    assert_frame_equal(shared.drop(changed), table.drop(changed), rel_tol=0.005)
    busy = shared.select(pl.sum_horizontal(cs.starts_with("busy_hours_")), "hours_busy")
    assert busy[:, 0].to_list() == pytest.approx(busy[:, 1].to_list())
    assert (shared["gpu_hours"] / table["gpu_hours"]).is_between(0.95, 1.05).all()
    parts = shared.select(pl.sum_horizontal(cs.starts_with("hours_"))).to_series()
    assert parts.to_list() == pytest.approx(shared["gpu_hours"].to_list())
    assert shared.select("start", "end").unique().rows() == [(DAY, DAY + timedelta(1))]
    assert gt.anonymize(table.clear()).schema == table.schema


def test_a_jobs_length_times_and_findings_are_blurred(key):
    finding = {"id": "imbalanced", "about": "job", "where": ["n1:1", "n1:10"], "since": at(200), "gpu_hours": 6.17}
    finding |= {"evidence": "It waited for n1:10, n1:1.", "advice": "Check n1:1."}
    job = one_job(
        end=at(90_000), duration_s=12.34 * 3600, gpu_hours=49.36, energy_j=1234.0, state="CANCELLED by 1001",
        coverage=4441 / 4442.4, hours_busy=49.36 / 3, hours_tail=49.36 * 2 / 3, finding_details=[finding],
    )  # fmt: skip
    row = gt.anonymize(job, key_file=key).row(0, named=True)
    assert (row["start"], row["end"], row["state"]) == (at(0), at(2 * 86_400), "CANCELLED")
    assert [row[name] for name in ("duration_s", "gpu_hours", "energy_j")] == pytest.approx([12 * 3600, 48, 1200])
    assert [row[name] for name in ("coverage", "hours_busy", "hours_tail")] == pytest.approx(
        [1, 0.333 * 48, 0.667 * 48]
    )
    # Pseudonyms must stay the same from release to release, or tables that were handed out no longer match.
    host = "node-qptzxpqcdj"
    assert row["job_id"] == "job-bkmgwmsrbd_rkfnfnvnhj"
    assert row["finding_details"] == [
        finding
        | {"where": [f"{host}:1", f"{host}:10"], "since": at(0), "gpu_hours": pytest.approx(6)}
        | {"evidence": f"It waited for {host}:10, {host}:1.", "advice": f"Check {host}:1."}
    ]


def test_a_key_gives_the_same_pseudonyms_in_every_period_and_output(store, table, key, tmp_path):
    whole, columns = gt.anonymize(table, key_file=key), [*NAMED, "cluster"]
    early = gt.anonymize(gt.characterize(store, until="2026-03-01T02:00"), key_file=key)
    late = gt.anonymize(gt.characterize(store, since="2026-03-01T02:00"), key_file=key)
    assert early.height < whole.height < early.height + late.height
    assert gt.study([early, late]).jobs.select(columns).sort("job_id").equals(whole.select(columns).sort("job_id"))

    windows = tmp_path / "windows.key"
    windows.write_bytes(key.read_bytes().replace(b"\n", b"\r\n"))
    study = gt.study(store, key_file=windows)
    assert study.jobs.select(columns).equals(whole.select(columns))
    gpu, job = study.suspect_gpus.select("gpu", "example_job").row(0)
    assert job in whole["job_id"]
    assert gpu in whole["finding_details"].explode().struct["where"].explode()


def test_without_the_key_no_guess_can_be_checked(table, key, tmp_path):
    other = write(tmp_path / "other", "x" * 32)
    tables = [gt.anonymize(table, key_file=file) for file in (None, None, key, other)]
    for column in ("job_id", "user", "account", "name"):
        assert pl.concat(tables)[column].n_unique() == 4 * tables[0][column].n_unique()


def test_a_reports_totals_stay_exact_but_not_a_row_about_one_job(store):
    period = {"since": "2026-03-01T01:00", "until": "2026-03-01T03:00"}
    shared, true = gt.study(store, anonymize=True, **period), gt.study(store, **period)
    for name in ("capacity", "hours", "daily"):
        assert_same_table(shared.tables[name], true.tables[name])
    jobs = [one_job(job_id=str(n), user=user, gpu_hours=4.321, name=user) for n, user in enumerate("aab")]
    applications = gt.study(pl.concat(jobs), anonymize=True).applications
    assert applications.select("jobs", "gpu_hours").rows() == [(2, 8.642), (1, 4.3)]


@pytest.mark.parametrize(("since", "shown"), [(None, "00:00"), ("2026-01-01T00:01", "00:01")])
def test_a_period_does_not_give_away_a_jobs_times(since, shown, tmp_path):
    gt.study(one_job(start=at(-3500)), since=since, tz="Europe/Oslo", anonymize=True).save(tmp_path / "r.json")
    period = json.loads((tmp_path / "r.json").read_text())["period"]
    assert period == {"since": f"2026-01-01T{shown}:00+01:00", "until": "2026-01-02T00:00:00+01:00"}


def test_applications_and_arrays_stay_together(key):
    names = ["md_run_17", "md-2026-03-01", "gpt2", "gpt3", "sim1", "sim2", "sim3", "42", None]
    jobs = pl.concat(
        one_job(job_id=f"{7 + (n > 3)}_{n}", row_max=float(n)).with_columns(name=pl.lit(name, pl.String))
        for n, name in enumerate(names)
    )
    shared = gt.anonymize(jobs, key_file=key).sort("row_max")
    assert applications(shared["name"]).rle_id().to_list() == [0, 0, 1, 2, 3, 3, 3, 4, 5]
    assert shared["name"][4] == gt.anonymize(jobs[4], key_file=key)["name"][0]
    assert shared["job_id"].n_unique() == 9
    assert shared["job_id"].str.split("_").list.first().rle_id().to_list() == [0] * 4 + [1] * 5


def test_own_columns_that_could_hold_ids_are_left_out():
    job = one_job(raw=7, host="n1", epoch=float(T0), scale=True, hot_mean=0.5)
    for share in (gt.anonymize, lambda jobs: gt.study(jobs, anonymize=True).jobs):
        with pytest.warns(gt.TelemetryWarning, match="were left out: 'raw', 'host', 'epoch'"):
            assert share(job).columns[-3:] == ["finding_details", "scale", "hot_mean"]


@pytest.mark.parametrize("command", ["characterize", "report"])
def test_notes_are_counted_and_not_shown(command, tmp_path):
    samples = together(node("alpha7", count=60, gpu_util=0.9))
    gt.ingest(samples, tmp_path / "s", jobs=sacct(tmp_path / "j", (4711, 0, 600, "beta9", 4)))
    assert re.search("alpha7|beta9", run(command, tmp_path / "s").stderr)
    result = run(command, tmp_path / "s", "--anonymize")
    assert re.search(r"note: \d notes? withheld", result.stderr)
    assert not re.search("alpha7|beta9|4711", result.stdout + result.stderr)


@pytest.mark.parametrize("command", ["characterize", "report"])
@pytest.mark.parametrize(("text", "cause"), [(None, "the key cannot be read"), ("hunter2", "a key of under 32")])
def test_a_bad_key_is_refused_and_the_cure_works(command, text, cause, store, tmp_path):
    if text:
        write(tmp_path / "KEY_FILE", text)
    arguments = (command, store.path, "--key-file", "KEY_FILE", "-o", "out.json")
    result = run(*arguments, cwd=tmp_path)
    assert (result.returncode, (tmp_path / "out.json").exists()) == (2, False)
    assert result.stderr.startswith(f"error: KEY_FILE: {cause}")
    assert "hunter2" not in result.stderr
    subprocess.run(result.stderr.partition("keep it: ")[2], shell=True, check=True, cwd=tmp_path)
    assert run(*arguments, cwd=tmp_path).returncode == 0
    assert leaks((tmp_path / "out.json").read_text(), store) == []
