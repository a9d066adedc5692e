"""What a real ldmsd wrote, against the values that its stand-in for DCGM gave."""

import polars as pl
import pytest
from helpers import PROJECT, T0, all_samples, write
from polars.testing import assert_frame_equal

import gputelemetry as gt

PARTS, WHOLE = PROJECT / "tests/ldms", PROJECT.parent / "shared/ldms"
TRUE = {
    "gpu_util": [0.98, 0.9, 0, 0.5],
    "mem_util": [0.2, 0.8, 0, 0.1],
    "power_w": [300.5, 250.25, 55, 200],
    "power_limit_w": [400] * 4,
    "hbm_used_mib": [30000, 20000, 0, 10000],
    "hbm_total_mib": [40960] * 4,
    "throttle_reasons": [4, 0, 1, 0],
    "sm_clock_mhz": [1410, 1410, 210, 1410],
    "gpu_temp_c": [65, 60, 30, 55],
    "mem_temp_c": [70, 75, 35, 60],
    "gr_active": [0.97, 0.9, 0, None],
    "sm_active": [0.9, 0.8, 0, None],
    "sm_occupancy": [0.5, 0.4, 0, None],
    "tensor_active": [0.7, 0.01, 0, None],
    "dram_active": [0.15, 0.8, 0, None],
    "fp64_active": [0.02, 0.05, 0, None],
    "fp32_active": [0.1, 0.03, 0, None],
    "fp16_active": [0.04, 0, 0, None],
    "pcie_tx_bytes_s": [1e6, 2e6, 0, None],
    "pcie_rx_bytes_s": [3e6, 4e6, 0, None],
    "nvlink_tx_bytes_s": [5e9, 6e9, 0, None],
    "nvlink_rx_bytes_s": [7e9, 8e9, 0, None],
    "gpu_minor": ["3", "2", "1", "0"],
    "pci_bus_id": [f"0000:{bus}:00.0" for bus in ("03", "43", "83", "c3")],
    "job_id": ["4711"] * 4,
}
TWO_NODES = "default altheader type1 msec msecalt userdata roll rollalt rollrename rollrenametype static staticinst"
# Each folder's nodes and rows.
EXPECTED = {
    **{PARTS / name: (["n1", "n2"], 32) for name in ("default", "staticman", "rollrenametype")},
    PARTS / "staticlatealt": (["n1", "n2"], 33),
    PARTS / "ietf": (["n3"], 13),
    **{WHOLE / name: (["n1", "n2"], 409) for name in TWO_NODES.split()},
    **{WHOLE / name: (["n1", "n2"], 409) for name in ("staticlate", "staticlatealt", "staticman", "staticroll")},
    **{WHOLE / name: (["n3"], 201) for name in ("strings", "type2alt", "ietf", "ietfaltmsec", "userdataall")},
    WHOLE / "asis": (["all_ea4c067"], 201),
    WHOLE / "base": (["n4"], 204),
    WHOLE / "dflt": (["n5"], 201),
    WHOLE / "fail": (["n6"], 208),
    WHOLE / "growing": (["n1", "n2"], 285),
}


@pytest.mark.parametrize("folder", EXPECTED, ids=lambda folder: f"{folder.parts[-3]}/{folder.name}")
def test_every_value_is_the_true_one(folder):
    if not folder.is_dir():
        pytest.skip("the whole recordings are not in ../shared/ldms")
    samples = gt.read(folder)
    assert (samples["node"].unique().sort().to_list(), samples.height) == EXPECTED[folder]
    assert "power_w" in samples
    for (_, gpu), own in samples.group_by("node", "gpu"):
        for name in TRUE.keys() & set(own.columns):
            values = own[name].drop_nulls() if (name, gpu) == ("power_w", 3) else own[name]
            assert values.unique().to_list() == [pytest.approx(TRUE[name][gpu])], name
        if "energy_j" in own:
            seconds = (own["time"][-1] - own["time"][0]).total_seconds()
            assert (own["energy_j"][-1] - own["energy_j"][0]) / seconds == pytest.approx(TRUE["power_w"][gpu], rel=0.01)


def test_nodes_that_nothing_tells_apart_are_refused(tmp_path):
    for call in (gt.classify, lambda folder: gt.ingest(folder, tmp_path / "store")):
        with pytest.raises(gt.TelemetryError, match=r"(?s)dcgm_4a86119: the rows are from several nodes.*producer"):
            call(PARTS / "asisalt")
    assert not (tmp_path / "store").exists()


def test_a_column_that_tells_nodes_apart_can_be_named(tmp_path):
    rows = [f"{T0 + t}.00{node}000,0,{node},0,{node}00" for t in range(9) for node in (1, 2)]
    dump = write(tmp_path / "dcgm", "#Time,Time_usec,component_id,gpu_id,power_usage", *rows)
    with pytest.raises(gt.TelemetryError, match="--map component_id=node"):
        gt.read(dump)
    samples = gt.read(dump, column_map="component_id=node")
    assert samples.select("node", "power_w").unique().sort("node").rows() == [("1", 100), ("2", 200)]


def test_a_dump_with_raw_bytes_is_read_on_from_where_it_was(tmp_path):
    whole, dump = (PARTS / "ietf/all").read_bytes(), tmp_path / "all"
    dump.write_bytes(whole[:-100])
    gt.ingest(dump, tmp_path / "store")
    dump.write_bytes(whole)
    store = gt.ingest(dump, tmp_path / "store")
    assert store.summary.rows_read == 1
    assert_frame_equal(all_samples(store), gt.read(dump))
    assert all_samples(store).select(pl.col("gpu_model").unique()).item() == "NVIDIA A100-SXM4-40GB"
