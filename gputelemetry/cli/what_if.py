"""The commands that ask what another GPU count or a power cap would do."""

from typer import Typer

app = Typer()
