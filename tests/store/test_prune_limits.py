"""A prune leaves alone the time that it could not sum up truthfully, and nothing else holds it up."""

import pytest
from helpers import all_samples, at, run
from scenes import D, H, column, give, record, work

import gputelemetry as gt


def test_time_without_records_is_kept_until_they_come(tmp_path):
    store = give(
        tmp_path / "s", [work(0, 2 * H), work(2 * H, 4 * H, util=0), work(4 * H, 5 * H)], [record(2, 4 * H, 5 * H)]
    )
    said = run("prune", store.path, "--before", at(4 * H))
    assert (said.returncode, said.stdout) == (0, "Nothing is pruned.\n")
    assert "from 2026-01-01 00:00 UTC on were kept" in said.stderr and "no job records were given" in said.stderr
    give(store.path, records=[record(1, 0, 2 * H)])
    assert store.prune(before=at(4 * H)).until == at(4 * H)
    assert column(store, "activity_mean") == {"1": 0.9, "2": 0.9}


def test_a_gap_between_two_exports_stops_it_there(tmp_path):
    store = give(tmp_path / "s", [work(0, 2 * H)], [record(1, 0, 2 * H)])
    give(store.path, [work(2 * H, 6 * H)], [record(3, 4 * H, 6 * H)])
    with pytest.warns(gt.TelemetryWarning, match="no job records"):
        assert store.prune(before=at(6 * H), dry_run=True).until == store.prune(before=at(6 * H)).until == at(2 * H)
    assert store.prune(before=at(6 * H), force=True).until == at(6 * H)


def test_a_missing_day_in_one_export_and_an_export_of_one_user_are_noticed(tmp_path):
    days = [work(n * D, n * D + H) for n in range(3)]
    store = give(tmp_path / "gap", days, [record(1, 0, H), record(3, 2 * D, 2 * D + H)])
    assert "2026-01-02 00:00" in store.prune(before=at(3 * D)).held_back
    nodes = [work(0, 2 * H, f"n{n}", step=600) for n in range(1, 8)]
    assert "sacct -a" in give(tmp_path / "one", nodes, [record(1, 0, 2 * H)]).prune(before=at(D)).held_back


def test_a_store_without_records_or_labels_is_kept(tmp_path):
    assert give(tmp_path / "s", [work(0, 2 * H)]).prune(before=at(H)).samples == 0


@pytest.mark.parametrize("has_labels", [True, False])
def test_records_that_are_an_hour_off_blame_nobody_and_can_be_corrected(has_labels, tmp_path):
    hours = [
        work(n * H, n * H + H, util=0.9 * (1 - n % 2), **{"job_id": (n // 2 + 1) * (1 - n % 2)} if has_labels else {})
        for n in range(8)
    ]
    store = give(tmp_path / "s", hours, [record(n + 1, (2 * n + 1) * H, (2 * n + 2) * H) for n in range(4)])
    assert "do not line up" in store.prune(before=at(8 * H)).held_back
    job, study = gt.classify(store, job=2), gt.study(store)
    assert (job.bound, job.findings, "line up" in str(job)) == ("unknown", [], True)
    assert "To try" not in study.save_tickets(tmp_path / "tickets")["ada"].read_text()
    study.save(tmp_path / "report.json")
    assert "line up" in (tmp_path / "report.json").read_text()

    give(store.path, records=[record(n + 1, 2 * n * H, (2 * n + 1) * H) for n in range(4)])
    assert store.prune(before=at(8 * H)).until == at(8 * H)
    assert set(column(store, "activity_mean").values()) == {0.9}


def test_a_job_without_an_end_is_pruned_as_far_as_it_is_known_to_have_run(tmp_path):
    store = give(tmp_path / "s", [work(0, 6 * H)], [record(1, 0, None, running_at=2 * H + 600)])
    removal = store.prune(before=at(5 * H))
    assert (removal.until, "job '1' has no end" in removal.held_back) == (at(2 * H), True)
    give(store.path, records=[record(1, 0, 3 * H)])
    assert (column(store, "gpu_hours"), column(store, "coverage")) == ({"1": 6}, {"1": 1})


@pytest.mark.parametrize(
    ("samples", "records"),
    [
        ([work(0, 6 * H), work(0, 6 * H, "n2")], [record(1, 0, 6 * H)]),
        ([work(0, 6 * H)], [record(1, 0, H), record(2, 5 * H, 6 * H)]),
        ([work(2 * H, 6 * H), work(0, 6 * H, "n2")], [record(1, 2 * H, 6 * H)]),
        ([work(0, 6 * H)], [record(1, 0, H), record(2, 2 * H, 8 * H)]),
        ([work(0, 6 * H, job_id=7)], []),
        ([work(0, 6 * H)], [record(1, 0, 6 * H, gpus=1), record(2, 0, 6 * H, gpus=1)]),
        ([work(0, 6 * H)], [record(1, 0, None), record(2, 3 * H, 6 * H)]),
        ([work(0, 6 * H)], [record(1, 0, 6 * H), record(2, 0, None, "unmonitored")]),
        ([work(0, 3 * H, util=0), work(3 * H, 6 * H)], [record(1, 3 * H, 6 * H)]),
    ],
    ids=[
        *("stray on another node", "stray between jobs", "stray from before the first job", "stray just before a job"),
        *("labels alone", "shared node", "lost end", "running elsewhere", "idle without records"),
    ],
)
def test_what_does_not_hold_it_up(samples, records, tmp_path):
    removal = give(tmp_path / "s", samples, records).prune(before=at(5 * H))
    assert (removal.until, removal.held_back) == (at(5 * H), None)


@pytest.mark.parametrize(("keep", "days_left"), [("6mo", 7), ("1y", 13), ("2 months", 3), ("45d", 2)])
def test_months_and_years(keep, days_left, tmp_path):
    starts = [-30 * n * D for n in range(15)]
    store = give(tmp_path / "s", [work(start, start + H, job_id=n + 1, step=600) for n, start in enumerate(starts)])
    store.prune(keep=keep)
    assert all_samples(store)["time"].dt.date().n_unique() == days_left


@pytest.mark.parametrize("days", [200, 3650])
def test_no_stray_time_moves_the_line(days, tmp_path):
    store = give(tmp_path / "s", [work(0, 4 * H), work(days * D, days * D + 60)], [record(1, 0, 4 * H)])
    assert store.prune(keep="30d").samples == 0
    assert store.prune(keep="1h").until == at(2 * H)


def test_a_time_without_an_offset_is_refused_where_the_site_has_a_zone(tmp_path):
    store = give(tmp_path / "s", [work(0, 12 * H, step=600)], method=gt.Settings(tz="America/Los_Angeles"))
    for command in (
        ["erase", "--since", "2026-01-01T01:00", "--until", at(2 * H)],
        ["prune", "--before", "2026-01-01T01:00"],
    ):
        said = run(*command, store.path)
        assert said.returncode == 2
        assert "2026-01-01T01:00:00Z for UTC, or 2026-01-01T01:00:00-08:00 for America/Los_Angeles" in said.stderr
    said = run("erase", store.path, "--since", "2026-01-01T01:00:00-08:00", "--until", "2026-01-01T10:00:00Z").stdout
    assert "12 samples" in said and "from 2026-01-01 09:00 to before 2026-01-01 10:00 UTC, on all nodes" in said
