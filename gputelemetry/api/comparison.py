"""Two runs side by side."""

import os
from pathlib import Path
from typing import Any

import polars as pl

from gputelemetry.api.analysis import classify
from gputelemetry.api.profile import JobProfile
from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.text import figure, percent
from gputelemetry.report.export import check_destination, write_text
from gputelemetry.report.terminal import in_columns

_MEASURES = {
    "duration_s": "Duration (s)",
    "gpus": "GPUs",
    "gpu_hours": "GPU-hours",
    "energy_j": "Energy (J)",
    "energy_wh_per_gpu_hour": "Wh per GPU-hour",
    "activity_mean": "Mean activity",
    "unused_gpus": "Unused GPUs",
    "spatial_imbalance": "Imbalance",
    "steadiness": "Steadiness",
    "compute_share": "Compute share",
    "roof_fraction": "Roof fraction",
    "hbm_peak_mib": "HBM peak (MiB)",
    "coverage": "Coverage",
}


class Comparison:
    """Two jobs, `a` and `b`, and a `table` with each measure's value in both and the ratio b / a."""

    def __init__(self, a: JobProfile, b: JobProfile) -> None:
        self.a, self.b = a, b
        values = {name: [getattr(job, measure) for measure in _MEASURES] for name, job in (("a", a), ("b", b))}
        table = pl.DataFrame({"measure": list(_MEASURES), **values}, schema_overrides=dict.fromkeys(values, pl.Float64))
        self.table = table.with_columns(ratio=pl.when(pl.col("a") > 0).then(pl.col("b") / pl.col("a")))

    def __repr__(self) -> str:
        return f"{self._summary()}\n\n{in_columns(self._rows())}"

    def _repr_html_(self) -> str:
        return self._page(whole=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained `.html` file."""
        check_arguments(Comparison.save, locals())
        check_destination(Path(path), (".html",))
        write_text(self._page(whole=True), Path(path))

    def _page(self, *, whole: bool) -> str:
        from gputelemetry.report.pages import comparison_page

        a, b = self.a._method, self.b._method
        method = a if a == b else f"{a} for A; {b} for B"
        return comparison_page(self._summary(), self._rows(), self.a, self.b, method, whole=whole)

    def _summary(self) -> str:
        ratios = dict(self.table.select("measure", "ratio").iter_rows())
        nouns = {"duration_s": ("time", "less"), "gpu_hours": ("GPU-hours", "fewer"), "energy_j": ("energy", "less")}
        changes = [_change(ratios[name], *words) for name, words in nouns.items() if ratios[name] is not None]
        if not changes:
            return "A has no time to compare with."
        return f"Compared with A, B used {' and '.join(filter(None, [', '.join(changes[:-1]), changes[-1]]))}."

    def _rows(self) -> list[tuple[str, ...]]:
        def shown(value: float | None) -> str:
            return "-" if value is None else figure(value)

        jobs = (self.a, self.b)
        return [
            ("", f"A: {self.a.job_id}", f"B: {self.b.job_id}", "B / A"),
            ("Limiter", *(job.limiter for job in jobs), ""),
            ("Class", *(job.bound for job in jobs), ""),
            *((_MEASURES[measure], *map(shown, values)) for measure, *values in self.table.iter_rows()),
            ("Findings", *(", ".join(job.findings) or "none" for job in jobs), ""),
        ]


def compare(a: Any, b: Any, **options: Any) -> Comparison:
    """Compare two runs. Each is a `JobProfile`, or anything that `classify` takes, with `options` for both.

    >>> slow = pl.DataFrame({"time": range(0, 600, 10), "gpu_util": 0.4})
    >>> fast = pl.DataFrame({"time": range(0, 300, 10), "gpu_util": 0.8})
    >>> gt.compare(slow, fast).table.row(by_predicate=pl.col("measure") == "duration_s")
    ('duration_s', 600.0, 300.0, 0.5)
    """
    first, second = (run if isinstance(run, JobProfile) else classify(run, **options) for run in (a, b))
    return Comparison(first, second)


def _change(ratio: float, noun: str, less: str) -> str:
    if abs(ratio - 1) < 0.005:
        return f"the same {noun}"
    return f"{percent(abs(ratio - 1))} {'more' if ratio > 1 else less} {noun}"
