"""The job table recovers the plan of a machine whose telemetry is not tidy."""

import polars as pl
import pytest
from helpers import all_samples
from polars.testing import assert_frame_equal

import gputelemetry as gt
from gputelemetry.simulate import Machine

EXACT = ("attribution", "bound", "hbm_capacity_mib", "gpu_model")
# Wide enough for a short, bursty job that is sampled every 30 s.
TOLERANCES = {"gpu_hours": 1e-5, "activity_mean": 0.07, "energy_wh_per_gpu_hour": 20}


def machine(*quirks):
    return Machine(nodes=1, hours=2, seed=3, faults=False, quirks=quirks)


def stored(simulated, folder):
    simulated.write(folder / "dumps")
    return gt.ingest(folder / "dumps/ldms", folder / "store", jobs=folder / "dumps/sacct.txt")


OF_RATES_AND_READINGS = ("rate_change", "mixed_rates", "offset_counters", "power_spikes")


@pytest.mark.parametrize("quirk", ["returning_label", "left_running", *OF_RATES_AND_READINGS])
def test_the_plan_is_recovered(quirk, tmp_path):
    simulated, tidy = machine(quirk), machine()
    assert simulated.sacct() != tidy.sacct() or not pl.concat(simulated.frames()).equals(pl.concat(tidy.frames()))
    assert_recovers(gt.characterize(stored(simulated, tmp_path)), simulated.truth())


def assert_recovers(table, truth):
    both = table.join(truth, on=["job_id", "attempt"], suffix="_planted")
    assert both.height == table.height == truth.height
    for name in {*EXACT, *TOLERANCES} & {*truth.columns}:
        found, planted = both.select(name, f"{name}_planted").drop_nulls(f"{name}_planted")
        assert found.to_list() == pytest.approx(planted.to_list(), abs=TOLERANCES.get(name, 0)), name
    assert table["coverage"].min() > 0.85


def test_a_clock_step_adds_no_energy(tmp_path):
    simulated = machine("clock_step")
    assert_recovers(table := gt.characterize(stored(simulated, tmp_path / "stepped")), simulated.truth())
    tidy = gt.characterize(stored(machine(), tmp_path / "tidy"))
    assert not all_samples(gt.Store(tmp_path / "stepped/store")).equals(all_samples(gt.Store(tmp_path / "tidy/store")))
    assert (table["energy_j"] <= tidy["energy_j"] * (1 + 1e-9)).all()


def test_swapped_cards(tmp_path):
    simulated = machine("swapped_cards")
    store = stored(simulated, tmp_path)
    assert_recovers(table := gt.characterize(store), simulated.truth())
    assert table["hbm_capacity_mib"].drop_nulls().unique(maintain_order=True).to_list() == [40960, 81920]
    assert_frame_equal(all_samples(gt.ingest(simulated.frames(), tmp_path / "direct")), all_samples(store))


def test_a_returning_label_has_the_time_of_its_attempts():
    simulated = machine("returning_label")
    attempts = simulated.truth().filter(pl.col("attempt").max().over("job_id") > 1)
    job = gt.classify(pl.concat(simulated.frames()), job=attempts["job_id"][0])
    assert job.gpu_hours == pytest.approx(attempts["gpu_hours"].sum(), abs=2 * 4 * 10 / 3600)
    assert job.duration_s < (job.end - job.start).total_seconds() - 120


def test_an_unknown_quirk_is_refused():
    with pytest.raises(gt.TelemetryError, match=r"no quirk 'spikes'.*\s.*power_spikes"):
        machine("spikes")
