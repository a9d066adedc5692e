"""The docs' examples run, each page's in order, in a folder that has the simulated files that they name."""

import shutil
from contextlib import chdir

import matplotlib.pyplot as plt
import polars as pl
import pytest
from helpers import SAMPLE, run, write
from pages import USER_PAGES, blocks, commands

import gputelemetry as gt


def examples(page):
    runnable = (block for block in blocks(page) if not block.needs)
    shells = ("sh", "console")
    return [b for b in runnable if b.language in ("python", "toml") or (b.language in shells and commands(b.text))]


@pytest.fixture(scope="module")
def reader_files(tmp_path_factory):
    """The files that the examples take a reader to have."""
    folder = tmp_path_factory.mktemp("reader")
    gt.ingest(SAMPLE / "ldms", folder / "march", jobs=SAMPLE / "sacct.txt")
    job = pl.read_csv(SAMPLE / "one_job.csv").drop("job_id")
    for name in ("before", "after"):
        job.write_csv(folder / f"{name}.csv")
    for gpus in (1, 2, 4):
        job.filter(pl.col("gpu") < gpus, pl.col("time").rank("dense") <= 28 // gpus).write_csv(
            folder / f"run_{gpus}gpu.csv"
        )
    for index, name in enumerate("abc"):
        job.filter(gpu=index).write_csv(folder / f"{name}.csv")
    job.select(Zeit="time", Karte="gpu", Last=pl.col("gpu_util") * 100, Leistung=pl.col("power_w") * 1000).write_csv(
        folder / "log.csv"
    )
    (folder / "trace").mkdir()
    job.write_csv(folder / "trace/n1.csv")
    start = job["time"].str.to_datetime(time_zone="UTC").dt.epoch("s").min()
    steps = (f"{step // 20},{step % 20},{start + 4 * step},3,1,0,8,108" for step in range(60))
    write(folder / "steps.csv", "epoch,step,start_s,wait_s,compute_s,workers,cores,sms", *steps)
    write(folder / "profile.csv", "limit_w,time_s,power_w", "100,118,100", "150,66,147", "300,52,262")
    write(folder / "offered.csv", "limit_w", "125", "150", "200")
    write(folder / "runs.csv", "batch_size,peak_mib", "16,3350", "32,5010", "64,8420")
    write(folder / "pseudonyms.key", "a key for simulated data, and so no secret at all")
    return folder


# tests/cli/test_centre_page.py runs docs/centre.md in a shell.
@pytest.mark.parametrize("page", [page for page in USER_PAGES if examples(page) and page != "docs/centre.md"])
def test_a_pages_examples_run(page, reader_files, tmp_path):
    folder = shutil.copytree(reader_files, tmp_path / "clone")
    (folder / "data").symlink_to(SAMPLE.parent)
    names = {"gt": gt, "pl": pl, "training": gt.training, "store": gt.Store(folder / "march"), "loader": [1, 2, 3]}
    with chdir(folder):
        for block in examples(page):
            if block.language == "python":
                exec(compile(block.text, page, "exec"), names)
                plt.close("all")
            elif block.language == "toml":
                assert gt.classify(SAMPLE / "one_job.csv", site=write(folder / "site.toml", block.text)).gpus == 4
            else:
                check_commands(block)


def check_commands(block):
    """A block of `console` has one command, and under it all that the command prints."""
    for arguments in commands(block.text.partition("\n")[0] if block.language == "console" else block.text):
        result = run(*arguments)
        assert result.returncode == 0, (arguments, result.stderr)
        if block.language == "console":
            assert result.stdout == block.text.partition("\n")[2]


@pytest.mark.parametrize("page", USER_PAGES)
def test_every_block_names_its_language(page):
    """Otherwise it would escape the test above."""
    assert {block.language for block in blocks(page)} <= {"python", "sh", "console", "toml", "crontab", "text"}
