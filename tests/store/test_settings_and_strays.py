"""Settings lie over one another, and no stray time sets a store's span."""

import pickle
from dataclasses import replace

import polars as pl
import pytest
from helpers import all_samples, at, run, write
from scenes import D, H, column, give, record, work

import gputelemetry as gt

SITE = ('tz = "Europe/Oslo"', "window_s = 180", "price_per_kwh = 0.2", "[findings]", 'exempt_users = ["ada"]')


@pytest.fixture
def store(tmp_path):
    site = write(tmp_path / "site.toml", *SITE)
    return give(tmp_path / "s", [work(0, 4 * H, util=0)], [record(1, 0, 2 * H), record(2, 2 * H, 4 * H)], site=site)


def test_one_new_setting_keeps_the_others(store, tmp_path):
    store.prune(before=at(2 * H))
    price = write(tmp_path / "price.toml", "price_per_kwh = 1", "[findings.bursty]", "enabled = false")
    for given in ({"site": price}, {"method": gt.Settings(price_per_kwh=1)}):
        study = gt.study(store, **given)
        assert study.jobs["findings"].to_list() == [[], []]
        assert study.capacity.select((pl.col("cost") / pl.col("kwh")).first()).item() == 1
    before = store.settings
    assert give(store.path, method="paper").settings == replace(
        gt.Store(store).settings, tz="Europe/Oslo", window_s=180
    )
    assert give(store.path, method="default").settings == before
    assert give(store.path, site=price).settings.findings == {"exempt_users": ["ada"], "bursty": {"enabled": False}}
    assert give(store.path, method=gt.Settings(window_s=60)).settings.tz == "Europe/Oslo"
    assert store.settings.window_s == 60


def test_settings_are_reset_only_when_asked(store, tmp_path):
    before, price = store.settings, write(tmp_path / "price.toml", "price_per_kwh = 0.2")
    assert "keeps its earlier window_s, findings, tz" in run("ingest", "--store", store.path, "--site", price).stderr
    assert give(store.path, site=write(tmp_path / "empty.toml")).settings == before
    run("ingest", "--store", store.path, "--site", price, "--reset-settings")
    assert store.settings == gt.Settings(price_per_kwh=0.2)
    assert give(store.path, method=pickle.loads(pickle.dumps(before))).settings == before
    assert give(store.path, method=gt.Settings()).settings == gt.Settings()


def test_a_wrong_zone_is_refused_before_it_is_kept(store):
    with pytest.raises(gt.TelemetryError, match="no time zone"):
        give(store.path, method=gt.Settings(tz="Oslo"))
    assert store.settings.tz == "Europe/Oslo"


def test_samples_in_the_future_or_without_clock_times_stay_out(store, tmp_path):
    before = all_samples(store)
    assert give(store.path, [work(36_000 * H * 10, 36_000 * H * 10 + 60)]).summary.rows_set_aside == {
        "their time is over a day in the future": 2
    }
    dateless = write(tmp_path / "e.csv", "elapsed,node,gpu,gpu_util [%]", "0,n1,0,90", "1,n1,0,90")
    assert gt.ingest(dateless, store).summary.rows_set_aside == {"they have no clock times": 2}
    assert all_samples(store).equals(before)
    assert run("ingest", dateless, "--store", tmp_path / "new").returncode == 2
    assert not (tmp_path / "new").exists()


def test_records_in_the_future(store):
    summary = give(store.path, records=[record(3, 3 * H, 10**9), record(4, 10**9, 10**9 + H)]).summary
    assert summary.records_set_aside == {"it starts over a day in the future": 1}
    assert "the end is over a day in the future" in summary.notes[0]
    assert column(store, "end") == {"1": at(2 * H), "2": at(4 * H), "3": at(4 * H)}


@pytest.mark.parametrize(
    ("samples", "records"),
    [
        ([work(200 * D, 200 * D + 60)], []),
        ([work(-9000 * D, -9000 * D + 60)], []),
        ([], [record(3, -9000 * D, -9000 * D + H)]),
        ([], [record(3, 20 * D, 20 * D + H)]),
        ([], [record(3, 4 * H, 300 * D)]),
    ],
)
def test_no_stray_time_sets_the_span_of_a_report(samples, records, store, tmp_path):
    study = gt.study(give(store.path, samples, records))
    assert study.capacity["part", "gpu_hours"].row(0) == ("installed", 8)
    assert (study.daily.height, study.jobs.height) == (1, 2)
    study.save(tmp_path / "report.json")
    assert "only that time is counted" in (tmp_path / "report.json").read_text()
    if samples:
        assert gt.study(store, month="2026-01").capacity["gpu_hours"][0] == 8
