"""Not built yet."""

from gputelemetry.readers.source import Source


def sniff(source: Source) -> bool:
    return False
