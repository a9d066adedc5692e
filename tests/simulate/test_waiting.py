"""Spinning, hangs and missing counters look in the samples as they do on real machines, and agree with the truth."""

import polars as pl
import pytest
from helpers import write

import gputelemetry as gt
from gputelemetry.core.schema import PIPES
from gputelemetry.simulate import Machine

col = pl.col
RUN = ["job_id", "attempt"]
LINKS = ("nvlink_tx_bytes_s", "nvlink_rx_bytes_s", "pcie_tx_bytes_s", "pcie_rx_bytes_s")
SPINS = (col("gpu_util") == 1) & (col("dram_active") == 0)


@pytest.fixture(scope="module")
def machine():
    return Machine(nodes=8, hours=100, job_hours=0.6, seed=2, trouble=10)


@pytest.fixture(scope="module")
def jobs(machine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("troubled")
    store = gt.ingest(machine.frames(), folder / "store", jobs=write(folder / "sacct.txt", machine.sacct()))
    return gt.characterize(store).join(machine.truth().join(machine.diagnosis_truth(), on=RUN), on=RUN, suffix="_true")


@pytest.fixture(scope="module")
def samples(machine, jobs):
    """Give the samples beside the truth of their jobs, without the jobs that ran more than once."""
    records = pl.read_csv(machine.sacct().encode(), separator="|", infer_schema=False).drop_nulls("User")
    labels = records.unique("JobID", keep="none").select(job_id="JobID", label="JobIDRaw")
    truth = jobs.select("job_id", "counters", "wait", "waited_for", "waiting_share", "findings_true")
    rows = gt.read(machine.frames()).with_columns(label=col("job_id").cast(pl.String)).drop("job_id")
    rows = rows.join(labels.join(truth, on="job_id"), on="label")
    return rows.with_columns(is_waited_for=pl.format("{}:{}", "node", "gpu") == col("waited_for"))


@pytest.mark.parametrize(("cause", "least", "most"), [("checkpoint", 0.035, 0.045), ("straggler", 0.7, 1)])
def test_all_but_one_gpu_spin_at_a_quarter_of_their_power(samples, cause, least, most):
    rows = samples.filter(wait=cause, counters="all")
    spinning = rows.filter(SPINS)
    assert spinning["job_id"].n_unique() >= 3 and not spinning["is_waited_for"].any()
    assert spinning.select(pl.max_horizontal(PIPES).max()).item() == 0
    assert (
        spinning["sm_active"].is_between(0.01, 0.1).all()
        and spinning.select(pl.max_horizontal(LINKS).max()).item() < 1e6
    )

    by_job = rows.filter(~col("is_waited_for"), col("gpu_util") > 0).group_by("job_id")
    by_job = by_job.agg(
        power=col("power_w").filter(SPINS).mean() / col("power_w").filter(~SPINS).mean(),
        error=SPINS.mean() - pl.first("waiting_share"),
    )
    assert by_job["power"].is_between(0.24, 0.3).all() and by_job["error"].abs().max() < 0.03

    meanwhile = rows.filter("is_waited_for").join(spinning, on=["job_id", "time"], how="semi")
    assert meanwhile.height > 100 and meanwhile["gpu_util"].is_between(least, most).all()


def test_the_truth_counts_spinning_as_activity_at_little_power(jobs):
    waiting = jobs.drop_nulls("wait")
    tolerances = {
        "activity_mean": 0.01,
        "spatial_imbalance": 0.04,
        "temporal_imbalance": 0.04,
        "energy_wh_per_gpu_hour": 5,
    }
    for name, tolerance in tolerances.items():
        errors = (waiting[name] - waiting[f"{name}_true"]).drop_nulls()
        assert errors.len() >= 10 and errors.abs().max() < tolerance, name
    assert not waiting["findings"].list.contains("energy_mismatch").any()


def test_the_links_of_a_hung_job_are_quiet(samples):
    rows = samples.filter(col("findings_true").list.contains("probable_hang"))
    hung, working = (rows.filter(part).select(pl.max_horizontal(LINKS)).to_series() for part in (SPINS, ~SPINS))
    assert hung.len() > 100 and hung.max() < 1e6 < working.median()


def test_jobs_lack_just_the_counters_that_the_truth_says(samples):
    names = ("gpu_util", "sm_active", "dram_active", "fp32_active", "tensor_active", "pcie_rx_bytes_s", "power_w")
    seen = samples.group_by("counters").agg(col(names).is_not_null().any())
    assert {row["counters"]: {name for name in names if not row[name]} for row in seen.to_dicts()} == {
        "all": set(),
        "no_tensor_pipe": {"tensor_active"},
        "no_utilization": {"gpu_util"},
        "sm_active_only": {"gpu_util", "dram_active", "fp32_active", "tensor_active"},
        "utilization_and_power": set(names) - {"gpu_util", "power_w"},
    }


@pytest.mark.parametrize("options", [{}, {"trouble": 8, "faults": False}])
def test_it_takes_trouble_for_jobs_to_spin_or_lack_counters(options):
    planted = Machine(nodes=8, hours=100, job_hours=0.6, **options).diagnosis_truth()
    assert planted.select("counters", "wait").unique().rows() == [("all", None)]
