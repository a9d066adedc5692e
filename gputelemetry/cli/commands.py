"""The commands."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import gputelemetry as gt
from gputelemetry.cli import USER_ERROR, collect, tell, training
from gputelemetry.cli.options import (
    JobColumns,
    JobFiles,
    Output,
    PeriodFlags,
    ReadFlags,
    Scheduler,
    ServerFlags,
    SettingsFlags,
    dask_client,
    source_of,
    with_option_groups,
)
from gputelemetry.core.arguments import checked_path

app = Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.add_typer(collect.app)
app.add_typer(training.app, name="training")

StorePath = Annotated[Path, Argument(metavar="STORE", parser=checked_path, help="The store's folder.")]
Html = Annotated[Path | None, Option("--html", metavar="FILE", help="Also write a page with plots.")]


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
@with_option_groups
def classify(
    *,
    paths: Annotated[
        list[Path] | None, Argument(metavar="FILE...", parser=checked_path, help="One job's files, or a store.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the row as JSON; with --by, a list.")] = False,
    html: Html = None,
    job: Annotated[str | None, Option(metavar="ID", help="Which job, if there are several.")] = None,
    attempt: Annotated[int | None, Option(metavar="N", help="Which run of a requeued job.")] = None,
    jobs: JobFiles = None,
    job_columns: JobColumns = None,
    start: Annotated[
        str | None, Option("--from", metavar="TIME", help="From 60s into the job, say, or a date.")
    ] = None,
    end: Annotated[str | None, Option("--to", metavar="TIME", help="Up to that long into the job, or a date.")] = None,
    only_gpus: Annotated[str | None, Option(metavar="LIST", help="Only these: 0,2 or 4-7, or node:index.")] = None,
    by: Annotated[
        list[str] | None,
        Option(metavar="WHAT", help="Print a table by gpu, node, phase or a duration such as 30s. Can be repeated."),
    ] = None,
    server: ServerFlags,
    settings: SettingsFlags,
    reading: ReadFlags,
) -> None:
    """Say what one job did, what is wrong with it, and what to try."""
    from gputelemetry.report import export

    if not paths and not server.prometheus:
        raise gt.TelemetryError("there is nothing to classify.", "Give a job's files, a store, or --prometheus URL.")
    profile = gt.classify(
        source_of(paths, server, reading.tz),
        job=job,
        attempt=attempt,
        jobs=jobs or None,
        job_columns=job_columns,
        start=start,
        end=end,
        only_gpus=only_gpus,
        **vars(settings),
        **vars(reading),
    )
    parts = profile.by([key.strip().lower() for keys in by for key in keys.split(",")]) if by else None
    if html:
        profile.save(html)
    if parts is None:
        print(export.row_as_json(profile.to_frame()) if as_json else profile)
    elif as_json:
        sys.stdout.write(export.as_json(parts))
    else:
        from gputelemetry.report.parts import print_parts

        print_parts(parts)


@app.command()
@with_option_groups
def inspect(
    *,
    paths: Annotated[list[Path], Argument(metavar="FILE...", parser=checked_path, help="Files, folders or patterns.")],
    as_json: Annotated[bool, Option("--json", help="Print a JSON list, with an object for each file.")] = False,
    reading: ReadFlags,
    job_columns: JobColumns = None,
) -> None:
    """Say what a file holds, what of it is set aside, and which metrics it can give."""
    from gputelemetry.api.inspection import inspect_files
    from gputelemetry.readers.options import ReadOptions
    from gputelemetry.report import inspected

    found = inspect_files(paths, ReadOptions(**vars(reading)), job_columns)
    print(inspected.as_json(found) if as_json else "\n\n".join(map(inspected.as_text, found)))


@app.command()
@with_option_groups
def compare(
    *,
    runs: Annotated[
        list[Path],
        Argument(metavar="A B", parser=checked_path, help="Two traces or stores; or one store, with --job twice."),
    ],
    job: Annotated[list[str] | None, Option(metavar="ID", help="Which job of each. Give it twice.")] = None,
    attempt: Annotated[list[int] | None, Option(metavar="N", help="Which attempt of each. Give it twice.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print both jobs' rows as a JSON list.")] = False,
    html: Html = None,
    settings: SettingsFlags,
    reading: ReadFlags,
) -> None:
    """Show two runs side by side."""
    from gputelemetry.report import export

    choices: list[list[Any]] = [runs, job or [None], attempt or [None]]
    if max(map(len, choices)) != 2:
        raise gt.TelemetryError("compare takes two runs.", "Give two traces, or a store and --job twice.")
    a, b = (
        gt.classify(path, job=which, attempt=number, **vars(settings), **vars(reading))
        for path, which, number in ([given[at] for given in choices] for at in (0, -1))
    )
    comparison = gt.compare(a, b)
    if html:
        comparison.save(html)
    print(export.as_json(a.to_frame().vstack(b.to_frame())).rstrip() if as_json else comparison)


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
@with_option_groups
def report(
    *,
    source: Annotated[
        Path,
        Argument(metavar="STORE_OR_TABLE", parser=checked_path, help="A store, a folder of traces, or a job table."),
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Write .html, or the figures as .json.")],
    min_duration: Annotated[float, Option(metavar="S", help="Leave shorter jobs out of the analyses.")] = 180,
    anonymize: Annotated[bool, Option("--anonymize", help="Replace users, accounts and job names.")] = False,
    period: PeriodFlags,
    settings: SettingsFlags,
    reading: ReadFlags,
    scheduler: Scheduler = None,
) -> None:
    """Report where a machine's GPU-hours went, and whom to talk to."""
    from gputelemetry.core.settings import choose_settings, method_name
    from gputelemetry.report.export import check_destination

    check_destination(output, (".html", ".json"))
    table: Any = source
    if not source.is_file():
        with dask_client(scheduler) as client:
            table = gt.characterize(source, **vars(period), **vars(settings), **vars(reading), executor=client)
    elif period.since or period.until or settings != SettingsFlags():
        cure = "Give those to characterize, or report on the store."
        raise gt.TelemetryError("--since, --until, --method and --site cannot change a finished table.", cure, source)
    study = gt.study(table, min_duration=min_duration, anonymize=anonymize)
    study._method = None if source.is_file() else method_name(choose_settings(**vars(settings)))
    study.save(output)
    print(study)
    tell(f"The report is in {output}")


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
    """Simulate a small machine, ingest it, characterize its jobs and report."""
    from gputelemetry.cli.demo import run_demo

    run_demo(folder)
