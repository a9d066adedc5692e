"""Reduce a slice by the clock hour, with the time that no job held. That gives the jobs' partial and `gpu_hours`."""

from dataclasses import dataclass

import polars as pl

from gputelemetry.core.limits import GPUS_PER_NODE
from gputelemetry.core.schema import FOREVER, GPU_HOURS, HOUR, JOB_KEY, conform
from gputelemetry.engine.chunk import Slice
from gputelemetry.engine.partials import finish, merge
from gputelemetry.engine.reduce import Partial
from gputelemetry.engine.run import as_pieces, empty_partial, filtered, piece_table, reduce_pieces, windows_of
from gputelemetry.engine.sampling import rated
from gputelemetry.jobs.allocation import HOLDINGS, series
from gputelemetry.metrics.plan import Plan
from gputelemetry.samples.census import Census

_NOBODY = 2**32 - 1  # the job that holds all that no other does


@dataclass(frozen=True)
class Hourly:
    """What is the same for all slices. `plan` has the folds of the job table and of `hour_plan`."""

    plan: Plan
    hour_plan: Plan
    nodes: pl.DataFrame
    gpus: pl.DataFrame
    models: pl.DataFrame
    default_interval: int

    def reduce(
        self, part: Slice, census: Census, held: pl.DataFrame, keys: pl.DataFrame
    ) -> tuple[Partial, pl.DataFrame]:
        """`census` is the slice's own, `held` its rows of `piece_table`, and `keys` has the `JOB_KEY` of each `job`."""
        pieces = _cut_at_hours(pl.concat([held, self._unheld(part, census, held)]), part)
        reduced = reduce_pieces(part, as_pieces(pieces, self.nodes), self.plan)
        rows = self._rows(reduced, pieces, part).join(keys, on="job", how="left")
        return filtered(reduced, pl.col("job") != _NOBODY), conform(rows, GPU_HOURS).sort("node", "gpu", "start")

    def _unheld(self, part: Slice, census: Census, held: pl.DataFrame) -> pl.DataFrame:
        """Its rates are those of the slice alone, so that no other slice bears on them."""
        seen = census.gpus.join(self.nodes, on="node").select(series(), "node_id", "gpu", "first", "last")
        ends = seen.select("series", pl.lit(part.end, pl.Int64).alias("from"), to=pl.lit(part.end, pl.Int64))
        since = pl.col("to").shift().over("series").fill_null(part.start)
        gaps = (
            pl.concat([held.select(ends.columns), ends])
            .sort("series", "from")
            .select("series", since.alias("from"), to="from")
            .join(seen, on="series")
            .filter(pl.col("to") > pl.max_horizontal("from", "first"), pl.col("from") <= pl.col("last"))
            .with_columns(job=_NOBODY, first_gpu="gpu", end_gpu=pl.col("gpu") + 1)
        )
        if gaps.is_empty():
            return held.clear()
        steady = census.steady.with_columns(first=pl.lit(-FOREVER, pl.Int64))
        gaps = rated(conform(gaps, HOLDINGS), self.nodes, [part], steady, self.default_interval)
        gaps = gaps.join(windows_of(gaps, self.plan), on="job").with_columns(start=pl.lit(part.start, pl.Int64))
        return piece_table(gaps, self.models).with_columns(piece=-1 - pl.col("piece")).cast(held.schema)

    def _rows(self, reduced: Partial, pieces: pl.DataFrame, part: Slice) -> pl.DataFrame:
        """Finish each hour of each piece as a job of its own."""
        plan, stretch = self.hour_plan, ["piece", "hour"]
        folds = reduced["pieces"].with_columns(hour=_hour_of("first_sample"))
        # A holding that ends with its last sample lasts as long as that sample stands for.
        until = (pl.col("last_sample") + pl.col("interval")).clip(upper_bound=pl.col("hour") + HOUR)
        end = pl.when(pl.col("to") == pl.col("last_sample") + 1).then(until.clip(upper_bound=part.end)).otherwise("to")
        next_start = pl.col("from").shift(-1).over("series")
        is_next_held = pl.col("job").shift(-1).over("series") != _NOBODY
        rows = (
            pieces.lazy()
            .group_by(stretch)
            .agg(pl.first("job", "series"), pl.min("from"), pl.max("to", "interval"))
            .join(folds.lazy().group_by(stretch).agg(pl.max("last_sample")), on=stretch)
            .sort("series", "from")
            .with_columns(end=pl.min_horizontal(end, pl.when(is_next_held).then(next_start)))
            .with_columns(start=pl.max_horizontal("from", pl.col("end").shift().over("series")).clip(upper_bound="end"))
            .select(*stretch, "series", "start", "end", holder="job", gpu_time=pl.col("end") - pl.col("start"))
            .with_row_index("job")
            .collect()
        )
        runs = {f"runs {name}": reduced[f"runs {name}"].with_columns(hour=_hour_of("from")) for name in plan.runs}
        numbered = {
            name: table.drop("job").join(rows.select(*stretch, "job"), on=stretch, maintain_order="left")
            for name, table in {"pieces": folds, **runs}.items()
        }
        if folds.height > rows.height:  # a change of rate cuts a piece, and the step across it is still to be taken
            like = empty_partial(plan)
            own = {name: numbered[name].with_columns(piece=pl.col("job").cast(pl.Int64)) for name in like}
            numbered = merge([{name: own[name].select(like[name].columns) for name in like}], part.end, plan)
        summaries = finish(numbered, self.gpus, self.models, pl.DataFrame(), plan)
        measures = plan.completed(rows, summaries).select(
            *("hour", "start", "end", pl.col("^hourly .*$").name.map(lambda name: name.removeprefix("hourly "))),
            job="holder",
            node_id=pl.col("series") // GPUS_PER_NODE,
            gpu=pl.col("series") % GPUS_PER_NODE,
        )
        return measures.join(self.nodes, on="node_id")


def job_keys(jobs: pl.DataFrame, held: pl.DataFrame) -> pl.DataFrame:
    return jobs.select("job", *JOB_KEY).join(held, on="job", how="semi")


def _hour_of(time: str) -> pl.Expr:
    return pl.col(time) // HOUR * HOUR


def _cut_at_hours(pieces: pl.DataFrame, part: Slice) -> pl.DataFrame:
    return (
        pieces.lazy()
        .with_columns(pl.col("from", "to").clip(part.start, part.end))
        .with_columns(hour=pl.int_ranges(_hour_of("from"), "to", HOUR))
        .explode("hour")
        .with_columns(pl.col("from", "to").clip("hour", pl.col("hour") + HOUR))
        .sort("series", "from")
        .collect()
    )
