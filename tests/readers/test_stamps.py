"""Times as `date` prints them: in a column, on lines between sweeps, or in front of each line."""

import pytest
from helpers import at, write

import gputelemetry as gt
from gputelemetry.files import source

DATES = {
    "ctime": "%a %b %e %H:%M:%S %Y",
    "date": "%a %b %e %H:%M:%S UTC %Y",
    "date, with letters": "%a %b %e %H:%M:%S WET %Y",
    "date, with digits": "%a %b %e %H:%M:%S +00 %Y",
    "American": "%a %b %e %I:%M:%S %p UTC %Y",
    "older American": "%a %d %b %Y %I:%M:%S %p WET",
    "British": "%a %e %b %H:%M:%S GMT %Y",
    "date -R": "%a, %d %b %Y %H:%M:%S +0000",
    "date -Is": "%Y-%m-%dT%H:%M:%S+00:00",
}
# Each tool's header, and its rows of a GPU at 100 W and one at 200 W.
TOOLS = {
    "query": (["index, power.draw [W]"], ["0, 100 W", "1, 200 W"]),
    "query without an index": (["utilization.gpu [%], power.draw [W]"], ["5 %, 100 W", "5 %, 200 W"]),
    "dmon": (["# gpu    pwr  gtemp", "# Idx      W      C"], ["    0    100     50 ", "    1    200     50 "]),
    "dcgmi": (["#Entity   POWER", "ID         W"], ["GPU 0     100.000  ", "GPU 1     200.000  "]),
    "rocm-smi": (["device,Average Graphics Package Power (W)"], ["card0,100.0", "card1,200.0", ""]),
}
SECONDS = (0, 60, 120, 190)
EXPECTED = [(at(second), watts) for watts in (100, 200) for second in SECONDS]


def read(tmp_path, lines, **options):
    return gt.read(write(tmp_path / "log", *lines), tz="Europe/Lisbon", **options).select("time", "power_w").rows()


def between(tool, form):
    header, rows = TOOLS[tool]
    return [line for second in SECONDS for line in (at(second).strftime(form), *header, *rows)]


@pytest.mark.parametrize("form", DATES)
def test_a_date_in_a_column_or_on_a_line(form, tmp_path):
    rows = [f"{time.strftime(DATES[form])};{watts // 200};{watts}" for time, watts in EXPECTED]
    assert read(tmp_path, ["time;gpu;power_w", *rows]) == read(tmp_path, between("query", DATES[form])) == EXPECTED


@pytest.mark.parametrize("tool", TOOLS)
def test_each_tool_with_dates_between_sweeps_or_in_front(tool, tmp_path):
    header, rows = TOOLS[tool]
    lines = [(0, line) for line in header] + [(second, row) for second in SECONDS for row in rows]
    in_front = [f"{at(second):%Y-%m-%dT%H:%M:%SZ} {line}" for second, line in lines]
    assert read(tmp_path, between(tool, "=== %a %b %e %T %Y ===")) == read(tmp_path, in_front) == EXPECTED


def test_stamps_go_on_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 50)
    assert read(tmp_path, between("query", DATES["date"])) == EXPECTED


def test_a_date_in_front_of_only_a_sweeps_first_row(tmp_path):
    lines = [line for second in SECONDS for line in (f"{at(second).timestamp():.0f}, 5, 100", "5, 200")]
    assert read(tmp_path, lines, columns="utilization.gpu,power.draw") == EXPECTED


def test_ts_prints_no_year_so_only_its_times_of_day_count(tmp_path):
    log = write(tmp_path / "log", "Dec 31 23:59:50 power.draw [W]", "Dec 31 23:59:50 7 W", "Jan 01 00:00:00 7 W")
    job = gt.classify(log)
    assert (job.energy_j, job.start) == (70, None)


def test_one_date_starts_a_run_of_sweeps(tmp_path):
    with pytest.warns(gt.TelemetryWarning, match="taken to be 1 s apart"):
        rows = read(tmp_path, [at(7).ctime(), "index, power.draw [W]", "0, 1 W", "0, 2 W", "0, 3 W"])
    assert rows == [(at(7), 1), (at(8), 2), (at(9), 3)]


def test_two_sweeps_in_a_second_are_not_two_gpus(tmp_path):
    lines = [line for half in range(12) for line in (at(half // 2).ctime(), "name, power.draw [W]", "T4, 7 W")]
    assert read(tmp_path, lines) == [(at(half / 2), 7) for half in range(12)]


def test_a_first_column_of_times_is_no_prefix(tmp_path):
    log = write(tmp_path / "log", "Zeit,gpu,power_w", "2026-01-01 00:00:00,3,100", "2026-01-01 00:00:01,3,200")
    assert gt.read(log).select("gpu", "power_w").rows() == [(3, 100), (3, 200)]


def test_letters_tell_a_repeated_hour_apart(tmp_path):
    log = write(tmp_path / "log", "time,power_w", "Sun Oct 25 02:59:55 CEST 2026,9", "Sun Oct 25 02:00:05 CET 2026,9")
    assert gt.classify(log, tz="Europe/Oslo").energy_j == 90


def test_a_lone_trace_within_one_day_needs_no_date(tmp_path):
    rows = [f"04-03-2026,10:00:0{second},100" for second in range(4)]
    log = write(tmp_path / "log", "Date,Time,power_w", *rows)
    with pytest.warns(gt.TelemetryWarning, match="only the times of day"):
        job = gt.classify(log)
    assert (job.energy_j, job.start) == (300, None)
    longer = write(tmp_path / "longer", "Date,Time,power_w", *rows, "05-03-2026,10:00:00,100")
    for needs_the_date in (lambda: gt.classify(longer), lambda: gt.ingest(log, tmp_path / "store", tz="UTC")):
        with pytest.raises(gt.TelemetryError, match="day or the month first"):
            needs_the_date()
