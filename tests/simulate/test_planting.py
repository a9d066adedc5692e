"""Sick GPUs and users who improve are planted as asked, and change nothing else."""

import polars as pl
import pytest

import gputelemetry as gt
from gputelemetry.simulate import Machine


def test_a_gross_gpu_holds_up_its_jobs():
    healthy, sick = (Machine(nodes=1, hours=2, faults=False, sick_gpus=kinds) for kinds in ([], ["gross"]))
    assert healthy.sacct() == sick.sacct() and healthy.gpu_truth().is_empty()
    working = gt.read(sick.frames()).filter(pl.col("gpu_util") > 0)
    gpus = working.group_by(gpu=pl.format("{}:{}", "node", "gpu")).agg(
        pl.col("sm_clock_mhz", "gpu_temp_c").median(), pl.mean("gpu_util")
    )
    gross, *others = gpus.sort("sm_clock_mhz").rows()
    assert gross[:3] == (sick.gpu_truth()["gpu"].item(), 705, 88)
    assert all(clock > 1350 and activity < 0.7 * gross[3] for _, clock, _, activity in others)


def test_only_the_named_user_improves():
    def jobs(**options):
        machine = Machine(nodes=8, hours=48, job_hours=0.5, faults=False, **options)
        records = pl.read_csv(machine.sacct().encode(), separator="|").drop_nulls("User")
        return machine.truth().with_columns(user=records["User"], is_late=records["Start"] >= 1_772_323_200 + 86_400)

    plain, advised = jobs(), jobs(improvements={"user000": 24})
    assert plain.filter(pl.col("user") != "user000").equals(advised.filter(pl.col("user") != "user000"))
    before, after = (
        advised.filter(user="user000").group_by("is_late").agg(pl.median("activity_mean")).sort("is_late").rows()
    )
    assert before[1] < 0.4 < 0.7 < after[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sick_gpus": ["hot"]}, "no sickness 'hot'"),
        ({"sick_gpus": ["gross"] * 3}, "too many"),
        ({"improvements": {"ada": 1}}, "'ada' has no job"),
        ({"job_hours": 0}, "job_hours is 0"),
    ],
)
def test_what_cannot_be_planted_is_refused(options, message):
    with pytest.raises(gt.TelemetryError, match=message):
        Machine(nodes=2, hours=1, **options)
