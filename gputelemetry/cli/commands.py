"""The program, put together from the modules of commands. `--help` lists them in this order."""

from typing import Annotated

from typer import Exit, Option, Typer

import gputelemetry as gt
from gputelemetry.cli import collect, fleet, job, simulated, store, training, what_if

app = Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for module in (job, what_if, store, fleet, collect):
    app.add_typer(module.app)
app.add_typer(training.app, name="training")
app.add_typer(simulated.app)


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
