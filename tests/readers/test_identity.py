"""Which GPU and which job a series is of, where its labels mislead."""

import polars as pl
import pytest
from helpers import REAL, T0, gpu, needs_real, sacct, together, write
from pytest import approx

import gputelemetry as gt

UUID = "GPU-c2f76b33-0000-4000-8000-00000000000a"


def util(percent, start=0, end=600, name="DCGM_FI_DEV_GPU_UTIL", **labels):
    """A series as scrape text, every 30 s."""
    labels = ",".join(f'{key}="{text}"' for key, text in ({"gpu": 0, "Hostname": "n1"} | labels).items() if text != "")
    return [f"{name}{{{labels}}} {percent} {(T0 + t) * 1000}" for t in range(start, end, 30)]


def gpus_in(source, **options):
    means = gt.read(source, **options).group_by("node", "gpu").agg((100 * pl.col("gpu_util")).mean().round())
    return means.sort("node", "gpu").rows()


@pytest.mark.parametrize("offset", [0, 13])
@pytest.mark.parametrize("in_one_file", [True, False])
@pytest.mark.parametrize(
    ("host", "addresses"),
    [("localhost", ("n1:9400", "n2:9400")), ("exporter", ("n1:9400", "n2:9400")), ("n1", ("", ""))],
)
def test_two_uuids_at_one_time_are_two_gpus(host, addresses, in_one_file, offset, tmp_path):
    busy = util(90, Hostname=host, instance=addresses[0], UUID="GPU-1")
    idle = util(0, offset, Hostname=host, instance=addresses[1], UUID="GPU-2")
    for name, lines in {"a": busy + idle}.items() if in_one_file else {"a": busy, "b": idle}.items():
        write(tmp_path / name, *lines)
    job = gt.classify(tmp_path)
    assert (job.gpus, job.activity_mean) == (2, approx(0.45))
    if host == "localhost" or (addresses[0] and in_one_file):
        assert gpus_in(tmp_path) == [("n1", 0, 90), ("n2", 0, 0)]


@pytest.mark.parametrize("in_one_call", [True, False])
def test_a_store_refuses_two_uuids_at_one_time_and_the_cure_works(in_one_call, tmp_path):
    paths = [write(tmp_path / f"{n}.prom", *util(50, n, instance=f"m{n}:9400", UUID=f"GPU-{n}")) for n in (1, 2)]
    if not in_one_call:
        gt.ingest(paths[0], tmp_path / "store")
    with pytest.raises(gt.TelemetryError, match=r"GPU 0 of 'n1' is both.*\n.*--map COLUMN=node"):
        gt.ingest(paths, tmp_path / "store")
    for label, nodes in (("instance", ["m1", "m2"]), ("UUID", ["GPU-1", "GPU-2"])):
        store = gt.ingest(paths, tmp_path / label, column_map=f"{label}=node")
        assert gpus_in(store.scan()) == [(node, 0, 50) for node in nodes]


def test_two_uuids_in_an_ordinary_table_are_two_gpus():
    samples = together(gpu(count=5, gpu_util=0.9, uuid="GPU-1"), gpu(count=5, gpu_util=0.1, uuid="GPU-2"))
    samples = samples.with_columns(rack=pl.col("uuid").str.replace("GPU-", "r"))
    with pytest.warns(gt.TelemetryWarning, match="several UUIDs are GPU 0 of n1.*--map NAME=node"):
        assert gpus_in(samples) == [("n1/1", 0, 90), ("n1/2", 0, 10)]
    assert gpus_in(samples, column_map="rack=node") == [("r1", 0, 90), ("r2", 0, 10)]


def test_a_uuid_that_is_cut_short_is_the_same_card():
    frames = [gpu(count=5, gpu_util=0.9, uuid=UUID), gpu(count=5, power_w=99, uuid=UUID[:12])]
    assert gpus_in(frames) == [("n1", 0, 90)]


def test_a_card_that_is_swapped_and_comes_back_stays_one_gpu(tmp_path):
    stays = util(50, 0, 900, UUID="GPU-1") + util(50, 900, 1800, UUID="GPU-2") + util(50, 1800, 2700, UUID="GPU-1")
    assert gpus_in(write(tmp_path / "a", *stays)) == [("n1", 0, 50)]


@pytest.mark.parametrize(("start", "in_one_file"), [(660, True), (660, False), (7, True)])
def test_a_card_under_a_new_host_label_stays_one_gpu(start, in_one_file, tmp_path):
    old, new = util(50, Hostname="pod-b", UUID=UUID), util(50, start, 1200, Hostname="pod-a", UUID=UUID)
    for name, lines in {"a": old + new}.items() if in_one_file else {"a": old, "b": new}.items():
        write(tmp_path / name, *lines)
    with pytest.warns(gt.TelemetryWarning, match="GPU 0 of pod-a has the UUID of GPU 0 of pod-b"):
        assert gpus_in(tmp_path) == [("pod-b", 0, 50)]


@pytest.mark.parametrize(("address", "nodes"), [("a:9400", ["n1"]), ("b:9400", ["n1", "n2"])])
def test_a_made_up_uuid_is_one_card_only_at_one_address(address, nodes, tmp_path):
    lines = util(50, UUID="GPU-0", instance="a:9400") + util(50, Hostname="n2", UUID="GPU-0", instance=address)
    assert gpus_in(write(tmp_path / "a", *lines)) == [(node, 0, 50) for node in nodes]


def test_a_card_that_moves_is_a_gpu_of_each_node(tmp_path):
    lines = util(50, UUID=UUID) + util(70, 86_400, 87_000, Hostname="n2", UUID=UUID)
    with pytest.warns(gt.TelemetryWarning, match="appears on several hosts"):
        assert gpus_in(write(tmp_path / "a", *lines)) == [("n1", 0, 50), ("n2", 0, 70)]


def test_without_uuids_two_addresses_are_refused_and_either_cure_works(tmp_path):
    path = write(tmp_path / "a", *util(90, instance="10.0.0.1:9400"), *util(90, 13, instance="10.0.0.2:9400"))
    with pytest.raises(gt.TelemetryError, match=r"--map instance=node.*--map instance=ignore"):
        gt.read(path)
    assert gpus_in(path, column_map="instance=node") == [("10.0.0.1", 0, 90), ("10.0.0.2", 0, 90)]
    assert gpus_in(path, column_map="instance=ignore") == [("n1", 0, 90)]


def test_namesakes_in_two_clusters_are_refused(tmp_path):
    with pytest.raises(gt.TelemetryError, match=r"several clusters have a node 'n1'.\n.*--selector 'cluster=\"b\"'"):
        gt.read(write(tmp_path / "a", *util(90, cluster="a"), *util(0, cluster="b")))


@pytest.mark.parametrize("name", ["DCGM_FI_DEV_MINOR_NUMBER", "DCGM_FI_DEV_GPU_MINOR_NUMBER"])
@pytest.mark.parametrize(("told_by", "activity"), [("label", 0.9), ("series", 0.9), ("nothing", None)])
def test_a_minor_number_comes_from_its_field_and_not_from_the_device_label(name, told_by, activity, tmp_path):
    lines = []
    for index, percent, minor in ((0, 10, 1), (1, 90, 0)):
        own = {"gpu": index, "device": f"nvidia{index}"}
        lines += util(percent, **own, **{name: minor if told_by == "label" else ""})
        lines += util(minor, 5, name=name, **own) if told_by == "series" else []
    records = write(tmp_path / "jobs.csv", "job_id,start,end,hosts,gpus,minors", f"5,{T0},{T0 + 600},n1,1,0")
    store = gt.ingest(write(tmp_path / "a", *lines), tmp_path / "store", jobs=records)
    assert (gt.classify(store).activity_mean, store.summary.rows_kept) == (approx(activity), 40)


def test_the_exporters_label_settles_a_job_though_the_other_gpus_are_silent(tmp_path):
    path = write(tmp_path / "a", *util(30, gpu=2, device="nvidia2", hpc_job=5))
    for source in (path, gt.read(path)):
        job = gt.classify(source, jobs=sacct(tmp_path / "sacct", (5, 0, 600, "n1", 1)))
        assert (job.attribution, job.activity_mean) == ("exact", approx(0.3))


def jobs_in(path, **options):
    table = gt.characterize(gt.ingest(path, path.with_name("store"), **options)).sort("job_id")
    return table.select("job_id", "attribution", (100 * pl.col("activity_mean")).round()).rows()


def test_a_note_names_the_option_that_makes_pods_jobs(tmp_path):
    pods = [util(95, exported_pod="train", pod="x"), util(20, gpu=1, exported_pod="serve", pod="x")]
    path = write(tmp_path / "a", *pods[0], *pods[1])
    with pytest.warns(gt.TelemetryWarning, match="give --map exported_pod=job_id"):
        gt.classify(path)
    assert jobs_in(path, column_map="exported_pod=job_id") == [("serve", "label", 20), ("train", "label", 95)]


def test_nvidia_gpu_exporter_is_read_without_options(tmp_path):
    readings = {
        "utilization_gpu_ratio": 0.01,
        "power_draw_watts": 200,
        "memory_used_bytes": 2**30,
        "clocks_current_sm_clock_hz": 1.41e9,
        "clocks_event_reasons_sw_power_cap": 1,
    }
    lines = [f'nvidia_smi_{name}{{uuid="aa"}} {value}' for name, value in readings.items()]
    samples = gt.read(write(tmp_path / "n1.prom", *lines, 'nvidia_smi_gpu_info{uuid="aa",index="3",name="A30"} 1'))
    columns = ("gpu", "gpu_util", "hbm_used_mib", "power_w", "sm_clock_mhz", "gpu_model")
    assert samples.select(columns).rows() == [(3, approx(0.01), 1024, 200, 1410, "A30")]


@pytest.mark.parametrize(
    ("start", "count", "is_noted"), [(0, 60, False), (10, 59, False), (0, 30, True), (900, 60, True)]
)
def test_files_without_a_host_that_look_like_separate_runs(start, count, is_noted, tmp_path, recwarn):
    gpu(count=60, gpu_util=0.5).drop("node").write_csv(tmp_path / "a.csv")
    gpu(start=start, count=count, gpu_util=0.5).drop("node").write_csv(tmp_path / "b.csv")
    assert gt.classify(tmp_path).nodes == 2
    assert any("characterize FOLDER or compare" in str(note.message) for note in recwarn) == is_noted
    assert gt.characterize(tmp_path)["job_id"].to_list() == ["a", "b"]


@needs_real
def test_real_runs_on_several_gpu_counts_are_noted():
    with pytest.warns(gt.TelemetryWarning, match="4 files name no host, and were taken for the nodes of one job"):
        gt.classify(REAL / "runs-a100/bert_*")


def test_pods_that_share_a_card_are_ambiguous(tmp_path):
    shared = [line for pod in "abc" for line in util(60, pod=pod)]
    in_turn = util(40, 0, 630, gpu=1, pod="d") + util(40, 600, 1200, gpu=1, pod="e")
    path = write(tmp_path / "a", *shared, *in_turn)
    expected = [(pod, "ambiguous", None) for pod in "abc"] + [(pod, "label", 40) for pod in "de"]
    assert jobs_in(path, column_map="pod=job_id") == expected
    assert "shared a GPU with others" in str(gt.classify(path, job="b", column_map="pod=job_id"))
    assert gt.study(gt.characterize(tmp_path / "store")).jobs["gpus"].to_list() == [1] * 5


@pytest.mark.parametrize(("end", "expected"), [(600, ("ambiguous", None)), (300, ("exact", 60))])
def test_recorded_jobs_share_a_card_only_while_both_run(end, expected, tmp_path):
    lines = util(60, hpc_job=5, device="nvidia0") + util(60, 300, hpc_job=6, device="nvidia0") + util(0, gpu=1)
    records = sacct(tmp_path / "sacct", (5, 0, end, "n1", 1), (6, 300, 600, "n1", 1))
    assert jobs_in(write(tmp_path / "a", *lines), jobs=records) == [("5", *expected), ("6", *expected)]
