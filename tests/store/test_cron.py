"""Whatever happens to a log between ingests, the store ends up with all that it held, and nothing else."""

import gzip
import json
import os
import random
import tracemalloc

import pytest
from helpers import LDMS_HEADER, T0, all_samples, at, ldms_rows, write
from polars.testing import assert_frame_equal

import gputelemetry as gt
from gputelemetry.files.source import Source
from gputelemetry.store.state.manifest import load_manifest
from gputelemetry.store.state.tables import read_table

# Any of these, cut short, is another value or another host.
VALUES = ["0.5", "1.0500000000000001e-05", "0.25", "140737488355328", "0"]
ROWS = [(T0 + 10 * t, node, VALUES[(t + len(node)) % 5]) for t in range(20) for node in ("n1", "n12")]


def smi_time(time):
    return f"{at(time - T0):%Y/%m/%d %H:%M:%S}.250"


# Each format's header, and its line for a time, host and value.
FORMATS = {
    "ldms": ("#Time,Time_usec,ProducerName,gpu_id,fp64_active", "{}.000100,100,{},0,{}".format),
    "ldms, host last": ("#Time,Time_usec,gpu_id,fp64_active,producer", "{0}.000100,100,0,{2},{1}".format),
    "ldms, time last": ("#producer,gpu_id,fp64_active,Time_msec,Time_usec", "{1},0,{2},{0}000,123".format),
    "table": ("time,node,gpu,fp64_active [fraction]", "{},{},0,{}".format),
    "table, host last": ("time;gpu;fp64_active [fraction];host", "{0};0;{2};{1}".format),
    "nvidia-smi": (
        "timestamp, index, power.draw [W]",
        lambda time, node, value: f"{smi_time(time)}, {len(node)}, {time % 70 + 60}.25 W",
    ),
    "long": ("time,Hostname,gpu,metric,value", "{},{},0,DCGM_FI_PROF_PIPE_FP64_ACTIVE,{}".format),
    "json lines": ("", '{{"timestamp":{},"producer":"{}","gpu_id":0,"fp64_active":{}}}'.format),
    "scrapes": ("", 'DCGM_FI_PROF_PIPE_FP64_ACTIVE{{gpu="0",Hostname="{1}"}} {2} {0}.125'.format),
    "tegrastats": (
        "",
        lambda time, node, value: (
            f"{at(time - T0 + len(node)):%m-%d-%Y %H:%M:%S} RAM 20/76MB (lfb 4x4MB) GR3D_FREQ 45% VDD_IN 5120mW/50mW"
        ),
    ),
}


def content_of(form, rows=ROWS):
    header, line = FORMATS[form]
    return "".join(f"{text}\n" for text in (header, *(line(*row) for row in rows)) if text).encode()


def ingest(logs):
    try:
        return gt.ingest(logs, logs.parent / "store", tz="UTC")
    except gt.TelemetryError as error:
        assert "no GPU samples" in error.cause
        return None


def read_whole(content, folder):
    (folder / "node07.log").write_bytes(content)
    return gt.read(folder / "node07.log", tz="UTC")


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


def rotate(log, chance):
    for number in range(9, 0, -1):
        for copy in log.parent.glob(f"{log.name}.{number}*"):
            copy.rename(copy.with_name(copy.name.replace(f".{number}", f".{number + 1}")))
    suffix, pack = chance.choice([(".1", bytes), (".1.gz", gzip.compress)])
    log.with_name(log.name + suffix).write_bytes(pack(log.read_bytes()))


@pytest.mark.parametrize(("form", "seed"), [*((form, 1) for form in FORMATS), ("ldms", 2), ("ldms", 3)])
def test_any_history_of_a_log_gives_the_same_store(form, seed, logs):
    chance, whole, log = random.Random(f"{form}{seed}"), content_of(form), logs / "node07.log"
    header = content_of(form, [])
    start, done = b"", 0  # the file is `start`, and then the log from `done` on
    for end in sorted(chance.sample(range(len(header) + 1, len(whole)), 6)):
        event = chance.choice(["cut", "cut in the last cell", "hole", "rename", "truncate", "truncate to zeros"])
        line_end = whole.index(b"\n", end) + 1
        if line_end <= done:
            continue
        content = start + whole[done:line_end]
        if event.startswith("cut"):
            content = content[: -chance.randint(1, 24)] if "cell" in event else start + whole[done:end]
        elif event == "hole":
            first, last = sorted(chance.sample(range(len(content) + 1), 2))
            content = content[:first] + bytes(last - first) + content[last:]
        log.write_bytes(content)
        if event == "rename" or event.startswith("truncate"):
            rotate(log, chance)
            start = header if event == "rename" else bytes(len(content)) if "zeros" in event else b""
            done = line_end
            log.write_bytes(start)
        if chance.random() < 0.8:
            ingest(logs)
    log.write_bytes(start + whole[done:])
    assert_frame_equal(all_samples(ingest(logs)), read_whole(whole, logs.parent))


@pytest.mark.parametrize("form", FORMATS)
def test_a_cut_in_the_last_cell_is_not_kept(form, logs):
    for rows, cut in ((13, 15), (18, 2), (19, 2)):  # in a sentinel, the longer host name and an exponent
        whole = content_of(form, ROWS[:rows])
        (logs / "node07.log").write_bytes(whole[:-cut])
        ingest(logs)
    (logs / "node07.log").write_bytes(whole)
    assert_frame_equal(all_samples(ingest(logs)), read_whole(whole, logs.parent))


@pytest.mark.parametrize("form", ["ldms", "table", "nvidia-smi", "long", "json lines", "tegrastats"])
def test_a_finished_file_needs_no_last_line_end(form, logs):
    whole = content_of(form, [(T0 + t, "n1", "0.25") for t in range(5)])
    (logs / "node07.log").write_bytes(whole[:-1])
    assert_frame_equal(all_samples(ingest(logs)), read_whole(whole, logs.parent))


def test_a_hole_is_read_again_only_once_it_has_filled(logs):
    whole = "\n".join([LDMS_HEADER, *ldms_rows(range(3000)), ""]).encode()
    holed, dump = whole[:100_000] + bytes(8192) + whole[108_192:], logs / "dcgm"
    dump.write_bytes(holed[:-400])
    ingest(logs)
    dump.write_bytes(holed)
    assert ingest(logs).summary.rows_read == 10
    assert ingest(logs).summary.files_unchanged == 1
    modified = dump.stat().st_mtime_ns
    dump.write_bytes(whole)
    os.utime(dump, ns=(modified, modified))
    assert all_samples(ingest(logs)).height == 6000


def test_a_header_is_remembered_when_no_copy_is_left(logs):
    """And a file keeps the header that it began under, when a later one has other columns."""
    ingest(write(logs / "dcgm", LDMS_HEADER, *ldms_rows([0], gpus=1)).parent)
    later = LDMS_HEADER.replace("gpu_utilization", "gpu_temp")
    ingest(write(logs / "dcgm", *ldms_rows([10, 20], gpus=1), later, *ldms_rows([30], gpus=1)).parent)
    (logs / "dcgm").rename(logs / "dcgm-20260101")
    samples = all_samples(ingest(write(logs / "dcgm", *ldms_rows([40], gpus=1)).parent))
    assert samples["gpu_temp_c"].to_list() == [None, None, None, 90, 90]
    assert samples["gpu_util"].count() == 3


def test_a_line_that_truncation_split_is_counted_and_names_no_host(logs):
    whole = content_of("ldms, time last")
    middle = whole.index(b"n12", 300) + 1
    (logs / "dcgm.1").write_bytes(whole[:middle])
    (logs / "dcgm").write_bytes(whole[middle:])
    store = ingest(logs)
    assert store.summary.rows_set_aside == {"first line cut short": 1, "last line cut short": 1}
    assert (all_samples(store).height, set(all_samples(store)["node"])) == (len(ROWS) - 1, {"n1", "n12"})


@pytest.mark.parametrize("later_header", [True, False])
def test_a_truncated_dmon_log_keeps_its_first_rows(later_header, logs):
    header = ["#Date Time gpu pwr sm", "#YYYYMMDD HH:MM:SS Idx W %"]
    rows = [f" 20260101 00:00:0{second} 0 100 1 " for second in range(6)]
    write(logs / "n1.txt.1", *header, *rows[:2])
    write(logs / "n1.txt", *rows[2:4], *header * later_header, *rows[4:])
    assert all_samples(ingest(logs))["gpu_util"].to_list() == pytest.approx([0.01] * 6)


BAD_FILES = {
    "no header": f"{T0}.000000,0,n2,0,250\n".encode(),
    "half a document": json.dumps([{"time": T0, "gpu": 0, "power_w": 1}] * 3, indent=1).encode()[:-9],
    "damaged": gzip.compress(content_of("ldms"))[:30] + b"x" * 99,
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_in_a_folder_waits_and_the_others_land(kind, logs):
    (logs / "bad").write_bytes(BAD_FILES[kind])
    with pytest.raises(gt.TelemetryError, match="bad"):
        gt.ingest(logs, logs.parent / "store")
    write(logs / "dcgm", LDMS_HEADER, *ldms_rows([0]))
    with pytest.warns(gt.TelemetryWarning, match="bad.*passed over"):
        assert all_samples(ingest(logs)).height == 2
    write(logs / "bad", LDMS_HEADER, *ldms_rows([10]))
    assert all_samples(ingest(logs)).height == 4


def test_the_ledger_of_a_tidy_dump_is_that_of_the_release(logs):
    """These values are from release 0.1.0, whose stores must go on from them."""
    store = ingest(write(logs / "dcgm", LDMS_HEADER, *ldms_rows([0])).parent)
    ledger = read_table(store.path / load_manifest(store.path).tables["ledger"])
    assert ledger.drop("path_hash", "modified_ns").rows() == [
        (158, "b814aefa4dcac2cdf144e5cdae1bc3b5", 158, 4, LDMS_HEADER)
    ]


@pytest.mark.parametrize("filler", [b"\0", b"\n", b" \r\n"])
def test_memory_does_not_grow_with_filler(filler, tmp_path, monkeypatch):
    monkeypatch.setattr("gputelemetry.files.source.BLOCK_BYTES", 2**18)
    monkeypatch.setattr("gputelemetry.files.source._BLOCK_LINES", 2**12)
    monkeypatch.setattr("gputelemetry.files.source.keep_freed_memory", lambda: None)
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"a,b\n" * 9 + filler * 2**23 + b"\n1,2\n", 1))
    with Source(tmp_path / "a.gz") as source:
        tracemalloc.start()
        blocks = [(block.lines, block.first_line + block.lines) for block in source.blocks()]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**22
    assert max(blocks)[0] <= 2**12
    assert blocks[-1][1] == 12 + filler.count(b"\n") * 2**23
