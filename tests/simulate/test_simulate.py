"""Ingest and characterize recover what the simulator planted."""

import polars as pl
import pytest
from helpers import SAMPLE, all_samples, assert_same_table, write
from polars.testing import assert_frame_equal

import gputelemetry as gt
from gputelemetry.simulate import Machine
from gputelemetry.simulate.samplers import INTERVAL_S
from gputelemetry.simulate.workload import FAULTS

EXACT = ("gpus", "attribution", "bound", "unused_gpus", "hbm_peak_mib", "hbm_capacity_mib")
# The samples have 2% noise and gaps, and utilization is rounded to whole percent, which tells most on short
# and quiet jobs: one sample is a twelfth of the shortest. The typical job must come three times closer.
TOLERANCES = {
    "gpu_hours": 1e-5,
    "activity_mean": 0.06,
    "spatial_imbalance": 0.07,
    "temporal_imbalance": 0.07,
    "energy_wh_per_gpu_hour": 30,
}


def assert_recovers(table, folder):
    truth = pl.read_csv(folder / "truth.csv", schema_overrides={"job_id": pl.String})
    both = table.join(truth, on=["job_id", "attempt"], suffix="_planted")
    assert both.height == table.height == truth.height
    for name in EXACT:
        assert both[name].to_list() == both[f"{name}_planted"].to_list(), name
    sound = both.filter(~pl.col("findings_planted").fill_null("").is_in(FAULTS))
    # Where samples catch a job at work only by chance, the truth has no spatial imbalance, and means are rough.
    is_choppy = pl.col("spatial_imbalance_planted").is_null() & pl.col("temporal_imbalance_planted").is_not_null()
    choppy, sound = sound.filter(is_choppy), sound.filter(~is_choppy)
    assert choppy["activity_mean"].to_list() == pytest.approx(choppy["activity_mean_planted"].to_list(), abs=0.06)
    assert (choppy["spatial_imbalance"] > 0.2).all()
    for name, tolerance in TOLERANCES.items():
        assert sound[name].is_null().equals(sound[f"{name}_planted"].is_null()), name
        error, allowed = (sound[name] - sound[f"{name}_planted"]).abs(), tolerance
        if name == "temporal_imbalance":
            # A sample stands in for a lost one after it. If it is the idle first one, the worst GPU is off by a whole
            # sample, besides the noise. That exceeds the tolerance only in jobs of under four minutes.
            allowed = (0.025 + INTERVAL_S / sound["duration_s"]).clip(tolerance)
        assert (error <= allowed).all() and error.median() < tolerance / 3, name


def test_the_planted_truth_is_recovered(simulated):
    table = gt.characterize(simulated / "store")
    assert_recovers(table, simulated)
    assert set(table["bound"]) == {"compute", "memory", "idle", "unknown"}
    assert set(table["hbm_capacity_mib"]) == {40960, 81920, None}
    assert table["unused_gpus"].is_in([3]).any() and (table["coverage"] < 1).any() and (table["attempt"] > 1).any()


def test_rows_equal_classify(simulated):
    for row in gt.characterize(simulated / "store").gather_every(3).iter_slices(1):
        job = gt.classify(simulated / "store", job=row["job_id"][0], attempt=row["attempt"][0])
        assert_same_table(job.to_frame(), row)


def test_the_sample_is_small_marked_and_true(tmp_path):
    assert sum(path.stat().st_size for path in SAMPLE.rglob("*") if path.is_file()) < 2e6
    assert "Simulated" in (SAMPLE / "SIMULATED.md").read_text()
    assert_recovers(gt.characterize(gt.ingest(SAMPLE / "ldms", tmp_path / "s", jobs=SAMPLE / "sacct.txt")), SAMPLE)


def test_frames_hold_what_the_files_hold(simulated, tmp_path):
    direct = gt.ingest(Machine(nodes=24, hours=4, seed=1).frames(), tmp_path / "store")
    assert_frame_equal(all_samples(direct), all_samples(gt.Store(simulated / "store")))
    assert set(direct.summary.cells_set_aside) == {"DCGM sentinel"}


def test_a_seed_fixes_the_files(tmp_path):
    def files(name, seed):
        Machine(nodes=2, hours=0.5, seed=seed).write(tmp_path / name)
        return [path.read_bytes() for path in sorted((tmp_path / name).rglob("*")) if path.is_file()]

    assert files("a", 1) == files("b", 1) != files("a", 2)


def test_other_files_are_never_overwritten(tmp_path):
    write(tmp_path / "sacct.txt", "mine")
    with pytest.raises(gt.TelemetryError, match="other files"):
        Machine(nodes=1, hours=0.1).write(tmp_path)
    assert (tmp_path / "sacct.txt").read_text() == "mine\n"
