"""The commands that keep a store, and make tables of it."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import gputelemetry as gt
from gputelemetry.cli import USER_ERROR, tell
from gputelemetry.cli.options import (
    JobColumns,
    JobFiles,
    Output,
    PeriodFlags,
    ReadFlags,
    Scheduler,
    ServerFlags,
    SettingsFlags,
    StorePath,
    dask_client,
    source_of,
    with_option_groups,
)
from gputelemetry.core.arguments import checked_path

app = Typer()


@app.command()
@with_option_groups
def ingest(
    *,
    store: Annotated[Path, Option(metavar="DIR", parser=checked_path, help="The store to make or add to.")],
    paths: Annotated[
        list[Path] | None, Argument(metavar="PATH...", parser=checked_path, help="Files, folders or patterns.")
    ] = None,
    jobs: JobFiles = None,
    job_columns: JobColumns = None,
    server: ServerFlags,
    reading: ReadFlags,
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
            source_of(paths, server, reading.tz),
            store,
            jobs=jobs or None,
            job_columns=job_columns,
            **vars(reading),
            wait=wait,
            executor=client,
        )
    for note in result.summary.notes if result.summary else []:
        tell(f"note: {note}")
    tell(result.summary)


@app.command()
@with_option_groups
def characterize(
    *,
    source: Annotated[
        Path,
        Argument(metavar="STORE_OR_FOLDER", parser=checked_path, help="A store, or a folder with a trace per job."),
    ],
    output: Output = None,
    period: PeriodFlags,
    settings: SettingsFlags,
    reading: ReadFlags,
    scheduler: Scheduler = None,
) -> None:
    """Make the job table, a row per job. Without -o, print an overview."""
    from gputelemetry.core.tally import counted
    from gputelemetry.report.export import check_destination, write_table
    from gputelemetry.report.terminal import print_overview

    if output:
        check_destination(output)
    with dask_client(scheduler) as client:
        table = gt.characterize(source, **vars(period), **vars(settings), **vars(reading), executor=client)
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
    from gputelemetry.core.text import printable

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
