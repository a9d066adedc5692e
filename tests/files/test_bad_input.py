"""Bad input gets our own error, with place, cause and cure, or a result: never anything else."""

import gzip
import io
import json
import random

import pytest
from helpers import LDMS_HEADER, T0, gpu, ldms_rows, write
from hypothesis import given, settings
from hypothesis import strategies as st

import gputelemetry as gt
from gputelemetry.core import limits
from gputelemetry.records import hostlist, tres


def parquet_bytes():
    gpu(count=50, power_w=100).write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


DUMP = "\n".join([LDMS_HEADER, *ldms_rows(range(0, 100, 10)), ""]).encode()
ROWS = [{"timestamp": T0 + n, "hostname": "n1", "gpu_id": 0, "power_usage": 100.5} for n in range(9)]
BAD = {
    "empty": (b"", "is empty"),
    "blank": (b"\n \n", "is empty"),
    "binary": (random.Random(0).randbytes(5000), "binary file"),
    "spreadsheet": (b"PK\x03\x04" + random.Random(0).randbytes(500), "save the spreadsheet as CSV"),
    "prose": (b"The power went out.\nNothing ran.\n", "no header here names a GPU counter"),
    "other table": (b"city,people\nOslo,700000\n", "--map"),
    "job records": (b"JobID|Start|End\n1|2|3\n", "--jobs"),
    "only a header": (LDMS_HEADER.encode() + b"\n", "no samples"),
    "only bad rows": (b"time,gpu,power_w\nsoon,0,1\n", "no row could be read"),
    "cut json": (json.dumps(ROWS, indent=1).encode()[:-30], "cut short"),
    "other json": (b'{\n"a": 1}', "not a list of samples"),
    "deep json": (b"[" * 100_000, "nested too deep"),
    "cut parquet": (parquet_bytes()[:-20], "cut short"),
    "cut gzip": (gzip.compress(DUMP)[:15], "cut short"),
    "damaged gzip": (gzip.compress(DUMP)[:-8] + b"12345678", "damaged"),
    "long line": (DUMP + b"9" * (limits.LINE_BYTES + 9) + b"\n" + DUMP, ":22: this line is longer"),
    "endless line": (DUMP + b"9" * 3 * limits.LINE_BYTES, "longer than the limit"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_named_and_explained(kind, tmp_path):
    content, message = BAD[kind]
    (tmp_path / "input").write_bytes(content)
    for call in (gt.classify, lambda path: gt.ingest(path, tmp_path / "store")):
        with pytest.raises(gt.TelemetryError) as caught:
            call(tmp_path / "input")
        assert message in str(caught.value)
        assert "input" in str(caught.value)
        assert caught.value.cure
    assert not (tmp_path / "store").exists()


def test_nothing_but_sentinels_gives_nulls(tmp_path):
    trace = write(
        tmp_path / "t.csv", "time,sm_active,power_w", *(f"{n},140737488355328,140737488355330" for n in range(3))
    )
    assert gt.read(trace)["sm_active"].to_list() == [None] * 3
    job = gt.classify(trace)
    assert (job.bound, job.activity_mean, job.energy_j, job.unused_gpus, job.coverage) == (
        "unknown",
        None,
        None,
        None,
        0,
    )


def test_a_cut_archive_gives_what_it_has(tmp_path):
    whole = gzip.compress("\n".join([LDMS_HEADER, *ldms_rows(range(5000)), ""]).encode())
    (tmp_path / "dcgm.gz").write_bytes(whole[: len(whole) // 2])
    with pytest.warns(gt.TelemetryWarning, match="compressed file is cut short"):
        assert 4000 < gt.read(tmp_path / "dcgm.gz").height < 6000


def test_a_json_document_has_a_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "JSON_DOCUMENT_BYTES", 100)
    with pytest.raises(gt.TelemetryError, match="larger than the limit"):
        gt.read(write(tmp_path / "big.json", json.dumps(ROWS)))


def test_stray_times_do_not_stretch_a_trace(tmp_path):
    rows = ["1970-01-01T00:00:05Z,1", "2026-01-01T00:00:00Z,100", "2026-01-01T00:00:10Z,100", "2262-04-11T00:00:00Z,1"]
    job = gt.classify(write(tmp_path / "t.csv", "time,power_w", *rows), gpus=1)
    assert (job.gpu_hours, job.power_w_mean) == (pytest.approx(20 / 3600), 100)


def test_samples_decades_apart_cost_two_slices(tmp_path):
    far_apart = [gpu(count=20, gpu_util=0.5), gpu(count=20, start=-25 * 365 * 86_400, gpu_util=0.5)]
    store = gt.ingest(far_apart, tmp_path / "store")
    assert len(list((store.path / "slices").iterdir())) == 2
    assert gt.characterize(store)["spatial_imbalance"][0] == gt.classify(far_apart).spatial_imbalance == 0


def test_a_folder_may_hold_other_files(tmp_path):
    write(tmp_path / "runs/a.csv", "time,power_w", "0,100", "1,100")
    write(tmp_path / "runs/README", "Runs from March.")
    with pytest.warns(gt.TelemetryWarning, match="README: passed over"):
        assert gt.characterize(tmp_path / "runs")["job_id"].to_list() == ["a"]


SACCT = b"JobID|JobName|State|Start|End|ElapsedRaw|NodeList|AllocTRES|Constraints\n" + (
    b"12_3|a|COMPLETED|2026-01-01T00:00:00|2026-01-01T01:00:00|3600|n[1-2]|gres/gpu=8|hbm80g\n" * 3
)
SOUND = {
    "ldms": DUMP,
    "json": json.dumps(ROWS).encode(),
    "json lines": "".join(json.dumps(row) + "\n" for row in ROWS).encode(),
    "wide": b"Time (s),GPU0_Power (W),GPU1_Power (W),GPU1_util\n" + b"".join(b"%d,1,2,50 %%\n" % n for n in range(9)),
    "dated": b"date;time;gpu;power_w\n" + b"".join(b"15/01/2026;10:00:0%d;0;1,5\n" % n for n in range(9)),
    "dmon": b"#Entity   GPUTL   POWER\nID\n" + b"GPU 0     97      281.250\nGPU 1     N/A     55.000\n" * 5,
    "parquet": parquet_bytes(),
    "sacct": SACCT,
}
SHRAPNEL = [
    b"",
    b",",
    b"\n",
    b'"',
    b"|",
    b" ",
    b"-",
    b"\0",
    b"\xff",
    b"9" * 30,
    b"1e999",
    b"[",
    b"{",
    b"#",
    b"\xd9\xa3",
]


@pytest.mark.parametrize("kind", SOUND)
def test_mangled_files_give_a_result_or_our_error(kind, tmp_path):
    rng, results = random.Random(kind), 0
    for _ in range(120):
        content = bytearray(SOUND[kind])
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(content))
            content[at : at + rng.choice([0, 1, 1, 8])] = rng.choice(SHRAPNEL)
        (tmp_path / "input").write_bytes(content[: rng.choice([None, None, rng.randrange(len(content))])])
        try:
            (gt.read_jobs if kind == "sacct" else gt.read)(tmp_path / "input", tz="UTC")
            results += 1
        except gt.TelemetryError as error:
            assert error.cure
    assert results or kind == "parquet"


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.text("n019[],-", max_size=30))
def test_any_host_list_expands_or_is_refused(text):
    try:
        hosts = hostlist.expand(text)
    except ValueError as error:
        assert "node list" in str(error)
    else:
        assert hosts and not any(set(host) & set("[],") for host in hosts)


@settings(derandomize=True, deadline=None)
@given(st.sets(st.integers(0, 2000), min_size=1))
def test_host_lists_round_trip(numbers):
    assert hostlist.expand(hostlist.compress("n", list(numbers), 4)) == [f"n{n:04}" for n in sorted(numbers)]


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.lists(st.sampled_from(["gres/gpu", ":a100", "mem", "=", ",", "4", "K", ".", "+"]), max_size=12).map("".join))
def test_any_tres_is_counted_or_refused(text):
    try:
        assert tres.gpus_in(text)[0] >= 0
    except ValueError as error:
        assert "AllocTRES" in str(error)
