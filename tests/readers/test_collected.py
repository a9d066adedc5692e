"""Reading the collector's traces, and their phases. All the traces here are simulated."""

import gzip

import polars as pl
import pytest
from helpers import PROJECT, T0, all_samples, as_recorded, at, write
from polars.testing import assert_frame_equal

import gputelemetry as gt
from gputelemetry import phases
from gputelemetry.readers.trace_format import HEADER, SIGNATURE, Remark, label_cells, row

FORMAT_1 = PROJECT / "tests/traces/format-1/simulated.csv"


def trace(path, seconds=range(11), marks=(), node="n1", job=None, ends=True, **counters):
    """A run at 100 W, which multiplies until second 5 and then copies."""
    labels = label_cells(node, 0, job, "Simulated", None)
    lines = [Remark("start", T0 + seconds[0], node, "interval_s=1").line()]
    for second in seconds:
        values = {"gpu_util": 1, "tensor_active": 0.8 * (second < 5), "dram_active": 0.4, "hbm_used_mib": second}
        lines.append(row(T0 + second, labels, values | (counters or {"energy_j": 100 * second})))
    lines += [Remark("mark", T0 + second, node, name).line() for second, name in marks]
    lines += [Remark("end", T0 + seconds[-1], node).line()] * ends
    return write(path, f"{SIGNATURE} 1", HEADER, *(line.rstrip("\n") for line in lines))


def test_a_trace_of_format_1_opens():
    job = gt.classify(FORMAT_1)
    assert (job.job_id, job.gpus, job.gpu_model, job.hbm_peak_mib) == ("4711", 2, "Simulated H100", 30000)
    assert (job.activity_mean, job.energy_wh_per_gpu_hour) == pytest.approx((0.9, 305), rel=0.01)
    assert phases(FORMAT_1).select("phase", "bound").rows() == [("multiply, then add", "compute"), ("copy", "memory")]


def test_a_newer_format_is_refused_with_the_cure(tmp_path):
    newer = write(tmp_path / "a.csv", f"{SIGNATURE} 2", "anything at all")
    with pytest.raises(gt.TelemetryError, match=r"a.csv:1: this trace has format 2.*\nUpgrade"):
        gt.read(newer)
    joined = write(tmp_path / "b.csv", *trace(tmp_path / "old.csv").read_text().splitlines(), f"{SIGNATURE} 2")
    with pytest.raises(gt.TelemetryError, match=r"b.csv:16: this trace has format 2"):
        gt.read(joined)


def test_zeros_and_ones_are_fractions_without_guessing(tmp_path):
    assert gt.classify(trace(tmp_path / "a.csv")).activity_mean == 1


def test_a_trace_cut_anywhere_gives_only_true_values(tmp_path):
    whole, expected = FORMAT_1.read_bytes(), as_recorded(gt.read(FORMAT_1))
    last_row = whole.rindex(b"\n2") + 1
    for cut in range(last_row, len(whole), 17):
        (tmp_path / "cut.csv").write_bytes(whole[:cut])
        samples = as_recorded(gt.read(tmp_path / "cut.csv"))
        assert samples.height >= expected.height - 1
        assert_frame_equal(samples, expected.join(samples, on=["time", "gpu"], how="semi", maintain_order="left"))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: (text + text).encode(),
        lambda text: "".join(
            (line if line[0] == "#" else ",".join(reversed(line.split(",")))) + "\n" for line in text.splitlines()
        ).encode(),
        lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()).encode(),
        lambda text: "".join(
            (line + ";;" if line[0] == "#" else line.replace(",", ";").replace(".", ",").replace(":00,0;", ":00.0;"))
            + "\n"
            for line in text.splitlines()
        ).encode(),
    ],
)
def test_a_trace_that_was_saved_again_reads_the_same(tmp_path, save):
    (tmp_path / "saved").write_bytes(save(FORMAT_1.read_text()))
    assert_frame_equal(gt.read(tmp_path / "saved"), gt.read(FORMAT_1))


@pytest.mark.parametrize(("bad", "reason"), [(",7,", "impossible value"), (",x,", "not a number")])
def test_a_bad_cell_is_counted_at_its_line(tmp_path, bad, reason):
    lines = trace(tmp_path / "a.csv").read_text().splitlines()
    lines[5] = lines[5].replace(",1,", bad, 1)
    with pytest.warns(gt.TelemetryWarning, match=rf"1 cell set aside: {reason}.*a.csv:6"):
        assert gt.read(write(tmp_path / "a.csv", *lines))["gpu_util"].to_list() == [1, 1, None, *[1] * 8]


def test_a_growing_trace_is_ingested_from_where_it_was(tmp_path):
    gt.ingest(trace(tmp_path / "a.csv", range(5), ends=False), tmp_path / "store")
    store = gt.ingest(trace(tmp_path / "a.csv", range(8)), tmp_path / "store")
    assert (store.summary.rows_read, all_samples(store).height) == (3, 8)


@pytest.mark.parametrize("counters", [{}, {"power_w": 100}])
def test_phases_share_out_all_the_energy(tmp_path, counters):
    marks = [(1.5, "step"), (4.25, "blink"), (4.75, "step")]
    table = phases(trace(tmp_path / "a.csv", marks=marks, **counters))
    assert table.select("phase", "samples", "bound", "hbm_peak_mib").rows() == [
        (None, 2, "compute", 1),
        ("step", 3, "compute", 4),
        ("blink", 0, "unknown", None),
        ("step", 6, "memory", 10),
    ]
    assert table["energy_j"].to_list() == pytest.approx([150, 275, 50, 525], abs=1e-3)
    assert table["duration_s"].to_list() == pytest.approx([1.5, 2.75, 0.5, 5.25], abs=1e-3)


def test_a_mark_holds_for_every_node_from_the_first_to_make_it(tmp_path):
    trace(tmp_path / "a.csv", marks=[(0.1, "load"), (5.5, "train")])
    trace(tmp_path / "b.csv", marks=[(5, "train")], node="n2")
    trace(tmp_path / "c.csv", node="n3", ends=False)
    table = phases(tmp_path)
    assert table.select("phase", "start").rows() == [("load", at(0.1)), ("train", at(5))]
    assert table["energy_j"].to_list() == pytest.approx([1470, 1500], abs=1e-2)


def test_a_phase_ends_with_its_run(tmp_path):
    trace(tmp_path / "a.csv", marks=[(0, "train")])
    trace(tmp_path / "b.csv", range(1000, 1005), marks=[(1000, "train")], ends=False)
    assert phases(tmp_path)["energy_j"].to_list() == pytest.approx([1000, 400], abs=1e-3)


def test_a_trace_without_marks_or_power_is_one_phase(tmp_path):
    table = phases(trace(tmp_path / "a.csv", range(1), gpu_temp_c=50))
    assert table.select("phase", "samples", "energy_j", pl.col("gpu_temp_c_mean")).rows() == [(None, 1, None, 50)]


def test_phases_need_one_jobs_trace(tmp_path):
    with pytest.raises(gt.TelemetryError, match="not a collector's trace"):
        phases(PROJECT / "data/sample/one_job.csv")
    with pytest.raises(gt.TelemetryError, match="hold 2 jobs"):
        phases([trace(tmp_path / f"{job}.csv", node=f"n{job}", job=job) for job in (1, 2)])
