"""The commands that ask what another GPU count or a power cap would do."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer
from typer.core import TyperCommand

import gputelemetry as gt
from gputelemetry.cli import tell
from gputelemetry.cli.options import (
    JsonRows,
    PeriodFlags,
    Plot,
    ReadFlags,
    SettingsFlags,
    check_plot,
    save_plot,
    with_option_groups,
)
from gputelemetry.core.arguments import checked_path

app = Typer()


@app.command()
@with_option_groups
def scaling(
    *,
    runs: Annotated[
        list[Path],
        Argument(
            metavar="FILE...", parser=checked_path, help="A trace for each run; or a folder, a job table or a store."
        ),
    ],
    job: Annotated[list[str] | None, Option(metavar="ID", help="A job that is one of the runs. Repeat it.")] = None,
    min_efficiency: Annotated[float, Option(metavar="E", help="The least efficiency to recommend.")] = 0.7,
    as_json: JsonRows = False,
    plot: Plot = None,
    settings: SettingsFlags,
    reading: ReadFlags,
) -> None:
    """Say how many GPUs to ask for, from runs that did equal work."""
    from gputelemetry.report import export, what_if

    check_plot(plot)
    table = gt.scaling(runs, min_efficiency=min_efficiency, job=job or None, **vars(settings), **vars(reading))
    save_plot(lambda: gt.plot.scaling(table), plot)
    if as_json:
        sys.stdout.write(export.as_json(table))
        tell(what_if.EQUAL_WORK)
    else:
        print(what_if.scaling_as_text(table, min_efficiency))


class _ManyCaps(TyperCommand):
    """Reads `--cap 250 300` as `--cap 250 --cap 300`. Typer has no option with any number of values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled: list[str] = []
        for word in args:
            follows_a_cap = spelled[-2:-1] == ["--cap"] or (spelled and spelled[-1].startswith("--cap="))
            spelled += ["--cap", word] if follows_a_cap and re.fullmatch(r"[\d.]*\d", word) else [word]
        return super().parse_args(ctx, spelled)


@app.command(cls=_ManyCaps)
@with_option_groups
def power_cap(
    *,
    paths: Annotated[list[Path], Argument(metavar="SOURCE", parser=checked_path, help="One job's files, or a store.")],
    cap: Annotated[list[float], Option(metavar="W...", help="The caps to try, in watts for each GPU.")],
    limit: Annotated[
        float | None, Option(metavar="W", help="The cards' default power limit, if the samples do not tell.")
    ] = None,
    job: Annotated[str | None, Option(metavar="ID", help="Which job. Without it, a store is taken whole.")] = None,
    attempt: Annotated[int | None, Option(metavar="N", help="Which run of a requeued job.")] = None,
    site: Annotated[Path | None, Option(metavar="FILE", help="TOML file with rest_of_node_w or price_per_kwh.")] = None,
    as_json: JsonRows = False,
    period: PeriodFlags,
    reading: ReadFlags,
) -> None:
    """Forecast what a power cap would cost in time and save in energy."""
    from gputelemetry.api.settings import settings_for
    from gputelemetry.report import export, what_if

    source = paths[0] if len(paths) == 1 else paths
    table = gt.power_cap(
        source, cap, limit_w=limit, job=job, attempt=attempt, site=site, **vars(period), **vars(reading)
    )
    if as_json:
        sys.stdout.write(export.as_json(table))
        tell("\n".join([*what_if.power_cap_caveats(table), what_if.measured_error()]))
    else:
        print(what_if.power_cap_as_text(table, settings_for(source, None, site).currency))
