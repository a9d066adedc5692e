"""The simulated samplers are late, drift and lose rows by the shares that were asked for."""

import polars as pl
import pytest
from helpers import all_samples, as_recorded, run
from polars.testing import assert_frame_equal

import gputelemetry as gt
from gputelemetry.simulate import Machine

GPU = ("ProducerName", "gpu_id")
TIME_S = pl.col("time_us") / 1e6
IRREGULAR = {"jitter": 0.08, "drift": 0.01, "loss": 0.01}


def rows(**shares):
    return pl.concat(Machine(nodes=12, hours=2, faults=False, **shares).frames())


def test_a_sweep_is_late_by_up_to_its_share_on_each_node():
    tidy, late = rows(), rows(jitter=0.05)
    late_s = (late["time_us"] - tidy["time_us"]) / 1e6
    assert (late_s.min(), late_s.mean(), late_s.max()) == pytest.approx((0, 0.25, 0.5), abs=0.01)
    sweeps = late.group_by(TIME_S // 10).agg(stamps=pl.n_unique("time_us"))
    assert sweeps["stamps"].max() == sweeps["stamps"].median() == 12
    moved = ("time_us", "dcgm_total_energy_consumption")
    assert_frame_equal(late.drop(moved), tidy.drop(moved))


def test_each_node_drifts_at_a_steady_rate_of_its_own():
    spacing_s = TIME_S.diff().drop_nulls()
    spacing_s = spacing_s.filter(spacing_s < 15)
    by_node = rows(drift=0.02).filter(gpu_id=0).group_by("ProducerName")
    nodes = by_node.agg(
        period_s=spacing_s.mean(), spread_s=spacing_s.max() - spacing_s.min(), first_s=TIME_S.min() % 10, rows=pl.len()
    )
    assert nodes["period_s"].is_between(10, 10.2).all() and nodes["period_s"].std() > 0.03
    assert nodes["spread_s"].max() < 0.007 and nodes["first_s"].std() > 1
    assert nodes["rows"].to_list() == pytest.approx((7200 / nodes["period_s"]).to_list(), rel=0.02)


def test_rows_are_lost_one_by_one():
    tidy, lossy = rows(), rows(loss=0.05)
    assert lossy.height / tidy.height == pytest.approx(0.95, abs=0.005)
    assert_frame_equal(lossy, tidy.join(lossy, on=["time_us", *GPU], how="semi", maintain_order="left"))
    assert (lossy.group_by("time_us", "ProducerName").len()["len"] == 3).any()


def test_the_energy_counter_runs_on_until_a_late_sample():
    watts = (pl.col("dcgm_total_energy_consumption").diff() / 1000 / TIME_S.diff()).over(GPU)
    is_steady = ((pl.col("dcgm_power_usage").pct_change().abs() < 0.005) & (TIME_S.diff() < 15)).over(GPU)
    ratio = rows(jitter=0.3).select((watts / pl.col("dcgm_power_usage")).filter(is_steady)).to_series()
    assert (ratio.min(), ratio.max()) == pytest.approx((1, 1), abs=0.01)


def test_the_plan_is_recovered(tmp_path):
    machine = Machine(nodes=8, hours=4, faults=False, **IRREGULAR)
    machine.write(tmp_path / "dumps")
    store = gt.ingest(tmp_path / "dumps/ldms", tmp_path / "store", jobs=tmp_path / "dumps/sacct.txt")
    direct = gt.ingest(machine.frames(), tmp_path / "direct")
    assert_frame_equal(as_recorded(all_samples(store)), as_recorded(all_samples(direct)))
    both = gt.characterize(store).join(machine.truth(), on=["job_id", "attempt"], suffix="_planted")
    assert both.height == machine.truth().height
    for name in ("hbm_peak_mib", "unused_gpus"):
        assert both[name].to_list() == both[f"{name}_planted"].to_list(), name
    # A short job can gain or lose a sample at either end.
    for name, tolerance in {"activity_mean": 0.1, "energy_wh_per_gpu_hour": 30}.items():
        error = (both[name] - both[f"{name}_planted"]).abs()
        assert error.max() < tolerance and error.median() < tolerance / 10, name


def test_the_command_takes_the_shares_and_records_them(tmp_path):
    flags = "--jitter 0.08 --drift 0.01 --loss 0.01"
    run("simulate", tmp_path / "command", "--nodes", 1, "--hours", 0.5, *flags.split())
    Machine(nodes=1, hours=0.5, **IRREGULAR).write(tmp_path / "python")
    assert_frame_equal(gt.read(tmp_path / "command/ldms"), gt.read(tmp_path / "python/ldms"))
    assert flags in (tmp_path / "command/SIMULATED.md").read_text()


@pytest.mark.parametrize(("name", "share"), [("jitter", -0.1), ("drift", 3), ("loss", float("nan"))])
def test_a_share_out_of_range_is_refused(name, share):
    with pytest.raises(gt.TelemetryError, match=rf"{name} is {share}.*\s.*from 0 to 0.5"):
        Machine(**{name: share})
