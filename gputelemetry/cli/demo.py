"""Every step from dumps to a report, on simulated data, each with its command."""

import shlex
import shutil
import warnings
from pathlib import Path

import polars as pl

import gputelemetry as gt
from gputelemetry.cli import tell
from gputelemetry.report.export import write_table
from gputelemetry.report.terminal import print_overview
from gputelemetry.simulate import Machine

_NODES, _HOURS = 24, 48


def run_demo(folder: Path) -> None:
    dumps, records, store, output = (folder / name for name in ("ldms", "sacct.txt", "store", "jobs.csv"))
    tell("Everything below is simulated data.")
    _show_command("simulate", folder, "--nodes", _NODES, "--hours", _HOURS)
    machine = Machine(nodes=_NODES, hours=_HOURS)
    machine.write(folder)
    if (store / "manifest.json").exists():  # left by an earlier demo: `write` accepts no other folder
        shutil.rmtree(store)

    with warnings.catch_warnings(action="ignore", category=gt.TelemetryWarning):
        _show_command("ingest", dumps, "--jobs", records, "--store", store)
        tell(gt.ingest(dumps, store, jobs=records).summary)

    _show_command("characterize", store, "-o", output)
    table = gt.characterize(store)
    write_table(table, output)
    print_overview(table)
    compared = table.join(machine.truth(), on=["job_id", "attempt"], suffix="_planted")
    agreeing = (compared["bound"] == compared["bound_planted"]).sum()
    print(f"\nThe class is the one that the simulator planted for {agreeing} of {table.height} jobs.", flush=True)

    uneven = table.filter(pl.col("findings").list.contains("imbalanced"), pl.col("job_id").is_unique())
    job_id = uneven.sort("hours_imbalance")["job_id"][-1]
    _show_command("classify", store, "--job", job_id, "--html", folder / "job.html")
    profile = gt.classify(store, job=job_id)
    profile.save(folder / "job.html")
    print(profile, flush=True)

    _show_command("report", output, "-o", folder / "report.html")
    study = gt.study(table)
    study.save(folder / "report.html")
    print(study, flush=True)
    tell(f"\nOpen {folder / 'report.html'} in a browser.")


def _show_command(*words: object) -> None:
    tell(f"\n$ gputelemetry {shlex.join(map(str, words))}")
