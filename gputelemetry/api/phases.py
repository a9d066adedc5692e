"""A trace's figures between one mark and the next."""

from collections.abc import Iterable
from dataclasses import replace

import polars as pl

from gputelemetry.api.single_job import InMemory
from gputelemetry.core.errors import TelemetryError, warn
from gputelemetry.core.executors import workers
from gputelemetry.core.schema import JOB_METRICS, KEYS, SECOND, TIME, conform
from gputelemetry.core.settings import Settings, choose_settings
from gputelemetry.core.tally import Tally
from gputelemetry.engine.run import compute
from gputelemetry.files.paths import PathLike, Paths
from gputelemetry.jobs.allocation import from_labels
from gputelemetry.jobs.sacct import STORED_RECORDS
from gputelemetry.readers.collected import remarks_in
from gputelemetry.readers.inputs import Input, find_inputs
from gputelemetry.readers.options import ReadOptions
from gputelemetry.readers.trace import Trace, read_trace
from gputelemetry.samples.consolidate import consolidate

_ENERGY = ("energy_j", "energy_wh_per_gpu_hour")
_LEADING = ("bound", "activity_mean", "energy_j", "hbm_peak_mib")  # a notebook shows only a frame's first columns
_ABOUT_ALLOCATION = ("gpu_hours", "coverage", "attribution")
PHASES = pl.Schema(
    {
        "phase": pl.String(),
        "duration_s": pl.Float64(),
        "samples": pl.Int64(),
        **{name: JOB_METRICS[name] for name in (*_LEADING, *JOB_METRICS) if name not in _ABOUT_ALLOCATION},
        "start": TIME,
        "end": TIME,
    }
)
_MARKS = pl.Schema({"phase": pl.String(), "node": pl.String(), "start": pl.Int64(), "run_end": pl.Int64()})


def phases(paths: Paths, *, method: str | Settings = "default", site: PathLike | None = None) -> pl.DataFrame:
    """Give a row for each phase of a collector's trace: its name and length, and the job table's metrics.

    A phase runs from a mark to the next. The time before the first, if it is an interval or more, is a phase whose name
    is null. Energy is interpolated at the marks, so even a phase without a sample has it.

    Args:
        paths: One job's trace: files, or their folder.
        method: "default", "paper", or a `Settings`.
        site: A TOML file that overrides settings.
    """
    settings, inputs = choose_settings(method, site), list(find_inputs(paths))
    trace = read_trace(inputs, ReadOptions(), Tally())
    if "job_id" in trace.samples.columns and (jobs := trace.samples["job_id"].drop_nulls().n_unique()) > 1:
        raise TelemetryError(f"these files hold {jobs} jobs.", "Give the files of one.")
    spans = _spans(inputs, trace)
    for message in trace.tally.notes + trace.tally.losses():
        warn(message)

    samples = _labelled(trace.samples, spans)
    table = spans.join(samples.group_by("job_id").len("samples"), on="job_id", how="left", maintain_order="left")
    for figures in (
        _figures(trace, samples, settings).drop(_ENERGY),
        _figures(trace, _labelled(_energy_with_borders(trace.samples, spans), spans), settings).select(
            "job_id", *_ENERGY
        ),
    ):
        table = table.join(figures, on="job_id", how="left", maintain_order="left")
    return conform(
        table.with_columns(
            pl.col("samples").fill_null(0),
            pl.col("bound").fill_null("unknown"),
            pl.col("bound_reason").fill_null("No sample fell in this phase. Collect with a shorter interval."),
            duration_s=(pl.col("end") - pl.col("start")) / SECOND,
        ),
        PHASES,
    )


def _spans(inputs: Iterable[Input], trace: Trace) -> pl.DataFrame:
    """Each `phase` with its `start` and `end`, and its number as a `job_id`."""
    marks = []
    for item in inputs:
        remarks = remarks_in(item.path) if item.path else []
        run_end = max((round(each.time * SECOND) + 1 for each in remarks if each.kind == "end"), default=None)
        marks += [
            (each.text if each.kind == "mark" else None, each.node, round(each.time * SECOND), run_end)
            for each in remarks
            if each.kind in ("start", "mark")
        ]
    if not marks:
        raise TelemetryError(f"{trace.name} is not a collector's trace, so it has no marks.", "Record with Collector.")
    start, end, past_last_sample = pl.col("start"), pl.col("end"), trace.samples.select(pl.max("time")).item() + 1
    return (
        pl.DataFrame(marks, _MARKS, orient="row")
        .sort("start", maintain_order=True)
        .with_row_index("order")
        # Where several nodes make the same marks, a phase begins when the first of them gets there.
        .with_columns(pl.col("run_end").fill_null(past_last_sample), turn=pl.int_range(pl.len()).over("node", "phase"))
        .group_by("phase", "turn")
        .agg(start.min(), pl.min("order"), pl.max("run_end"))
        .sort("order")
        .with_columns(end=pl.max_horizontal(start, pl.min_horizontal(start.shift(-1), "run_end")))
        .filter(pl.col("phase").is_not_null() | (end - start >= trace.default_interval) | (pl.len() == 1))
        .select("phase", start, end, job_id=pl.int_range(pl.len()).cast(pl.String).cast(pl.Categorical))
    )


def _labelled(samples: pl.DataFrame, spans: pl.DataFrame) -> pl.DataFrame:
    """The samples that are in a phase, labelled as if it were a job: then the job table's own code does the rest."""
    latest = spans["start"].search_sorted(samples["time"], side="right").cast(pl.Int64) - 1
    own = spans.select("job_id", "end")[latest.clip(0)]
    return samples.with_columns(own["job_id"]).filter((latest >= 0) & (samples["time"] < own["end"]))


def _energy_with_borders(samples: pl.DataFrame, spans: pl.DataFrame) -> pl.DataFrame:
    """Energy and power, with a reading interpolated at both ends of each phase, which shares out the steps they cut."""
    counters = [name for name in ("energy_j", "power_w") if name in samples.columns]
    borders = pl.concat([spans["start"], spans["end"] - 1]).unique().to_frame("time")
    added = samples.select("node", "gpu").unique().join(borders, how="cross")
    rows = consolidate([samples.select(*KEYS, *counters), added], Tally())
    return rows.with_columns(pl.col(counters).interpolate_by("time").over("node", "gpu"))


def _figures(trace: Trace, samples: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    columns = pl.Schema({"job_id": pl.Categorical(), **JOB_METRICS})
    if samples.is_empty():
        return columns.to_frame()
    data = InMemory(replace(trace, samples=samples), STORED_RECORDS.to_frame())
    allocation = from_labels(data.census(labels=True), trace.default_interval)
    with workers(None, most_threads=1) as pool:
        return conform(compute([data], allocation, settings, pool, in_detail=False), columns)
