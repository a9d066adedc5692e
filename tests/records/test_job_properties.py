"""Whatever the parsers of job records are given, they answer with a result or with our own error."""

import io
import json

import job_files as forms
import polars as pl
import pytest
from helpers import T0
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gputelemetry as gt
from gputelemetry.records import gpu_ids, hostlist, tres

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def made_of(*pieces, most=12):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


@settings(seeded, max_examples=300)
@given(made_of("n", "a.b", "[", "]", ",", "-", "0", "09", "999", "9" * 13, "[1-500]", "٣", " ", "+"))
def test_a_host_list_has_distinct_plain_names_or_is_refused(text):
    try:
        hosts = hostlist.expand(text)
    except ValueError as error:
        assert "node list" in str(error)
    else:
        assert 0 < len(hosts) == len(set(hosts)) <= 200_000
        assert not set("".join(hosts)) & set("[], +")


@seeded
@given(st.dictionaries(st.sampled_from(["a100", "v100", "3g.20gb"]), st.integers(1, 999), min_size=1), st.data())
def test_gpus_are_counted_once_in_any_order_and_company(kinds, data):
    total = sum(kinds.values())
    extras = data.draw(st.sets(st.sampled_from([f"gres/gpu={total}", "gres/gpumem=4G", "gres/shard=7", "cpu=9"])))
    entries = data.draw(st.permutations([f"gres/gpu:{kind}={n}" for kind, n in kinds.items()] + sorted(extras)))
    count, model = tres.gpus_in(",".join(entries))
    assert count == total
    assert total * tres.share_of_a_card(model or "") == pytest.approx(total - kinds.get("3g.20gb", 0) * 4 / 7)


@settings(seeded, max_examples=300)
@given(made_of("0", "1023", "9999", "-", ",", ":", "n1", "nvidia", "GPU-", "3B:00.0", "0000", " ", "[", "٣"))
def test_gpu_ids_are_spelled_once_and_for_all_or_refused(text):
    try:
        ids = gpu_ids.parse(text)
    except ValueError as error:
        assert "GPU" in str(error)
    else:
        assert gpu_ids.parse(" ".join(ids)) == ids


def check(path, content, **options):
    path.write_bytes(content)
    try:
        jobs = gt.read_jobs(path, tz="Europe/Oslo", **options)
    except gt.TelemetryError as error:
        assert error.cure and error.path
    else:
        sound = pl.col("job_id").is_not_null() & pl.col("start").is_not_null() & pl.col("gpus").ne_missing(0)
        assert jobs.select((sound & (pl.col("end") >= pl.col("start")).fill_null(True)).all()).item()


def parquet():
    buffer = io.BytesIO()
    pl.read_csv(forms.table().encode()).write_parquet(buffer, compression="uncompressed")
    return buffer.getvalue()


NAMES = ("sacct -P", "--delimiter=','", "fixed width", "scontrol", "squeue --json", "table with ','")
SOUND = {name: forms.FORMS[name].encode() for name in NAMES} | {
    "headerless": forms.delimited(header=False).encode(),
    "prolog": forms.prolog().encode(),
    "parquet": parquet(),
}
SHRAPNEL = [*(bytes([byte]) for byte in b',\n"| -+=:.[]{(\0\xff'), b"", b"9" * 30, b"1e999", "٣".encode(), b"Name="]
EDITS = st.lists(st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 8, 9999]), st.sampled_from(SHRAPNEL)), max_size=4)


@pytest.mark.parametrize("form", SOUND)
@settings(seeded, max_examples=30)
@given(EDITS)
def test_a_mangled_file(form, tmp_path, edits):
    content = bytearray(SOUND[form])
    for where, length, piece in edits:
        at = int(where * len(content))
        content[at : at + length] = piece
    check(tmp_path / "jobs", content, columns=forms.FIELDS)


VALUES = st.recursive(
    st.sampled_from([None, True, 0, -2, 4, 1.5, 10**30, float("nan"), float("inf"), T0, "", "n[1-2]", "gpu", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["set", "number", "start"]), inner),
    max_leaves=3,
)
TIMES = {"Start Time": "2026-01-01 10:00", "End Time": "2026-01-01 10:02", "Elapsed secs": 130}
DOCUMENTS = {
    "sacct": json.loads(forms.sacct_json())["jobs"][0],
    "squeue": json.loads(forms.squeue_json())["jobs"][0],
    "iris": {"Job ID": 1, "QOS": "gpu_shared", "No. of nodes Allocated": 1, "CPUs used": 32, **TIMES},
    "side file": {"jobid": 1, "userid": "u", "entries": [{"nodelist": ["n1"], "start_ts": T0, "end_ts": T0}]},
    "table": {"job": 1, "start": T0, "elapsed_s": 5, "nodes": "n1", "gpus": 1, "gpu_ids": 0, "gpus_per_node": 1},
}


@pytest.mark.parametrize("form", DOCUMENTS)
@settings(seeded, max_examples=30)
@given(st.data())
def test_json_with_any_value_anywhere(form, tmp_path, data):
    def spoilt(value):
        if not isinstance(value, dict | list) or not value or not data.draw(st.integers(0, 3)):
            return data.draw(VALUES)
        if isinstance(value, list):
            return [spoilt(value[0]), *value[1:]]
        key = data.draw(st.sampled_from(sorted(value)))
        return value | {key: spoilt(value[key])}

    check(tmp_path / "jobs", json.dumps([spoilt(DOCUMENTS[form])]).encode())


@pytest.mark.parametrize(
    "flood",
    [b"|", b",", b"a=", b"a", b"[", b'"', b"- ", b" ", b"1", b" Nodes=a", b"gpu:", b"job,", b"JobId=1 a=b "],
    ids=repr,
)
def test_a_long_run_of_anything(flood, tmp_path):
    """A parser that went back over its input for each repeat would not come back from this."""
    for form in ("--delimiter=','", "scontrol", "prolog"):
        check(tmp_path / "jobs", SOUND[form].rstrip() + b"\n" + flood * 100_000 + b"\n")
