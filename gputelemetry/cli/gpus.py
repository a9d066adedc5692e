"""The command about the GPUs' health."""

from typer import Typer

app = Typer()
