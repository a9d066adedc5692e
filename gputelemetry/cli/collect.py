"""Define the `collect` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

app = Typer(no_args_is_help=True, rich_markup_mode=None)


# Once the command has begun, an option is the command's, even without the --.
@app.command(context_settings={"allow_interspersed_args": False})
def collect(
    output: Annotated[
        Path, Option("--output", "-o", metavar="PATH", help="A folder, which gets a file per run; or a .csv file.")
    ],
    command: Annotated[
        list[str] | None, Argument(metavar="-- COMMAND", help="What to run. Without it, sample until stopped.")
    ] = None,
    interval: Annotated[float, Option(metavar="S", help="Seconds between samples.")] = 1.0,
    duration: Annotated[
        float | None, Option(metavar="S", help="Stop sampling after this long. A command runs on.")
    ] = None,
    all_gpus: Annotated[
        bool, Option("--all-gpus", help="Every GPU that the driver shows, not just the job's.")
    ] = False,
    job: Annotated[str | None, Option(metavar="ID", help="The job id for the samples, in place of Slurm's.")] = None,
    dcgm: Annotated[
        bool | None,
        Option(
            "--dcgm/--no-dcgm",
            help="Ask DCGM for pipe activity on GPUs before Hopper, which locks profilers out of the whole node."
            " By default it is asked unless COMMAND is a profiler.",
        ),
    ] = None,
    no_verdict: Annotated[bool, Option("--no-verdict", help="Do not classify the trace at the end.")] = False,
) -> None:
    """Record this node's GPUs while a command runs, and say what it did."""
    from gputelemetry.collect import command as collect_command
    from gputelemetry.collect.request import Request, why_dcgm_is_off

    off = why_dcgm_is_off(dcgm, command or [])
    request = Request(str(output.expanduser()), interval, duration, all_gpus, job, once_per_step=True, dcgm_is_off=off)
    raise Exit(collect_command.collect(request, command or [], with_verdict=not no_verdict))
