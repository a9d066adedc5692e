"""The command about the GPUs' health."""

import sys
from typing import Annotated

from typer import Option, Typer

from gputelemetry.cli import tell
from gputelemetry.cli.options import Output, StorePath

app = Typer()


@app.command()
def gpus(
    store: StorePath,
    since: Annotated[str | None, Option(metavar="TIME", help="Look at the hours from then on.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Look at the hours up to then.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON list of rows.")] = False,
    output: Output = None,
) -> None:
    """Find sick GPUs: a row for each GPU, the most suspect first."""
    from gputelemetry.api.gpu_health import gpu_health
    from gputelemetry.core.tally import counted
    from gputelemetry.report import export
    from gputelemetry.report.gpus import health_as_text

    if output:
        export.check_destination(output)
    health = gpu_health(store, since=since, until=until)
    if output:
        export.write_table(health, output)
        tell(f"{counted(health.height, 'GPU')} written to {output}")
    if as_json:
        sys.stdout.write(export.as_json(health))
    elif not output:
        print(health_as_text(health))
