"""How many GPUs to ask for."""

import json
import warnings

import polars as pl
import pytest
from helpers import REAL, needs_real, node, run, sacct, together, write
from matplotlib.figure import Figure
from pytest import approx

import gputelemetry as gt
from gputelemetry.report import what_if
from gputelemetry.report.export import write_table

SECONDS = {1: 600, 2: 400, 4: 300}


def trace(gpus, name="n1"):
    return node(name, gpus, count=SECONDS[gpus] // 10, gpu_util=0.9, power_w=100)


def notes_on(**columns):
    with warnings.catch_warnings(record=True, action="always") as caught:
        gt.scaling({"gpus": list(SECONDS), "duration_s": list(SECONDS.values())} | columns)
    return [str(note.message) for note in caught]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for gpus in SECONDS:
        trace(gpus).write_csv(folder / f"on_{gpus}.csv")
    return folder


@pytest.fixture(scope="module")
def jobs(folder):
    return gt.characterize(folder)


def test_speedup_and_efficiency_count_from_the_fewest_gpus(jobs):
    table = gt.scaling(jobs.reverse())
    assert table.select("gpus", "duration_s", "speedup", "efficiency", "energy_j", "recommended").rows() == [
        (1, 600, 1, 1, 59_000, False),
        (2, 400, 1.5, 0.75, 78_000, True),
        (4, 300, 2, 0.5, 116_000, False),
    ]
    assert gt.scaling(jobs.filter(pl.col("gpus") > 1))["efficiency"].to_list() == approx([1, 2 / 3])


def test_the_largest_efficient_count_is_recommended_even_past_a_dip():
    runs = {"gpus": [1, 2, 3, 8], "duration_s": [2.1, 2, 1, 0.9]}
    best = [gt.scaling(runs, min_efficiency=least).filter("recommended")["gpus"].item() for least in (0, 0.7, 0.71, 1)]
    assert best == [8, 3, 1, 1]


def test_every_form_of_runs_gives_the_same_table(folder, jobs, tmp_path):
    profiles = [gt.classify(trace(gpus)) for gpus in SECONDS]
    labelled = together(*(trace(gpus, f"n{gpus}").with_columns(job_id=gpus) for gpus in SECONDS))
    forms = [folder, [folder / "on_4.csv", trace(1), profiles[1]], labelled, jobs.to_pandas(), jobs.to_dicts()]
    write_table(jobs, tmp_path / "jobs.csv")
    for runs in [*forms, tmp_path / "jobs.csv"]:
        assert gt.scaling(runs).equals(gt.scaling(jobs))


def test_timings_as_a_person_types_them(tmp_path):
    typed = write(tmp_path / "timings.csv", "My runs", "", "GPUs; Duration (s);Note", "2;400,5;", ";;", "1; 801 ;first")
    assert gt.scaling(typed).select("gpus", "speedup").rows() == [(1, 1), (2, 2)]
    with pytest.raises(gt.TelemetryError, match=r"timings.csv:3: this line does not fit"):
        gt.scaling(write(typed, "gpus,duration_s", "1,800", "2,400,5"))


def test_jobs_are_chosen_from_a_store_or_a_table(jobs, tmp_path):
    records = sacct(tmp_path / "sacct", *((gpus, 0, seconds, f"n{gpus}", gpus) for gpus, seconds in SECONDS.items()))
    store = gt.ingest(together(*(trace(gpus, f"n{gpus}") for gpus in SECONDS)), tmp_path / "store", jobs=records)
    assert gt.scaling(store, job=[4, "1"]).equals(gt.scaling(jobs, job=["on_1", "on_4"]))
    with pytest.raises(gt.TelemetryError, match="no job 'on_3'"):
        gt.scaling(jobs, job=["on_1", "on_3"])


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        ([], {}, "no run, which is too few"),
        (trace(1), {}, "only one run, which is too few"),
        (
            {"gpus": [1, 2, 2], "duration_s": [9, 5, 6], "job_id": list("abc")},
            {},
            "same GPU count, 2, such as 'b', 'c'",
        ),
        ({"gpus": [1, 2], "duration_s": [9, None]}, {}, "no GPU count or no duration"),
        ({"gpus": [0, 2], "duration_s": [9, 5]}, {}, "no GPU count or no duration"),
        ({"gpus": [1, 2], "duration_s": ["long", "short"]}, {}, "no GPU count or no duration"),
        (pl.DataFrame({"gpus": [[1], [2]], "duration_s": [9, 5]}), {}, "Give gpus and duration_s as numbers"),
        ({"gpus": [1, 2], "duration_s": [9, 5]}, {"min_efficiency": 70}, "from 0 to 1, such as 0.7"),
        ([object(), object()], {}, "cannot read"),
    ],
)
def test_bad_input_gets_a_clear_error(runs, options, message):
    with pytest.raises(gt.TelemetryError, match=message):
        gt.scaling(runs, **options)


def test_what_may_mislead_is_noted():
    assert notes_on(state="COMPLETED", gpu_model=["NVIDIA A100-SXM4-40GB", "A100 SXM4 40GB", None]) == []
    assert "Did that one finish?" in notes_on(duration_s=[12, 400, 300])[0]
    assert "no working time that could be told" in notes_on(working_s=[500, None, 200])[0]
    assert notes_on(unused_gpus=[0, 1, 3]) == ["the runs on 2, 4 GPUs left some of them unused."]
    assert "faster than the added GPUs explain" in notes_on(duration_s=[600, 400, 100])[0]
    assert "lower the energy" in notes_on(coverage=[1, 1, 0.5], energy_j=9)[0]
    assert "different GPUs ('A100', 'H100')" in notes_on(gpu_model=["a100", "a100", "h100"])[0]


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ("FAILED", "not having run to the end"),
        ("CANCELLED by 7", "not having run to the end"),
        ("TO", "not having run to the end"),
        ("RUNNING", "not having ended yet"),
        (None, "having ended too soon"),
    ],
)
def test_a_run_that_did_not_do_all_its_work_is_left_out_and_counted(state, cause):
    runs = {"gpus": [1, 2, 4, 4], "duration_s": [600, 400, 12, 300], "state": ["CD", "COMPLETED", state, None]}
    with pytest.warns(gt.TelemetryWarning, match=f"left out for {cause}.*: 1 run, on 4 GPUs"):
        table = gt.scaling(runs)
    assert table.select("duration_s", "recommended").rows() == [(600, False), (400, True), (300, False)]


@pytest.mark.parametrize("last", [",Total,1300", "Sum:,7,1300", ",,1300", ",7,1300.2", "average,2.3,433"])
def test_a_spreadsheets_total_is_left_out_and_counted(last, tmp_path):
    typed = write(tmp_path / "timings.csv", "run,gpus,duration_s", "a,1,600", "b,2,400", "c,4,300", last)
    with pytest.warns(gt.TelemetryWarning, match="left out as a total or a mean of the others: 1 row"):
        assert gt.scaling(typed)["gpus"].to_list() == [1, 2, 4]


def with_start_up(gpus, counter, idle, blip, busy):
    """A simulated run of 200 s of start-up with one blip, and then of work that scales perfectly."""
    return node(f"n{gpus}", gpus, **{counter: [idle] * 10 + [blip] + [idle] * 9 + [busy] * (40 // gpus)})


@pytest.mark.parametrize(
    "levels", [("gpu_util", 0, 0.1, 0.9), ("dram_active", 0, 0.03, 0.17), ("power_w", 60, 100, 300)]
)
def test_runs_are_judged_by_their_working_time_whatever_counter_shows_it(levels, tmp_path):
    for gpus in SECONDS:
        with_start_up(gpus, *levels).write_csv(tmp_path / f"on_{gpus}.csv")
    table = gt.scaling(tmp_path)
    assert table.select("working_s", "working_efficiency").rows() == [(400, 1), (200, 1), (100, 1)]
    assert (table["efficiency"].to_list(), table["recommended"][2]) == ([1, 0.75, 0.5], True)
    advice = " ".join(what_if.scaling_as_text(table, 0.7).split())
    assert advice.startswith("Ask for 4 GPUs") and "start-up counts too: then ask for 2." in advice
    drawn = {line.get_label(): list(line.get_ydata()) for line in gt.plot.scaling(table, ax=Figure().subplots()).lines}
    assert (drawn["working time"], drawn["whole run"]) == ([1, 2, 4], [1, 1.5, 2])


def test_a_job_table_tells_the_working_time_only_of_hours_that_were_observed():
    runs = {"gpus": [1, 2], "duration_s": 3600, "gpu_hours": [1, 2], "hours_startup": [0.25, 1], "hours_tail": [0, 0.2]}
    assert gt.scaling(runs | {"hours_unobserved": 0})["working_s"].to_list() == approx([2700, 1440])
    assert gt.scaling(runs | {"hours_unobserved": 0.5})["working_s"].to_list() == [None, None]


def test_too_few_samples_of_work_or_flat_power_tell_no_working_time():
    for counters in ({"gpu_util": [0] * 8 + [0.9] * 3}, {"power_w": [100] * 5 + [130] * 6}):
        assert gt.scaling([node("n1", gpus, **counters) for gpus in (1, 2)])["working_s"].is_null().all()


def test_the_command_advises_draws_and_says_what_it_assumes(folder, tmp_path):
    printed = run("scaling", *folder.iterdir(), "--plot", tmp_path / "scaling.svg").stdout
    assert printed.startswith("Ask for 2 GPUs") and "equal work" in printed
    assert "<svg" in (tmp_path / "scaling.svg").read_text()
    listed = run("scaling", folder, "--min-efficiency", 0.5, "--json")
    assert [row["recommended"] for row in json.loads(listed.stdout)] == [False, False, True]
    assert "equal work" in listed.stderr


def test_the_plot_sets_the_runs_against_the_ideal(jobs):
    ax = gt.plot.scaling(gt.scaling(jobs["gpus", "duration_s"]), ax=Figure().subplots())
    drawn = {line.get_label(): list(line.get_ydata()) for line in ax.lines}
    assert drawn == {"ideal": [1, 2, 4], "measured": [1, 1.5, 2], "recommended": [1.5]}
    with pytest.raises(gt.TelemetryError, match="not a table of speed-ups"):
        gt.plot.scaling(jobs)


@needs_real
def test_real_programs_that_scale_and_that_do_not():
    for program, gpus in {"lbm": 4, "miniweather": 1, "gpt2": 4, "resnet50": 4}.items():
        assert gt.scaling(REAL / f"runs-a100/{program}_*.csv").filter("recommended")["gpus"].item() == gpus
