"""The collector."""


class Collector:
    """Not built yet."""
