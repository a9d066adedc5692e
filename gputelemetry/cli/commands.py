"""The program, put together from the modules of commands; and the simulator's commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import gputelemetry as gt
from gputelemetry.cli import collect, fleet, gpus, job, store, tell, training, what_if

app = Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for module in (job, what_if, store, fleet, gpus, collect):
    app.add_typer(module.app)
app.add_typer(training.app, name="training")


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
