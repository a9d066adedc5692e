"""The command about the GPUs' health."""

import sys
from typing import Annotated

from typer import Option, Typer

import gputelemetry as gt
from gputelemetry.cli import tell
from gputelemetry.cli.options import Output, StorePath

app = Typer()


@app.command()
def gpus(
    store: StorePath,
    since: Annotated[
        str | None, Option(metavar="TIME", help="Look at the hours from then: a date, a time, yesterday or 7d.")
    ] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Look at the hours up to then.")] = None,
    month: Annotated[str | None, Option(metavar="YYYY-MM", help="Or at a whole month; also last, or this.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON list of rows.")] = False,
    output: Output = None,
) -> None:
    """Find sick GPUs: a row for each GPU, the most suspect first."""
    from gputelemetry.core.tally import counted
    from gputelemetry.report import export
    from gputelemetry.report.gpus import health_as_text

    if output:
        export.check_destination(output)
    health = gt.gpu_health(store, since=since, until=until, month=month)
    if output:
        export.write_table(health, output)
        tell(f"{counted(health.height, 'GPU')} written to {output}")
    if as_json:
        sys.stdout.write(export.as_json(health))
    elif not output:
        print(health_as_text(health))
