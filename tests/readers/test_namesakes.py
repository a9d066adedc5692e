"""Two GPUs never pass for one, nor one for two, whatever the file's name or the host label says."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import T0, all_samples, gpu, together, write

import gputelemetry as gt


def log(path, start=0, value=300, counter="power_w"):
    return write(path, f"time,index,{counter}", *(f"{T0 + start + t},0,{value}" for t in range(60)))


def counts(samples):
    return dict(samples["node"].value_counts().rows())


@pytest.mark.parametrize(
    "names",
    [
        ("node07.csv.1", "node07.csv"),
        ("node07.csv-20260101", "node07.csv.2026-01-02"),
        ("node07.1", "node07"),
        ("day1/node07.csv", "day2/node07.csv"),
    ],
)
def test_files_that_follow_one_another_are_one_node(names, tmp_path):
    for minute, name in enumerate(names):
        log(tmp_path / "logs" / name, 60 * minute)
        store = gt.ingest(tmp_path / "logs", tmp_path / "store")
    assert counts(all_samples(store)) == counts(gt.read(tmp_path / "logs")) == {"node07": 120}


@pytest.mark.parametrize(("value", "counter"), [(300, "power_w"), (60, "gpu_temp_c")])
def test_a_copy_or_another_counter_is_the_same_node(value, counter, tmp_path):
    files = [log(tmp_path / "a/node07.csv"), log(tmp_path / "b/node07.csv", 0, value, counter)]
    assert counts(all_samples(gt.ingest(files, tmp_path / "store"))) == counts(gt.read(files)) == {"node07": 60}


@pytest.mark.parametrize("executor", [None, ThreadPoolExecutor(1)])
def test_files_of_one_name_and_time_are_named_by_their_folders(executor, tmp_path):
    files = [log(tmp_path / "n1/gpu.csv"), log(tmp_path / "n2/gpu.csv", value=100)]
    store = gt.ingest(files, tmp_path / "store", executor=executor)
    assert counts(all_samples(store)) == counts(gt.read(files)) == {"n1/gpu": 60, "n2/gpu": 60}
    gt.ingest(log(tmp_path / "n2/gpu.csv", 60), store)
    assert counts(all_samples(store)) == {"n1/gpu": 60, "n2/gpu": 120}


def test_numbered_files_of_one_time_are_the_nodes_of_a_job(tmp_path):
    job = gt.classify([log(tmp_path / f"trace.csv.{rank}", value=100 + rank) for rank in range(3)])
    assert (job.nodes, job.power_w_mean) == (3, 101)


def test_a_second_machine_cannot_take_a_stored_name(tmp_path):
    store, second = gt.ingest(log(tmp_path / "n1/gpu.csv"), tmp_path / "store"), log(tmp_path / "n2/gpu.csv", 1, 100)
    with pytest.raises(gt.TelemetryError, match=r"(?s)n2/gpu.csv: .*both be the node 'gpu'.*Name each file"):
        gt.ingest(second, store)
    gt.ingest(second.rename(tmp_path / "n2.csv"), store)
    assert counts(all_samples(store)) == {"gpu": 60, "n2": 60}


def test_hosts_of_two_domains_are_refused(tmp_path):
    alpha, beta = (gpu(node=f"n1.{name}.org", count=3, power_w=100) for name in ("alpha", "beta"))
    store = gt.ingest([alpha, gpu(node="n1.alpha", count=1, power_w=100)], tmp_path / "store")
    for refused in (
        lambda: gt.read([alpha, beta]),
        lambda: gt.ingest(together(alpha, beta), tmp_path / "new"),
        lambda: gt.ingest(beta, store),
    ):
        with pytest.raises(gt.TelemetryError, match=r"'n1.alpha.org' and 'n1.beta.org' would both be the node 'n1'"):
            refused()
    assert not (tmp_path / "new").exists()


def test_records_of_two_clusters_with_one_node_name_are_refused(tmp_path):
    def records(cluster, node="n1", start=0):
        header = "JobID|Cluster|Start|End|NodeList|AllocTRES"
        return write(tmp_path / cluster, header, f"1|{cluster}|{T0 + start}|{T0 + start + 60}|{node}|gres/gpu=1")

    samples = gpu(count=6, power_w=100)
    store = gt.ingest(samples, tmp_path / "store", jobs=[records("a"), records("far", "x1"), records("next", start=60)])
    with pytest.raises(gt.TelemetryError, match="the clusters 'a' and 'b' each have a node 'n1'"):
        gt.ingest([], store, jobs=records("b"))
    with pytest.raises(gt.TelemetryError, match="the clusters 'a' and 'b'"):
        gt.classify(samples, jobs=[records("a"), records("b")], job=1)
    assert store.jobs()["cluster"].sort().to_list() == ["a", "far", "next"]


@pytest.mark.parametrize("offset", [0, 5])
@pytest.mark.parametrize(
    ("column", "ids"), [("uuid", ("GPU-aa", "GPU-bb")), ("pci.bus_id", ("0:03:00.0", "0:43:00.0"))]
)
def test_two_ids_under_one_index_are_refused_with_cures_that_work(column, ids, offset, tmp_path):
    header = f"time,host,rack,index,{column},power_w"
    rows = [[f"{T0 + 10 * t + n * offset},localhost,r{n},0,{ids[n]},{100 + n}" for t in range(5)] for n in (0, 1)]
    both, apart = (
        write(tmp_path / "both", header, *rows[0], *rows[1]),
        [write(tmp_path / f"r{n}", header, *rows[n]) for n in (0, 1)],
    )
    with pytest.raises(gt.TelemetryError, match=f"GPU 0 of 'localhost' is both '{ids[0]}' and '{ids[1]}'"):
        gt.ingest(both, tmp_path / "store")
    for number, (files, cure) in enumerate([(both, "rack=node"), (apart, "host=ignore"), (both, "index=ignore")]):
        samples = all_samples(gt.ingest(files, tmp_path / f"store{number}", column_map=cure))
        assert samples.unique(["node", "gpu"])["power_w"].sort().to_list() == [100, 101]


def test_a_card_may_be_swapped_and_come_back(tmp_path):
    samples = gpu(power_w=100, gpu_uuid=["GPU-aa"] * 3 + ["GPU-bb"] * 3 + ["GPU-aa"] * 3)
    assert all_samples(gt.ingest(samples, tmp_path / "store")).height == 9
