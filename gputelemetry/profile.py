"""One job's row of the job table, as an object."""

from typing import Any

import polars as pl

from gputelemetry.report.verdict import as_html, as_text


class JobProfile:
    """What one job did. Every column of the job table is an attribute, with None for unknown.

    Printing it gives the verdict, and Jupyter renders it.
    """

    def __init__(self, row: pl.DataFrame) -> None:
        self._row = row
        vars(self).update(self.to_dict())

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the job table has no column {name!r}; to_dict() shows those that it has")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JobProfile) and self._row.equals(other._row)

    def __repr__(self) -> str:
        return as_text(self.to_dict())

    def _repr_html_(self) -> str:
        return as_html(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """The row, by column name."""
        return self._row.row(0, named=True)

    def to_frame(self) -> pl.DataFrame:
        """The row as a job table of one job."""
        return self._row.clone()
