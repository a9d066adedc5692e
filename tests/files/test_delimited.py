"""One search for the header serves samples, job records and training tables."""

import pytest
from helpers import T0, write

import gputelemetry as gt
from gputelemetry.training.step_log import read_steps

TABLES = {
    "samples": (gt.read, ["time", "gpu", "power_w"], [[T0, 0, 100], [T0 + 1, 0, 101]]),
    "jobs": (gt.read_jobs, ["job_id", "start", "end", "gpus"], [[7, T0, T0 + 9, 4], [8, T0, T0 + 9, 2]]),
    "steps": (read_steps, ["wait_s", "compute_s"], [[1, 2], [3, 4]]),
}
TITLES = [[], ["The power of each job id and user, with wait_s and compute_s", ""], ["user,u1", "batch,32"]]


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("separator", [";", "\t", "|", "  "])
@pytest.mark.parametrize("title", TITLES)
def test_titles_and_separators_change_nothing(kind, separator, title, tmp_path):
    read, names, rows = TABLES[kind]

    def lines(mark):
        return [mark.join(map(str, row)) for row in (names, *rows)]

    clean = read(write(tmp_path / "clean/t.csv", *lines(",")))
    assert clean.height == 2
    assert read(write(tmp_path / "t.csv", *title, *lines(separator))).equals(clean)


def test_a_line_of_only_separators_can_end_a_job_record(tmp_path):
    path = write(tmp_path / "t", "JobID|Start|End|NodeList|AllocTRES|JobName|", f"7|{T0}|{T0 + 9}|n1|gres/gpu=1|a", "|")
    assert gt.read_jobs(path)["name"].to_list() == ["a"]


@pytest.mark.parametrize("kind", TABLES)
def test_a_stray_quote_in_the_header_is_part_of_its_name(kind, tmp_path):
    read, names, rows = TABLES[kind]
    lines = [",".join(map(str, row)) for row in (['"note', *names], *(["x", *row] for row in rows))]
    assert read(write(tmp_path / "t.csv", *lines)).height == 2
