"""The phases that the marks in a collector's trace make."""

import polars as pl

from gputelemetry.core.schema import SECOND
from gputelemetry.readers.trace import Trace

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


def labelled_by_marks(samples: pl.DataFrame, trace: Trace) -> pl.DataFrame:
    """Give some of a trace's samples a `phase`, if it has marks."""
    spans = marked_spans(trace)
    return samples.with_columns(spans["phase"].gather(span_of(samples, spans))) if spans["phase"].count() else samples
