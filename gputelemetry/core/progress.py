"""A progress bar on stderr."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from gputelemetry.core.executors import Progress, no_progress


@contextmanager
def progress_bar(wanted: bool | None) -> Iterator[Progress]:
    """Show a progress bar if `wanted`. If that is None, show one only on a terminal, so that logs stay clean."""
    if not (sys.stderr.isatty() if wanted is None else wanted):
        yield no_progress
        return
    from rich import console, progress

    with progress.Progress(console=console.Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Starting", total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)
