"""`study`: a fleet's tables, as an object that Jupyter renders and that saves itself as a report."""

import os
from pathlib import Path
from typing import Any

from gputelemetry.core.arguments import check_arguments
from gputelemetry.insight.study import MIN_DURATION_S, Study
from gputelemetry.report.export import check_destination, study_as_json, write_text


class FleetStudy(Study):
    """What a machine's jobs did. Each of its `tables` is also an attribute; Jupyter renders the report.

    Attributes:
        jobs: The job table, with any columns that you added to it.
        kept: The jobs that passed the filters, on which the analyses of the workload rest.
        tables: Every table that could be made, by name.
        omitted: For each of the others, the reason. Its attribute is an empty frame.
        headlines: The five things worth knowing.
    """

    _method: str | None = None  # a job table does not say how it was made

    def __repr__(self) -> str:
        return "\n".join(f"{number}. {sentence}" for number, sentence in enumerate(self.headlines, 1))

    def _repr_html_(self) -> str:
        return self._page(whole=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one self-contained `.html` file, or its figures as `.json`."""
        check_arguments(FleetStudy.save, locals())
        check_destination(path := Path(path), (".html", ".json"))
        write_text(study_as_json(self) if path.suffix.lower() == ".json" else self._page(whole=True), path)

    def _page(self, *, whole: bool) -> str:
        from gputelemetry.report.pages import fleet_page  # matplotlib is slow to import

        return fleet_page(self, self._method, whole=whole)


def study(table: Any, *, min_duration: float = MIN_DURATION_S, anonymize: bool = False) -> FleetStudy:
    """Study a machine's jobs: where the GPU-hours went, whom to talk to, and what the workload is like.

    Args:
        table: What `characterize` returned, or a file that it wrote.
        min_duration: Seconds. Shorter jobs stay in the totals and rankings, but not in the analyses of the workload.
        anonymize: Replace users, accounts and job names with numbers. Job ids and your own columns stay.

    >>> store = gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt")  # a simulated hour
    >>> fleet = gt.study(gt.characterize(store).with_columns(is_large=pl.col("gpus") > 4))
    >>> fleet.jobs.height, fleet.kept.columns[-1]
    (36, 'is_large')
    >>> fleet.save("report.json")
    """
    check_arguments(study, locals())
    return FleetStudy(table, min_duration, anonymize)
