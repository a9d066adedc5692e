"""Options that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from gputelemetry.core.errors import TelemetryError, quoted

Zone = Annotated[str | None, Option("--tz", metavar="ZONE", help="Zone of times that have no offset.")]
Interval = Annotated[
    float | None, Option("--interval", metavar="S", help="Seconds between samples, for a log without times.")
]
Gpus = Annotated[int | None, Option("--gpus", metavar="N", help="GPUs in a sweep, for a log without an index.")]
Columns = Annotated[
    str | None, Option("--columns", metavar="A,B,...", help="Column names, for a log without a header.")
]
Map = Annotated[
    list[str] | None,
    Option("--map", metavar="NAME=COUNTER[:UNIT]", help="What a header that we do not know means. Can be repeated."),
]
Method = Annotated[str, Option("--method", metavar="NAME", help="default, or paper.")]
Site = Annotated[Path | None, Option("--site", metavar="FILE", help="TOML file that overrides thresholds.")]
JobFiles = Annotated[
    list[Path] | None,
    Option("--jobs", metavar="FILE", help="Job records: sacct, a table or a prolog log. Can be repeated."),
]
JobColumns = Annotated[
    str | None, Option("--job-columns", metavar="A,B,...", help="Field names, for job records without a header.")
]
Output = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write .parquet, .csv or .json.")]
Since = Annotated[str | None, Option("--since", metavar="TIME", help="Leave out jobs that had ended by then.")]
Until = Annotated[str | None, Option("--until", metavar="TIME", help="Leave out jobs that start from then on.")]
Scheduler = Annotated[
    str | None, Option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address.")
]
Server = Annotated[
    str | None,
    Option(
        "--prometheus", metavar="URL", help="Fetch from this server. A token goes in $GPUTELEMETRY_PROMETHEUS_TOKEN."
    ),
]
FetchSince = Annotated[str | None, Option("--since", metavar="TIME", help="Fetch from then on: a date, or now-2h.")]
FetchUntil = Annotated[str | None, Option("--until", metavar="TIME", help="Fetch up to then. By default, now.")]
Selector = Annotated[
    str | None, Option("--selector", metavar="MATCHERS", help="Fetch only some series, as in 'cluster=\"a\"'.")
]


def source_of(
    paths: list[Path] | None,
    server: str | None,
    since: str | None,
    until: str | None,
    selector: str | None,
    tz: str | None,
) -> Any:
    """What the library is to read: the paths, or the server."""
    if server is None:
        if since or until or selector:
            raise TelemetryError("--since, --until and --selector only go with --prometheus.", "Leave them out.")
        return paths[0] if paths and len(paths) == 1 else paths or []
    if paths:
        raise TelemetryError("there are both files and --prometheus.", "Give one at a time.")
    from gputelemetry.readers.prometheus.server import Prometheus

    return Prometheus(server, since=since, until=until, selector=selector, tz=tz)


@contextmanager
def dask_client(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
        from distributed.comm import parse_address, registry
    except ImportError as error:
        raise TelemetryError("--scheduler needs Dask.", "Install gputelemetry with its extra [dask].") from error
    try:
        registry.get_backend(parse_address(address)[0])  # a client that fails on this cannot be closed cleanly
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        cause = f"no Dask scheduler answers at {quoted(address)} ({error})."
        raise TelemetryError(cause, "Give the address that 'dask scheduler' printed.") from error
    with client:
        yield client
