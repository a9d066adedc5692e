"""The commands."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import gputelemetry as gt
from gputelemetry.cli import USER_ERROR, tell
from gputelemetry.cli.options import (
    Columns,
    Gpus,
    Interval,
    JobFiles,
    Method,
    Output,
    Scheduler,
    Site,
    Zone,
    dask_client,
)

app = Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

StorePath = Annotated[Path, Argument(metavar="STORE", help="The store's folder.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gputelemetry {gt.__version__}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """What GPU jobs really did, from per-GPU counter dumps. Start with: gputelemetry demo"""


@app.command()
def classify(
    paths: Annotated[list[Path], Argument(metavar="FILE...", help="One job's files, or a store.")],
    as_json: Annotated[bool, Option("--json", help="Print the job's row as one JSON object.")] = False,
    job: Annotated[str | None, Option(metavar="ID", help="Which job, if there are several.")] = None,
    attempt: Annotated[int | None, Option(metavar="N", help="Which run of a requeued job.")] = None,
    jobs: JobFiles = None,
    method: Method = "default",
    site: Site = None,
    tz: Zone = None,
    interval: Interval = None,
    gpus: Gpus = None,
    columns: Columns = None,
) -> None:
    """Say what one job did: its class, balance, memory and energy."""
    from gputelemetry.report.export import row_as_json

    profile = gt.classify(
        paths[0] if len(paths) == 1 else paths,
        job=job,
        attempt=attempt,
        jobs=jobs or None,
        method=method,
        site=site,
        tz=tz,
        interval=interval,
        gpus=gpus,
        columns=columns,
    )
    print(row_as_json(profile.to_frame()) if as_json else profile)


@app.command()
def ingest(
    store: Annotated[Path, Option(metavar="DIR", help="The store to make or add to.")],
    paths: Annotated[list[Path] | None, Argument(metavar="PATH...", help="Files, folders or patterns.")] = None,
    jobs: JobFiles = None,
    tz: Zone = None,
    interval: Interval = None,
    gpus: Gpus = None,
    columns: Columns = None,
    wait: Annotated[float, Option(metavar="S", help="Seconds to wait for another writer.")] = 0,
    scheduler: Scheduler = None,
) -> None:
    """Add dumps and job records to a Parquet store."""
    # The summary says all that the warnings would.
    with (
        dask_client(scheduler) as client,
        warnings.catch_warnings(action="ignore", category=gt.TelemetryWarning),
    ):
        result = gt.ingest(
            paths or [],
            store,
            jobs=jobs or None,
            tz=tz,
            interval=interval,
            gpus=gpus,
            columns=columns,
            wait=wait,
            executor=client,
        )
    for note in result.summary.notes if result.summary else []:
        tell(f"note: {note}")
    tell(result.summary)


@app.command()
def characterize(
    source: Annotated[Path, Argument(metavar="STORE_OR_FOLDER", help="A store, or a folder with a trace per job.")],
    output: Output = None,
    since: Annotated[str | None, Option(metavar="TIME", help="Leave out jobs that had ended by then.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Leave out jobs that start from then on.")] = None,
    method: Method = "default",
    site: Site = None,
    tz: Zone = None,
    interval: Interval = None,
    gpus: Gpus = None,
    columns: Columns = None,
    scheduler: Scheduler = None,
) -> None:
    """Make the job table, a row per job. Without -o, print an overview."""
    from gputelemetry.report.export import check_destination, write_table
    from gputelemetry.report.terminal import print_overview
    from gputelemetry.tally import counted

    if output:
        check_destination(output)
    with dask_client(scheduler) as client:
        table = gt.characterize(
            source,
            since=since,
            until=until,
            method=method,
            site=site,
            tz=tz,
            interval=interval,
            gpus=gpus,
            columns=columns,
            executor=client,
        )
    if output:
        write_table(table, output)
        tell(f"{counted(table.height, 'job')} written to {output}")
    else:
        print_overview(table)
        tell("\nFor every job and column, add -o jobs.parquet, .csv or .json.")


@app.command()
def sql(
    store: StorePath,
    query: Annotated[str, Argument(metavar="QUERY", help="DuckDB SQL over the tables samples and jobs.")],
    output: Output = None,
) -> None:
    """Query a store. Prints a table on a terminal, and CSV into a pipe."""
    from gputelemetry.report.export import as_csv, check_destination, write_table
    from gputelemetry.report.terminal import print_table

    if output:
        check_destination(output)
    result = gt.Store(store).sql(query)
    if output:
        write_table(result, output)
    elif not sys.stdout.isatty():
        sys.stdout.write(as_csv(result))
    else:
        print_table(result.head(1000))
        if result.height > 1000:
            tell(f"The first 1,000 of {result.height:,} rows. For all of them, add -o FILE or a pipe.")


@app.command()
def verify(
    store: StorePath,
    drop_damaged: Annotated[bool, Option("--drop-damaged", help="Remove damaged files from the store.")] = False,
) -> None:
    """Check every file of a store against its checksums."""
    from gputelemetry.report.text import printable

    damage = gt.Store(store).verify(drop_damaged=drop_damaged)
    for description in damage:
        print(printable(description))
    if not damage:
        tell("The store is whole.")
    elif drop_damaged:
        tell("These were dropped. Ingest the dumps and job records again to fill the holes.")
    else:
        tell("Restore these from a backup, or run this again with --drop-damaged.")
        raise Exit(USER_ERROR)


@app.command()
def simulate(
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    nodes: Annotated[int, Option(metavar="N", help="Nodes, of four GPUs each.")] = 16,
    hours: Annotated[float, Option(metavar="H", help="How long the machine runs.")] = 4,
    seed: Annotated[int, Option(metavar="S", help="The same seed gives the same files.")] = 0,
) -> None:
    """Write a simulated machine's LDMS dumps, sacct records and truth."""
    from gputelemetry.simulate import Machine

    machine = Machine(nodes=nodes, hours=hours, seed=seed)
    machine.write(folder)
    tell(f"Simulated {nodes:,} nodes for {hours:g} h. Next:")
    tell(f"  gputelemetry ingest {folder / 'ldms'} --jobs {folder / 'sacct.txt'} --store STORE")


@app.command()
def demo(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to put the files.")] = Path("gputelemetry-demo"),
) -> None:
    """Simulate a small machine, ingest it and characterize its jobs."""
    from gputelemetry.cli.demo import run_demo

    run_demo(folder)
