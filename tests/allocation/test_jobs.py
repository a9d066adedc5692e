"""Job records, and which samples they own."""

from datetime import UTC, datetime

import polars as pl
import pytest
from helpers import T0, at, gpu, node, sacct, together, write
from pytest import approx

import gputelemetry as gt

HEADER = "JobID|JobIDRaw|User|State|Start|End|ElapsedRaw|NodeList|AllocTRES|Constraints|JobName"
HOUR = f"{T0}|{T0 + 3600}|3600"


def records(tmp_path, *lines, header=HEADER, tz=None):
    return gt.read_jobs(write(tmp_path / "sacct.txt", header, *lines), tz=tz)


def table_of(tmp_path, samples, *jobs):
    return gt.characterize(gt.ingest(samples, tmp_path / "store", jobs=sacct(tmp_path / "sacct.txt", *jobs)))


@pytest.mark.parametrize("tres", ["gres/gpu:a100=2", "gres/gpu=2,gres/gpu:a100=2", "cpu=9,gres/gpu=2,gres/gpumem=40G"])
def test_gpus_are_counted_once(tres, tmp_path):
    assert records(tmp_path, f"1|1|u|COMPLETED|{HOUR}|n1|{tres}||a")["gpus"].to_list() == [2]


def test_a_whole_record(tmp_path):
    jobs = records(tmp_path, f"120_3|123|u|CANCELLED by 5|{HOUR}|n[08-10],x.example.org|gres/gpu=16|gpu&hbm80g|fit")
    row = jobs.row(0, named=True)
    assert (row["job_id"], row["job_id_raw"], row["state"], row["name"]) == ("120_3", "123", "CANCELLED", "fit")
    assert (row["hosts"], row["nodes"], row["hbm_requested_mib"]) == (["n08", "n09", "n10", "x"], 4, 81920)
    assert (row["start"], row["end"], row["cluster"]) == (at(0), at(3600), None)


def test_steps_pending_and_cpu_jobs_are_counted_but_left_out(tmp_path):
    lines = [
        f"130+1|131|u|COMPLETED|{HOUR}|n1|gres/gpu=4||a",
        f"130+1.batch|131.batch||COMPLETED|{HOUR}|n1|gres/gpu=4||batch",
        "120_[4-9%2]|120|u|PENDING|Unknown|Unknown|0|None assigned|||a",
        f"8|8|u|COMPLETED|{HOUR}|n1|cpu=4||a",
    ]
    store = gt.ingest([], tmp_path / "store", jobs=write(tmp_path / "sacct.txt", HEADER, *lines))
    assert store.jobs()["job_id"].to_list() == ["130+1"]
    assert store.summary.records_set_aside == {"a step of a job": 1, "never ran": 1, "had no GPUs": 1}


@pytest.mark.parametrize(
    ("constraints", "name"), [("gpu", "a | grep b"), ("a100|v100", "fit"), ("", "a|b"), ("a100|v100", "x | y | z")]
)
def test_pipes_in_free_text_do_not_shift_columns(constraints, name, tmp_path):
    last = records(tmp_path, f"1|1|u|COMPLETED|{HOUR}|n1|gres/gpu=4|{constraints}|{name}")
    header = "JobID|JobName|State|Start|End|ElapsedRaw|NodeList|AllocTRES|Constraints|"
    early = records(tmp_path, f"1|{name}|COMPLETED|{HOUR}|n1|gres/gpu=4|{constraints}|", header=header)
    for jobs in (last, early):
        assert jobs.select("constraints", "name", "gpus").row(0) == (constraints or None, name, 4)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("2|2|u|COMPLETED", "too few fields"),
        (f"2|2|u|COMPLETED|{HOUR}|n[1-|gres/gpu=4||a", "malformed"),
        (f"2|2|u|COMPLETED|{HOUR}|n[1-999999999]|gres/gpu=4||a", "limit"),
        (f"2|2|u|COMPLETED|{HOUR}|a[1-999]b[1-999]c[1-999]|gres/gpu=4||a", "limit"),
        (f"2|2|u|COMPLETED|{HOUR}|n1|gres/gpu=many||a", "unreadable"),
        (f"2|2|u|COMPLETED|{T0}|{T0 - 5}|0|n1|gres/gpu=4||a", "ends before"),
        (f"2|2|u|COMPLETED|{T0}|2262-01-01T00:00:00Z|0|n1|gres/gpu=4||a", "outside 2000"),
    ],
)
def test_a_bad_record_is_named_and_the_others_kept(line, reason, tmp_path):
    with pytest.warns(gt.TelemetryWarning, match=rf"{reason}.*sacct\.txt:2"):
        jobs = records(tmp_path, line, f"1|1|u|COMPLETED|{HOUR}|n1|gres/gpu=4||a")
    assert jobs["job_id"].to_list() == ["1"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([HEADER, "1|1|u|X|2026-01-01T00:00:00|Unknown|5|n1|gres/gpu=4||a"], r"(?s)sacct\.txt:2: .*--tz"),
        ([HEADER, "1|1|u|X|Ystday 10:00|09:00:00|5|n1|gres/gpu=4||a"], "relative format"),
        (["JobID|Start|End", "1|2|3"], "no NodeList or AllocTRES"),
        (["7|1767225600|n1"], r"(?s)sacct\.txt:1: no header.*--job-columns"),
    ],
)
def test_an_export_that_cannot_be_used_is_explained(lines, message, tmp_path):
    with pytest.raises(gt.TelemetryError, match=message):
        gt.read_jobs(write(tmp_path / "sacct.txt", *lines))


def test_elapsed_time_settles_the_repeated_hour(tmp_path):
    times = {
        1: ("00:30", "01:30", 3600),
        2: ("00:30", "01:30", 7200),
        3: ("01:50", "01:10", 1200),
        4: ("01:10", "01:20", 600),
    }
    lines = [f"{n}|{n}|u|X|2026-11-01T{a}:00|2026-11-01T{b}:00|{s}|n1|gres/gpu=4||a" for n, (a, b, s) in times.items()]
    with pytest.warns(gt.TelemetryWarning, match="1 job, such as 4, could lie in either"):
        jobs = records(tmp_path, *lines, tz="America/Los_Angeles").sort("job_id")
    assert (jobs["end"] - jobs["start"]).dt.total_seconds().to_list() == [3600, 7200, 1200, 600]
    assert jobs["start"][0] == datetime(2026, 11, 1, 7, 30, tzinfo=UTC)


def test_jobs_across_the_start_of_daylight_saving(tmp_path):
    line = "1|1|u|COMPLETED|2026-03-08T01:30:00|2026-03-08T03:30:00|3600|n1|gres/gpu=4||a"
    assert records(tmp_path, line, tz="America/Los_Angeles").select("start", "end").row(0) == (
        datetime(2026, 3, 8, 9, 30, tzinfo=UTC),
        datetime(2026, 3, 8, 10, 30, tzinfo=UTC),
    )


def test_words_where_numbers_belong_shift_nothing(tmp_path):
    header = "JobID|JobName|Timelimit|State|Start|End|Elapsed|NodeList|AllocTRES"
    jobs = records(
        tmp_path,
        f"1|a | grep b|Partition_Limit|CANCELLED by 123|{T0}|{T0 + 60}|01:00|n1|gres/gpu=4",
        f"2|c|UNLIMITED|RUNNING|{T0 + 60}|Unknown|1-00:00:00|n1|gres/gpu=4",
        f"3|d|INVALID|NODE_FAIL|{T0 + 90}|Unknown|00:00:30|n2|gres/gpu=4",
        header=header,
    )
    assert jobs.select("name", "state", "end").rows() == [
        ("a | grep b", "CANCELLED", at(60)),
        ("c", "RUNNING", None),
        ("d", "NODE_FAIL", at(120)),
    ]


def test_steps_of_a_requeued_job_add_nothing(tmp_path):
    samples = together(node("n1", count=1440, gpu_util=0.2), node("n2", count=1440, gpu_util=0.8))
    runs = [(0, 3600, "n1", 4), (10_800, 14_400, "n2", 4)]
    table = table_of(tmp_path, samples, *((f"7{step}", *run) for run in runs for step in ("", ".batch", ".0")))
    assert table.select("job_id", "gpu_hours", "coverage").rows() == [("7", 4, 1)] * 2


def test_records_of_another_month_are_noticed(tmp_path):
    with pytest.warns(gt.TelemetryWarning, match=r"do not line up.*2026-02-01.*offset of about \+744 h"):
        table_of(tmp_path, node(count=9, gpu_util=0.9), (1, 31 * 86_400, 31 * 86_400 + 90, "n1", 4))


def test_a_requeued_job_has_a_row_per_attempt(tmp_path):
    samples = together(node("n1", count=1440, gpu_util=0.2), node("n2", count=1440, gpu_util=0.8))
    table = table_of(tmp_path, samples, (7, 10_800, 14_400, "n2", 4), (7, 0, 3600, "n1", 4))
    assert table.select("attempt", "gpu_hours", "activity_mean").rows() == [(1, 4, approx(0.2)), (2, 4, approx(0.8))]
    assert gt.classify(tmp_path / "store", job=7, attempt=2).start == at(10_800)
    with pytest.raises(gt.TelemetryError, match="--attempt: 1, 2"):
        gt.classify(tmp_path / "store", job=7)


def test_the_later_start_owns_an_overlap(tmp_path):
    is_second = [3600 <= 10 * n < 10_800 for n in range(1440)]
    samples = gpu(gpu_util=[0.9 if b else 0.3 for b in is_second], energy_j=[1000.0 * n for n in range(1440)])
    table = table_of(tmp_path, samples, ("A", 0, 14_400, "n1", 1), ("B", 3600, 10_800, "n1", 1))
    assert table.select("gpu_hours", "coverage", "activity_mean").rows() == [(2, 1, approx(0.3)), (2, 1, approx(0.9))]
    assert table["energy_j"].to_list() == [718_000, 719_000]
    assert gt.Store(tmp_path / "store").trace("A")["gpu_util"].to_list() == approx([0.3] * 720)


def test_part_of_a_node_is_ambiguous_whatever_the_label_says(tmp_path):
    row = table_of(tmp_path, node(count=360, gpu_util=0.9, job_id=5), (5, 0, 3600, "n1", 1)).row(0, named=True)
    assert (row["attribution"], row["bound"], row["gpu_hours"]) == ("ambiguous", "unknown", 1)
    assert (row["activity_mean"], row["coverage"], row["unused_gpus"], row["pipes"]) == (None,) * 4
    with pytest.raises(gt.TelemetryError, match="does not say which"):
        gt.Store(tmp_path / "store").trace(5)


def test_half_of_two_nodes_is_ambiguous_even_if_one_is_silent(tmp_path):
    assert table_of(tmp_path, node(count=9, gpu_util=0.9), (5, 0, 90, "n[1-2]", 4))["attribution"][0] == "ambiguous"


@pytest.mark.parametrize("silent", [0, 3])
def test_a_silent_gpu_is_unobserved_not_unused(silent, tmp_path):
    samples = node(count=60, gpu_util=0.9).filter(pl.col("gpu") != silent)
    table = table_of(tmp_path, samples, (5, 0, 600, "n1", 4))
    assert table.select("coverage", "unused_gpus", "spatial_imbalance").row(0) == approx((0.75, 0, 0))


def test_a_job_without_samples_keeps_its_row_and_says_so(tmp_path):
    with pytest.warns(gt.TelemetryWarning, match="1 job of 2 had no samples"):
        table = table_of(tmp_path, node(count=9, gpu_util=0.9), (1, 0, 90, "n1", 4), (2, 0, 900, "n9", 4))
    assert table.select("gpu_hours", "coverage", "activity_mean", "bound").row(1) == (1, 0, None, "unknown")
    assert "no samples" in repr(gt.classify(tmp_path / "store", job=2))
    with pytest.warns(gt.TelemetryWarning, match="no samples"):
        assert gt.Store(tmp_path / "store").trace(2).is_empty()


def test_a_running_job_ends_with_the_samples_until_its_end_is_known(tmp_path):
    assert table_of(tmp_path, node(count=9, gpu_util=0.9), (1, 0, None, "n1", 4))["end"].to_list() == [at(90)]
    assert table_of(tmp_path, [], (1, 0, 60, "n1", 4))["end"].to_list() == [at(60)]
    assert table_of(tmp_path, [], (1, 0, None, "n1", 4))["end"].to_list() == [at(60)]


def test_an_array_task_is_found_by_either_id(tmp_path):
    export = write(tmp_path / "sacct.txt", HEADER, f"120_3|123|u|COMPLETED|{HOUR}|n1|gres/gpu=4||a")
    store = gt.ingest(node("n1.example.org", count=9, gpu_util=0.9), tmp_path / "store", jobs=gt.read_jobs(export))
    assert gt.classify(store, job=123) == gt.classify(store, job="120_3") == gt.classify(store)
    assert store.trace(123).height == 36


def test_a_wrong_zone_is_noticed_and_can_be_corrected(tmp_path):
    export = write(tmp_path / "s", HEADER, "5|5|u|X|2026-01-01T00:10:00|2026-01-01T00:20:00|600|n1|gres/gpu=4||a")
    samples = node(gpu_util=0.9, job_id=[0] * 60 + [5] * 60)
    with pytest.warns(gt.TelemetryWarning, match="8 h too late"):
        gt.ingest(samples, tmp_path / "store", jobs=export, tz="America/Los_Angeles")
    with pytest.warns(gt.TelemetryWarning, match=r"offset of about \+8 h"):
        gt.classify(samples.drop("job_id"), jobs=export, tz="America/Los_Angeles")
    store = gt.ingest([], tmp_path / "store", jobs=export, tz="UTC")
    assert gt.characterize(store).select("start", "coverage").rows() == [(at(600), 1)]


@pytest.mark.parametrize(("hours", "note"), [(0, None), (1, "1 h too late"), (-5.5, "5.5 h too early")])
def test_a_wrong_zone_is_noticed_without_labels(hours, note, tmp_path, recwarn):
    spans = [(1, 3), (4, 9), (12, 13), (15, 22)]
    activity = [0.9 * any(a <= n / 12 < b for a, b in spans) for n in range(288)]
    jobs = [(a, int((a + hours) * 3600), int((b + hours) * 3600), "n1", 1) for a, b in spans]
    export = sacct(tmp_path / "sacct.txt", *jobs)
    gt.ingest(gpu(step=300, gpu_util=activity), tmp_path / "store", jobs=export, slice_seconds=20_000)
    # Work that no record explains is no sign of a wrong zone, if no shift explains it either.
    gt.classify(gpu(step=300, gpu_util=activity), jobs=sacct(tmp_path / "one.txt", (1, 3600, 10_800, "n1", 1)))
    notes = [str(warning.message) for warning in recwarn if "line up" in str(warning.message)]
    assert [note in text for text in notes] == [True] * bool(note)


def test_without_records_each_label_is_a_job(tmp_path):
    samples = node(job_id=[0, 5, 5, 5, 6, 6, 0], gpu_util=[1, 0.2, 0.2, 0.2, 0.6, 0.6, 1])
    table = gt.characterize(gt.ingest(samples, tmp_path / "store"))
    assert table.select("job_id", "attribution", "start", "end", "activity_mean").rows() == [
        ("5", "label", at(10), at(40), approx(0.2)),
        ("6", "label", at(40), at(60), approx(0.6)),
    ]
    assert gt.classify(samples, job=6).gpus == 4
    with pytest.raises(gt.TelemetryError, match=r"(?s)holds 2 jobs.*--job"):
        gt.classify(samples)


def test_labels_without_a_record_are_reported(tmp_path):
    with pytest.warns(gt.TelemetryWarning, match="1 job label in the samples, such as '6'"):
        table_of(tmp_path, node(job_id=[5, 5, 6], gpu_util=0.5), (5, 0, 20, "n1", 4))
    assert gt.classify(tmp_path / "store", job=6).attribution == "label"


def test_files_with_one_label_are_one_job_in_a_folder(tmp_path):
    for name in ("n1", "n2"):
        node(name, count=5, gpu_util=0.5, job_id=9).write_csv(tmp_path / f"{name}.csv")
    node(count=5, gpu_util=0.5).write_csv(tmp_path / "other.csv")
    assert gt.characterize(tmp_path).select("job_id", "gpus").rows() == [("9", 8), ("other", 4)]


def test_since_and_until_choose_whole_jobs(tmp_path):
    whole = table_of(tmp_path, node(count=90, gpu_util=0.5), *((n, 300 * n, 300 * n + 300, "n1", 4) for n in range(3)))
    assert gt.characterize(tmp_path / "store", since="2026-01-01T00:05", until=at(400)).equals(whole[1])
    assert gt.characterize(tmp_path / "store", since="2027-01-01").is_empty()
