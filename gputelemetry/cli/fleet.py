"""The command that reports on a machine."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import gputelemetry as gt
from gputelemetry.cli import tell
from gputelemetry.cli.options import (
    PeriodFlags,
    ReadFlags,
    Scheduler,
    SettingsFlags,
    dask_client,
    with_option_groups,
)
from gputelemetry.core.arguments import checked_path

app = Typer()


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
