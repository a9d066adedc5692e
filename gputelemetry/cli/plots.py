"""The option `--plot`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

Plot = Annotated[Path | None, Option("--plot", metavar="FILE", help="Also draw a .png, .svg or .pdf.")]


def check_plot(path: Path | None) -> None:
    from gputelemetry.report.export import check_destination

    if path:
        check_destination(path, (".png", ".svg", ".pdf"))


def save_plot(draw: Callable[[], Any], path: Path | None) -> None:
    """`draw` returns axes. Without a path it is not called, so that matplotlib is not imported."""
    if path is None:
        return
    import matplotlib

    from gputelemetry.files.output import replace_file

    matplotlib.use("agg")  # a compute node has no screen
    drawing = draw().figure
    replace_file(path, lambda file: drawing.savefig(file, format=path.suffix[1:].lower(), dpi=150))
