"""One job's row of the job table, as an object."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import polars as pl

from gputelemetry.api.datasets import Dataset, InMemory, Request, job_notes, on_dataset, with_sampling
from gputelemetry.api.marks import labelled_by_marks
from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.errors import TelemetryError, quoted, warn
from gputelemetry.core.executors import workers
from gputelemetry.core.settings import Settings, method_name
from gputelemetry.insight.picture import Picture, picture_of
from gputelemetry.jobs.allocation import Allocation
from gputelemetry.jobs.lookup import one_job, samples_of_one
from gputelemetry.jobs.part import Part
from gputelemetry.metrics.groups import Grouping, listed_keys, summarize_groups
from gputelemetry.report.verdict import as_text

T = TypeVar("T")


@dataclass(frozen=True)
class JobAddress:
    """Where a job's samples are. A store may have moved on since it was classified, so each read looks it up again."""

    source: InMemory | Path
    job: str | int | None
    attempt: int | None
    part: Part

    def read(self, read: Callable[[Dataset, Allocation], T]) -> T:
        def look_up(dataset: Dataset) -> T:
            return read(dataset, self.part.of(with_sampling(dataset, one_job(dataset, self.job, self.attempt))))

        return on_dataset(self.source, look_up)


def profile_of(address: JobAddress, request: Request) -> "JobProfile":
    with workers(None) as pool:
        (row, silent), notes = address.read(
            lambda dataset, allocation: (
                request.job_table(dataset, allocation, pool),
                job_notes(dataset, allocation, held_only=True),
            )
        )
    for note in notes:
        warn(note)
    if silent and not address.part.is_whole:
        cure = "Widen --from and --to, or choose other GPUs. --by 60s shows where the job has samples."
        raise TelemetryError("that part of the job has no samples.", cure)
    job = address.job or row["job_id"][0]
    return JobProfile(row, JobAddress(address.source, job, row["attempt"][0], address.part), request.settings)


class JobProfile:
    """What one job did. Every column of the job table is an attribute, with None for unknown.

    Printing it gives the verdict, and Jupyter renders it.

    >>> job = gt.classify("data/sample/one_job.csv")  # simulated
    >>> job.bound, job.gpus, job.findings
    ('memory', 4, ['imbalanced'])
    """

    def __init__(self, row: pl.DataFrame, address: JobAddress, settings: Settings) -> None:
        self._row, self._address, self._settings = row, address, settings
        vars(self).update(self.to_dict())

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the job table has no column {name!r}; to_dict() shows those that it has")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JobProfile) and self._row.equals(other._row)

    def __repr__(self) -> str:
        return as_text(self.to_dict())

    def _repr_html_(self) -> str:
        from gputelemetry.report.pages import job_page

        return job_page(self, method_name(self._settings), whole=False)

    @cached_property
    def _picture(self) -> Picture:
        def draw(dataset: Dataset, allocation: Allocation) -> Picture:
            job = allocation.jobs.with_columns(pl.col("start", "end").cast(pl.Int64)).row(0, named=True)
            interval = allocation.holdings.select(pl.max("interval")).item() or dataset.default_interval
            frames = dataset.samples_of(allocation)
            return picture_of(frames, job["start"], job["end"], interval, job["gpu_time"] / interval, self._settings)

        return self._address.read(draw)

    @cached_property
    def samples(self) -> pl.DataFrame:
        """The samples that the job's figures come from, as `read` gives them.

        >>> gt.classify("data/sample/one_job.csv").samples.height  # simulated
        124
        """
        samples, source = self._address.read(samples_of_one), self._address.source
        return labelled_by_marks(samples, source.trace) if isinstance(source, InMemory) else samples

    def by(self, by: Grouping, *, extra: Mapping[str, pl.Expr] | None = None) -> pl.DataFrame:
        """Give a row of metrics for each part of the job, as `metrics.summarize` does. The parts' energies add up.

        Args:
            by: "gpu", "node", "phase" or another column of `samples`; a duration such as "30s", counted from the
                job's start; an expression; or a list of them. Phases come in the order in which they began.
            extra: Terms of your own, by name. Each adds `<name>_mean` and `<name>_max`.

        >>> job = gt.classify("data/sample/one_job.csv")  # simulated
        >>> job.by("2m").select("from_s", pl.col("activity_mean").round(2)).rows()
        [(0.0, 0.15), (120.0, 0.2), (240.0, 0.13)]
        """
        check_arguments(JobProfile.by, locals())
        if self.samples.is_empty():
            raise TelemetryError(f"job {quoted(self.job_id)} has no samples.", "Check that the dumps cover its time.")
        keys = listed_keys(by)
        names = [key for key in keys if isinstance(key, str)]
        if "gpu" in names and "node" not in names:  # an index means nothing without its node
            keys.insert(0, "node")
        allocation = self._address.read(lambda _, allocation: allocation)
        start, interval = allocation.jobs.select(pl.col("start").cast(pl.Int64), "interval").row(0)
        holding = allocation.holding_of(self.samples)
        table = summarize_groups(
            self.samples, keys, self._settings, extra, holding=holding, origin=start, default_interval=interval
        )
        if table.columns[0] != "phase":
            return table
        return table.sort(pl.col("start").min().over("phase"), maintain_order=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the verdict and its plots as one self-contained `.html` file.

        >>> gt.classify("data/sample/one_job.csv").save("job.html")
        """
        check_arguments(JobProfile.save, locals())
        from gputelemetry.report.export import check_destination, write_text
        from gputelemetry.report.pages import job_page

        check_destination(Path(path), (".html",))
        write_text(job_page(self, method_name(self._settings)), Path(path))

    def to_dict(self) -> dict[str, Any]:
        """The row, by column name.

        >>> gt.classify("data/sample/one_job.csv").to_dict()["gpus"]  # simulated
        4
        """
        return self._row.row(0, named=True)

    def to_frame(self) -> pl.DataFrame:
        """The row as a job table of one job.

        >>> gt.classify("data/sample/one_job.csv").to_frame().height
        1
        """
        return self._row.clone()
