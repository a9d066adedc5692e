"""The phases that the marks in a collector's trace make."""

import polars as pl

from gputelemetry.core.schema import COUNTERS, FOREVER, SECOND, SPANS, TIME, to_public
from gputelemetry.readers.trace import Trace

_GPU = ("node", "gpu")
_MARKS = pl.Schema({"phase": pl.String(), "node": pl.String(), "start": pl.Int64(), "run_end": pl.Int64()})


def marked_spans(trace: Trace) -> pl.DataFrame:
    """Each `phase` with its `start` and `end`, numbered by `span`; none unless the trace is the collector's."""
    marks = []
    for remarks in trace.remarks:
        run_end = max((round(each.time * SECOND) + 1 for each in remarks if each.kind == "end"), default=None)
        marks += [
            (each.text if each.kind == "mark" else None, each.node, round(each.time * SECOND), run_end)
            for each in remarks
            if each.kind in ("start", "mark")
        ]
    start, end, past_last_sample = pl.col("start"), pl.col("end"), trace.parts[-1].last + 1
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
        .select("phase", start, end)
        .with_row_index("span")
    )


def span_of(samples: pl.DataFrame, spans: pl.DataFrame) -> pl.Series:
    """The span that each sample lies in, or null."""
    time = samples["time"].cast(pl.Int64)
    latest = spans["start"].search_sorted(time, side="right").cast(pl.Int64) - 1
    own = spans[latest.clip(0)]
    return own["span"].set((latest < 0) | (time >= own["end"]), None)


def end_of_marks(trace: Trace) -> int:
    """When the last marked phase ends, which is sooner than a last sample's span does."""
    spans = marked_spans(trace)
    return int(spans["end"].to_numpy().max()) if spans["phase"].count() else FOREVER


def labelled_by_marks(samples: pl.DataFrame, trace: Trace) -> pl.DataFrame:
    """Give some of a trace's samples a `phase`, if it has marks."""
    if not (spans := marked_spans(trace))["phase"].count():
        return samples
    samples = cut_at_marks(samples, spans)
    return to_public(samples.with_columns(spans["phase"].gather(span_of(samples, spans))))


def cut_at_marks(samples: pl.DataFrame, spans: pl.DataFrame) -> pl.DataFrame:
    """Share by time each step in which a phase begins or ends. The later part gets a row that stands for no time."""
    time, steps = pl.col("time"), [name for name in SPANS if name.startswith("step_")]
    samples = samples.with_columns(step_from=time, step_until=time.shift(-1).over(_GPU))
    marks = pl.concat([spans["start"], spans["end"]]).unique().sort().cast(TIME).to_frame("time")
    cuts = (
        marks.join(samples.select(_GPU).unique(), how="cross", maintain_order="left")
        .join_asof(samples.drop(*COUNTERS, strict=False), on="time", by=_GPU, check_sortedness=False)
        .filter(time.is_between("step_from", "step_until", closed="none"))
        .with_columns(span_s=0.0, activity_span_s=0.0)
    )
    share = (time.shift(-1) - time) / (pl.col("step_until") - pl.col("step_from"))
    rows = pl.concat([samples, cuts], how="diagonal").sort(*_GPU, "time")
    return rows.with_columns(pl.col(steps) * share.fill_null(1)).drop("step_from", "step_until")
