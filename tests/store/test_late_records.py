"""Records that come or change after a prune give the hours of a fresh ingest, and never another job's sums."""

import polars as pl
import pytest
from helpers import assert_same_table, at, close_to
from scenes import D, H, column, give, hours_by_job, record, work

import gputelemetry as gt


@pytest.mark.parametrize("running_at", [None, 20 * H])
def test_a_job_that_runs_through_an_outage(running_at, tmp_path):
    first = [work(0, H, step=300), work(0, 20 * H, "n2", util=0, step=300)]
    later = [work(20 * H, 30 * H, step=300), work(20 * H, 30 * H, "n2", util=0, step=300)]
    store = give(tmp_path / "s", first, [record(1, 0, None, running_at=running_at)])
    assert store.prune(keep="4h", force=running_at is None).until == at(15 * H)
    give(store.path, later, [record(1, 0, 30 * H)])
    assert_same_table(
        gt.characterize(store), gt.characterize(give(tmp_path / "f", first + later, [record(1, 0, 30 * H)]))
    )
    assert column(store, "gpu_hours") == {"1": 60}


def test_a_pruned_job_that_grows_past_the_line_has_its_hours_and_its_unpruned_samples(tmp_path):
    store = give(tmp_path / "s", [work(0, 10 * H)], [record(1, 0, 1800)])
    store.prune(before=at(H), force=True)
    give(store.path, records=[record(1, 0, 10 * H)])
    assert gt.characterize(store).select("gpu_hours", "coverage", "activity_mean").row(0) == pytest.approx(
        (20, 0.9, 0.9)
    )
    assert hours_by_job(store) == {"1": 20}


@pytest.mark.parametrize("gpus_labelled", [2, 1])
def test_records_after_labels(gpus_labelled, tmp_path):
    """With one GPU of two, only the labels tell which GPU a job had, and the prune lets go of those."""
    samples = [
        work(n * D, n * D + 2 * H).with_columns(job_id=pl.when(pl.col("gpu") < gpus_labelled).then(n + 7).otherwise(0))
        for n in range(3)
    ]
    records = [record(n + 7, n * D - 2, n * D + 2 * H, gpus=gpus_labelled) for n in range(3)]
    store = give(tmp_path / "s", samples)
    store.prune(before=at(2 * D + H))
    give(store.path, records=records)
    fresh = give(tmp_path / "f", samples, records)
    for name in ("cluster", "user", "gpu_hours", "coverage", "activity_mean", "energy_j", "hours_busy", "bound"):
        assert column(store, name) == close_to(column(fresh, name), rel=1e-3)
    assert hours_by_job(store) == hours_by_job(fresh)
    for period in ({"until": at(H)}, {"since": at(H)}):
        assert gt.study(store, **period).headlines[:2] == gt.study(fresh, **period).headlines[:2]


def test_a_crossing_job_that_moves_to_another_node_has_none_of_the_old_nodes_sums(tmp_path):
    store = give(tmp_path / "s", [work(0, 4 * H, util=0), work(0, 4 * H, "n2")], [record(7, 0, 4 * H)])
    store.prune(before=at(3 * H))
    give(store.path, records=[record(7, 0, 4 * H, "n2")])
    row = gt.characterize(store).select("activity_mean", "coverage", "findings").row(0)
    assert row == (pytest.approx(0.9), 0.25, ["low_coverage"])
    assert hours_by_job(store, "busy_hours") == {"7": 7.2}


@pytest.mark.parametrize(
    "wrong", [record(1, 1800, 3 * H), record(1, 600, 2 * H, "n2"), record(1, 600, 1200), record(1, 600, 6 * H)]
)
def test_a_wrong_record_destroys_nothing(wrong, tmp_path):
    right = [record(1, 600, 2 * H), record(2, 0, 6 * H, "n3")]
    samples = [work(0, 6 * H, name, util) for name, util in (("n1", 0.9), ("n2", 0.3), ("n3", 0.5))]
    store = give(tmp_path / "s", samples, right)
    store.prune(before=at(6 * H))
    table, hours = gt.characterize(store), hours_by_job(store, "energy_j")

    give(store.path, records=[wrong])
    fresh = give(tmp_path / "f", samples, [wrong, right[1]])
    assert column(store, "gpu_hours") == column(fresh, "gpu_hours")
    assert column(store, "activity_mean") == {"2": 0.5, "1": None}
    assert "pruned" in column(store, "bound_reason")["1"]
    assert hours_by_job(store) == hours_by_job(fresh)
    assert sum(hours_by_job(store, "energy_j").values()) == pytest.approx(sum(hours.values()))
    assert gt.study(store).capacity["kwh"][0] == pytest.approx(gt.study(fresh).capacity["kwh"][0], rel=0.01)
    assert gt.gpu_health(store).height == 6

    give(store.path, records=right)
    assert_same_table(gt.characterize(store), table)
    assert hours_by_job(store, "energy_j") == hours


def test_a_late_job_takes_its_time_from_the_one_that_it_suspended(tmp_path):
    store = give(tmp_path / "s", [work(0, 6 * H)], [record(1, 0, 6 * H)])
    store.prune(before=at(4 * H))
    give(store.path, records=[record(2, H, 3 * H)])
    assert column(store, "gpu_hours") == hours_by_job(store) == {"1": 8, "2": 4}
    assert column(store, "coverage") == {"1": 0.5, "2": 0}


def test_each_row_knows_its_method_and_a_study_does_not_mix_them(tmp_path):
    store = give(tmp_path / "s", [work(0, 3 * H, fp64_active=0)], [record(n + 1, n * H, n * H + H) for n in range(3)])
    store.prune(before=at(2 * H))
    assert gt.study(store, method="paper").capacity.filter(part="allocated")["gpu_hours"].item() == 6
    give(store.path, method="paper")
    give(store.path, records=[record(1, 0, H, user="bo")])
    with pytest.warns(gt.TelemetryWarning, match="2 jobs had been measured by the method 'default'"):
        table = gt.characterize(store)
    assert table.select("method", "bound").rows() == [("default", "compute")] * 2 + [("paper", "memory")]
    study = gt.study(store)
    assert (study.jobs.height, study.kept["job_id"].to_list()) == (3, ["3"])
    assert study.filters["filter", "jobs"].row(0) == ("measured by another method", 2)
    assert "Method: paper" in study._repr_html_() and "Method: default" in gt.classify(store, job=1)._repr_html_()
    assert gt.study(table).kept["job_id"].to_list() == ["1", "2"]


def test_the_sums_of_a_running_job_are_never_of_two_methods(tmp_path):
    store = give(tmp_path / "s", [work(0, 2 * H)], [record(1, 0, None, running_at=2 * H)])
    store.prune(before=at(H))
    give(store.path, [work(2 * H, 4 * H)], method="paper")
    assert gt.characterize(store).select("method", "gpu_hours", "coverage").row(0) == ("paper", 8, 0.75)
    give(store.path, [work(4 * H, 5 * H)], method="default")
    assert gt.characterize(store).select("method", "gpu_hours", "coverage").row(0) == ("default", 10, 1)
