"""LDMS dumps in each form that `store_csv` and the Kafka stores write."""

import gzip
import json

import pytest
from helpers import LDMS_HEADER, T0, as_recorded, at, ldms_rows, write

import gputelemetry as gt

ROW = {"time": at(0.002113), "node": "nid1", "gpu": 2, "gpu_util": pytest.approx(0.97), "power_w": 281.25}
FORMS = {
    "plain": ["#Time,Time_usec,ProducerName,gpu_id,gpu_utilization,power_usage", f"{T0}.002113,2113,nid1,2,97,281.25"],
    "milliseconds": [
        "#Time_msec,Time_usec,ProducerName,gpu_id,gpu_utilization,power_usage",
        f"{T0}002,113,nid1.example.org,2,97,2.8125e+02",
    ],
    "quoted": [
        '#"Time","Time_usec","ProducerName","name2","gpu_id","gpu_utilization","power_usage"',
        f'{T0}.002113,2113,"nid1","1,2,3",2,97,281.25',
    ],
    "userdata": [
        "#Time,Time_usec,ProducerName,gpu_id.userdata,gpu_id.value,gpu_utilization.userdata,gpu_utilization.value,"
        "power_usage.userdata,power_usage.value",
        f"{T0}.002113,2113,nid1,5,2,5,97,5,281.25",
    ],
    "decomposed": [
        "#,power_usage,Time,Time_usec,instance,gpu_utilization",
        f"281.250000,{T0}.002113,2113,nid1/gpu_2,97",
    ],
    "json lines": [
        json.dumps(
            {"timestamp": T0 + 0.002113, "producer": "nid1", "gpu_id": 2, "gpu_utilization": 97, "power_usage": 281.25}
        )
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_sample(form, tmp_path):
    assert as_recorded(gt.read(write(tmp_path / "dcgm", *FORMS[form]))).to_dicts() == [ROW]


def test_separate_headers_pair_by_epoch(tmp_path):
    write(tmp_path / "dcgm.HEADER.100", "#Time,Time_usec,ProducerName,gpu_id,power_usage")
    write(tmp_path / "dcgm.KIND.100", "#!ldms-kinds!timestamp,u32,char[],s32,d64")
    write(tmp_path / "dcgm.100", f"{T0}.000000,0,n1,0,250")
    write(tmp_path / "dcgm.HEADER.200", "#Time,Time_usec,ProducerName,gpu_id,gpu_temp")
    (tmp_path / "dcgm.200.gz").write_bytes(gzip.compress(f"{T0 + 10}.000000,0,n1,0,61\n".encode()))
    write(tmp_path / "dcgm.300")
    for given in (tmp_path, sorted(tmp_path.iterdir())):
        assert gt.read(given).select("power_w", "gpu_temp_c").rows() == [(250, None), (None, 61)]


def test_a_missing_header_is_asked_for(tmp_path):
    dump = write(tmp_path / "dcgm", f"{T0}.000000,0,n1,0,250")
    with pytest.raises(gt.TelemetryError, match=r"(?s)dcgm:1: .*\.HEADER file.*--columns"):
        gt.read(dump)
    assert gt.read(dump, columns="Time,Time_usec,ProducerName,gpu_id,power_usage")["power_w"].to_list() == [250]


def test_a_header_can_recur_with_other_columns(tmp_path):
    other = ["#Time,Time_usec,ProducerName,gpu_id,power_usage,sm_active", f"{T0 + 20}.000100,100,n1,0,99,0.5"]
    dump = write(tmp_path / "dcgm", LDMS_HEADER, *ldms_rows([0], gpus=1), LDMS_HEADER, *ldms_rows([10], gpus=1), *other)
    assert gt.read(dump).select("power_w", "sm_active").rows() == [(250.5, None), (250.5, None), (99, 0.5)]


@pytest.mark.parametrize(("header", "column"), [("sm_active", "sm_active"), ("power_usage", "power_w")])
def test_doubles_that_start_as_zeros_stay_doubles(header, column, tmp_path):
    rows = [f"{T0 + n}.000000,0,n1,0,{0 if n < 500 else 0.5}" for n in range(501)]
    assert gt.read(write(tmp_path / "d", f"#Time,Time_usec,ProducerName,gpu_id,{header}", *rows))[column][-1] == 0.5


def test_low_utilization_is_still_a_percentage(tmp_path):
    dump = write(tmp_path / "d", LDMS_HEADER, f"{T0}.000000,0,n1,0,0,0,1,60")
    assert gt.read(dump)["gpu_util"][0] == pytest.approx(0.01)


def test_every_bad_row_and_cell_is_counted_and_the_rest_kept(tmp_path):
    bad = [
        f"{T0 + 20}.000100,100,n1,7,0,0,90",
        f"{T0 + 30}.000100,100,n1,7,0,0,90,250,1",
        f"{T0 + 40}.000100,100,n1,7,0,zero,90,250",
        f"{T0 + 50}.000100,100,,7,0,0,90,250",
        "0.000000,0,n1,7,0,0,90,250",
        "9223372036.000000,0,n1,7,0,0,90,250",
        "soon,0,n1,7,0,0,90,250",
        "\0" * 5_000_000 + f"{T0 + 55}.000100,100,n1,7,0,0,90,250",
        f"{T0 + 60}.000100,100,n1,7,0,0,9223372036854775794,250",
        f"{T0 + 70}.000100,100,n1,7,0,0,2619,25#.1",
    ]
    dump = write(tmp_path / "dcgm", LDMS_HEADER, *ldms_rows([0, 10], gpus=1), *bad, *ldms_rows([0], gpus=1))
    summary = gt.ingest(dump, tmp_path / "store").summary
    assert (summary.rows_read, summary.rows_kept, summary.rows_merged) == (13, 4, 1)
    assert summary.rows_set_aside == {
        "wrong number of fields": 3,
        "GPU index missing or unreadable": 1,
        "no host name": 1,
        "time before 2000 or after 2099": 2,
        "time missing, unreadable, or ambiguous under daylight saving": 1,
    }
    assert summary.cells_set_aside == {"DCGM sentinel": 1, "impossible value": 1, "not a number": 1}
    assert summary.examples["not a number"].endswith("dcgm:13, power_usage = '25#.1'")


def test_a_number_cut_by_the_end_of_the_file_is_not_believed(tmp_path):
    dump = tmp_path / "dcgm"
    dump.write_text("\n".join([LDMS_HEADER, *ldms_rows([0, 10], gpus=1)])[:-3])
    with pytest.warns(gt.TelemetryWarning, match="may be cut short"):
        assert gt.read(dump)["power_w"].to_list() == [250.5, None]


def test_a_whole_last_line_needs_no_line_end(tmp_path):
    (tmp_path / "dcgm").write_text("\n".join([LDMS_HEADER, *ldms_rows([0, 10], gpus=1)]))
    assert gt.read(tmp_path / "dcgm")["power_w"].to_list() == [250.5, 250.5]


def test_bad_json_lines_are_counted(tmp_path):
    line = '{"timestamp":%d,"producer":"n1","gpu_id":0,"sm_active":%s}'
    lines = [line % (T0, "0"), '{"timestamp":}', "[" * 5000, line % (T0 + 10, "nan"), line % (T0 + 20, '"0.5"')]
    store = gt.ingest(write(tmp_path / "topic", *lines), tmp_path / "store")
    assert store.scan().collect()["sm_active"].to_list() == [0, None, 0.5]
    assert store.summary.rows_set_aside == {"not a flat JSON object": 2}


def test_another_samplers_dump_is_not_taken_for_gpus(tmp_path):
    with pytest.raises(gt.TelemetryError, match="no GPU counters"):
        gt.read(write(tmp_path / "meminfo", "#Time,Time_usec,ProducerName,MemTotal,MemFree", f"{T0}.000000,0,n1,9,5"))


def test_a_few_odd_lines_among_many_are_read_as_they_would_be_alone(tmp_path):
    rows = ldms_rows(range(15_000))
    rows[9_000], rows[-1] = rows[9_000][:25], rows[-1] + ",surplus"
    swapped = LDMS_HEADER.replace("gpu_utilization,power_usage", "gpu_temp,power_usage")
    dump = write(tmp_path / "dcgm", LDMS_HEADER, *rows[:20_000], swapped, *rows[20_000:])
    with pytest.warns(gt.TelemetryWarning, match=r"2 rows set aside: wrong number of fields.*dcgm:9002\)"):
        samples = gt.read(dump)
    assert (samples.height, samples["gpu_util"].count(), samples["gpu_temp_c"].count()) == (29_998, 19_999, 9_999)
