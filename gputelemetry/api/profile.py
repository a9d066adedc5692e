"""One job's row of the job table, as an object."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from gputelemetry.insight.picture import Picture
from gputelemetry.report.verdict import as_text


class JobProfile:
    """What one job did. Every column of the job table is an attribute, with None for unknown.

    Printing it gives the verdict, and Jupyter renders it.
    """

    def __init__(self, row: pl.DataFrame, load_picture: Callable[[], Picture]) -> None:
        self._row, self._load_picture = row, load_picture
        vars(self).update(self.to_dict())

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the job table has no column {name!r}; to_dict() shows those that it has")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JobProfile) and self._row.equals(other._row)

    def __repr__(self) -> str:
        return as_text(self.to_dict())

    def _repr_html_(self) -> str:
        from gputelemetry.report.pages import job_page

        return job_page(self, whole=False)

    @cached_property
    def _picture(self) -> Picture:
        return self._load_picture()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the verdict and its plots as one self-contained `.html` file."""
        from gputelemetry.report.export import check_destination, write_text
        from gputelemetry.report.pages import job_page

        check_destination(Path(path), (".html",))
        write_text(job_page(self), Path(path))

    def to_dict(self) -> dict[str, Any]:
        """The row, by column name."""
        return self._row.row(0, named=True)

    def to_frame(self) -> pl.DataFrame:
        """The row as a job table of one job."""
        return self._row.clone()
