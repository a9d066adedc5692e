"""Merge new job records into a store's. Only the records that share an id with them are looked at again."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path

import polars as pl

from gputelemetry.core.errors import quoted
from gputelemetry.core.executors import side_by_side
from gputelemetry.core.limits import CLOCK_AHEAD_US
from gputelemetry.core.schema import DAY, FOREVER, as_datetime
from gputelemetry.core.tally import Tally, counted
from gputelemetry.core.text import shown_time
from gputelemetry.records.batches import IDS, ROWS_PER_BLOCK, Packed, in_batches
from gputelemetry.records.context import IS_LOG
from gputelemetry.records.fields import STORED_RECORDS
from gputelemetry.records.gpu_log import nodes_with_mig
from gputelemetry.records.load import doubts_about
from gputelemetry.records.merge import in_stored_order, merge_records, refuse_shared_node_names, runs_in
from gputelemetry.samples.hardware import REMEMBERED_US
from gputelemetry.store.state import records as stored
from gputelemetry.store.state.days import END, START
from gputelemetry.store.state.manifest import TABLES, Manifest, WeekEntry
from gputelemetry.store.state.records import INDEX, UNDATED, WEEK
from gputelemetry.store.state.stretches import STRETCHES, joined_up
from gputelemetry.store.state.tables import read_table, write_file, write_table

_MIG_NODES = "mig_nodes"
# A log entry without a time lies with its job's run.
_WEEK_OF_ROW = (
    pl.when(IS_LOG | END.is_not_null())
    .then(START.fill_null(pl.when(END.is_not_null()).then(START).max().over("job_id")) // WEEK * WEEK)
    .fill_null(UNDATED)
    .alias("week")
)


class RecordsWriter:
    """Writes the records of one transaction, and notes the stretches of time in which they changed."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._changes = [STRETCHES.to_frame()]

    def take_changes(self) -> pl.DataFrame:
        changes, self._changes = joined_up(pl.concat(self._changes)), self._changes[:1]
        return changes

    def merged(self, manifest: Manifest, batches: Iterable[pl.DataFrame], tally: Tally) -> Manifest:
        """Merge in the batches of one command's records; and first those that an older format has in one table."""
        if (file := manifest.tables.get(stored.ALL_IN_ONE)) is not None:
            older = in_batches([Packed(stored.read_all_in_one(self._root / file))])
            tables = {name: file for name, file in manifest.tables.items() if name != stored.ALL_IN_ONE}
            manifest = self.merged(replace(manifest, tables=tables), map(in_stored_order, older), Tally())
        if manifest.records and stored.RECENT_IDS not in manifest.tables:  # the index was damaged
            for week in manifest.records:
                rows = stored.read_week(self._root / week.file).with_columns(week=week.start)
                manifest = self._indexed(manifest, rows)
        exported = [STRETCHES.to_frame()]
        for batch in batches:
            if (batch := _without_the_future(batch, tally)).height:
                manifest = self._with_batch(manifest, batch, tally)
                exported.append(_covered_by(runs_in(batch)))
        # Between two jobs of one export nothing ran, unless that is so long that a day's file may be missing.
        new = joined_up(pl.concat(exported), across=REMEMBERED_US)
        both = joined_up(pl.concat([pl.DataFrame(manifest.exported, STRETCHES, orient="row"), new]))
        is_needed = pl.col("to") > (manifest.pruned_before or -FOREVER) - WEEK
        return replace(manifest, exported=[list(row) for row in both.filter(is_needed).iter_rows()])

    def _with_batch(self, manifest: Manifest, batch: pl.DataFrame, tally: Tally) -> Manifest:
        root, days = self._root, set(batch.select((START // DAY * DAY).drop_nulls().unique()).to_series())
        near = {(day + step) // WEEK * WEEK for day in days for step in (-DAY, 0, DAY)}
        weeks = {week.start for week in stored.weeks_with_ids(root, manifest, _ids_of(batch))} | near
        around = self._read(manifest, weeks)
        # A line that was cut short may have lost part of its id.
        is_concerned = _shares_an_id(pl.concat([batch, around.drop("week").drop_nulls("cut_field")]))
        is_concerned = _shares_an_id(pl.concat([batch, around.filter(is_concerned).drop("week")]))
        old, others = around.filter(is_concerned), around.remove(is_concerned)

        file = manifest.tables.get(_MIG_NODES)
        mig_nodes = set(read_table(root / file)["node"]) if file else set()
        # Whether a node's clock is right shows in the log entries of its other jobs.
        has_log = batch.select(IS_LOG.any()).item() or old.select(IS_LOG.any()).item()
        merged = merge_records([earlier := (around if has_log else old).drop("week"), batch], mig_nodes)
        new = merged.filter(is_concerned)
        gone, come = _differences(old.drop("week"), new)
        if gone.is_empty() and come.is_empty():
            return manifest

        refuse_shared_node_names(pl.concat([others.drop("week"), new]))
        notes = doubts_about(merged, in_stored_order(earlier))
        for note in notes + _late_note(gone, come, manifest.pruned_before):
            tally.note(note)
        changed = pl.concat(_differences(*(rows.filter(~IS_LOG).drop("running_at") for rows in (gone, come))))
        self._changes.append(joined_up(changed.select(START.alias("from"), to=(END + 1).fill_null(FOREVER))))
        if more := nodes_with_mig(runs_in(new)) - mig_nodes:
            table = write_table(root, _MIG_NODES, pl.DataFrame({"node": sorted(mig_nodes | more)}))
            manifest = replace(manifest, tables=manifest.tables | {_MIG_NODES: table})

        new = new.with_columns(_WEEK_OF_ROW)
        gone, come = _differences(old, new)
        due = {*gone["week"].unique(), *come["week"].unique()}
        rows = pl.concat([others, self._read(manifest, due - weeks - {UNDATED}), new]).filter(pl.col("week").is_in(due))
        by_week = rows.partition_by("week", as_dict=True, include_key=False)
        written = side_by_side(partial(self._write, week, own) for (week,), own in by_week.items())
        entries = sorted(
            [*(week for week in manifest.records if week.start not in due), *written], key=lambda week: week.start
        )
        return self._indexed(replace(manifest, records=entries), come)

    def _read(self, manifest: Manifest, weeks: set[int]) -> pl.DataFrame:
        """Read the records of some weeks, each with the `week` whose file it is in."""
        own = (
            stored.read_week(self._root / week.file).with_columns(week=pl.lit(week.start, pl.Int64))
            for week in manifest.records
            if week.start in weeks
        )
        return pl.concat([STORED_RECORDS.to_frame().with_columns(week=pl.lit(0, pl.Int64)), *own])

    def _write(self, week: int, records: pl.DataFrame) -> WeekEntry:
        (records := in_stored_order(records)).write_parquet(content := BytesIO(), statistics=False)
        stem = "records-undated" if week == UNDATED else f"records-{as_datetime(week):%Y%m%d}"
        end = FOREVER if week == UNDATED else records.select(pl.coalesce(END, START).max()).item() or week
        return WeekEntry(
            write_file(self._root, f"{TABLES}/{stem}", content.getvalue()), week, end, runs_in(records).height
        )

    def _indexed(self, manifest: Manifest, rows: pl.DataFrame) -> Manifest:
        """Add records to the index. New ids gather in a small table, so that the large one is seldom written."""
        ids = pl.concat(rows.select(id=own, week=pl.col("week") // WEEK) for own in IDS).unique()
        index, tables = ids.select(stored.keys_of(ids["id"]), "week").cast(INDEX), dict(manifest.tables)
        for name in (stored.RECENT_IDS, stored.OLDER_IDS):
            index = pl.concat([index, read_table(self._root / tables[name])]) if name in tables else index
            is_full = name == stored.RECENT_IDS and index.height > ROWS_PER_BLOCK
            (INDEX.to_frame() if is_full else index.sort("key")).write_parquet(
                content := BytesIO(), compression="lz4", row_group_size=2**16
            )
            tables[name] = write_file(self._root, f"{TABLES}/{name}", content.getvalue())
            if not is_full:
                break
        return replace(manifest, tables=tables)


def _ids_of(records: pl.DataFrame) -> pl.Series:
    return pl.concat(records.select(id=own)["id"] for own in IDS).unique()


def _shares_an_id(records: pl.DataFrame) -> pl.Expr:
    ids = _ids_of(records).implode()
    return pl.any_horizontal(own.is_in(ids) for own in IDS)


def _differences(old: pl.DataFrame, new: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Give the rows that only the first table has, and those that only the second has."""
    before, after = old.hash_rows(), new.hash_rows()
    return old.filter(~before.is_in(after.implode())), new.filter(~after.is_in(before.implode()))


def _covered_by(runs: pl.DataFrame) -> pl.DataFrame:
    return joined_up(runs.select(START.alias("from"), to=pl.coalesce(END, "running_at", START)))


def _without_the_future(records: pl.DataFrame, tally: Tally) -> pl.DataFrame:
    """Set aside the records that begin in the future, and take those that end there for running."""
    latest = time.time_ns() // 1000 + CLOCK_AHEAD_US
    if (early := records.filter(START > latest)).height:
        reason, job = "it starts over a day in the future", f"job {quoted(early['job_id'][0])}"
        tally.set_aside(tally.records_set_aside, reason, early.height, job)
        tally.job_records -= early.height
        records = records.remove(START > latest)
    if (unended := records.filter(END > latest)).height:
        tally.note(
            f"for {counted(unended.height, 'job')}, such as {quoted(unended['job_id'][0])}, the end is over a day in"
            " the future, and was taken for unknown. Export those jobs again when they have ended."
        )
    return records.with_columns(pl.when(END <= latest).then("end"))


def _late_note(gone: pl.DataFrame, come: pl.DataFrame, line: int | None) -> list[str]:
    """Count the records that say something new about who held what in pruned time."""
    if line is None:
        return []
    places = (
        rows.filter(~IS_LOG, START < line).select(
            "job_id", "start", "gpus", "hosts", "gpu_ids", END.fill_null(line).clip(None, line)
        )
        for rows in (gone, come)
    )
    if (ids := pl.concat(_differences(*places))["job_id"].unique(maintain_order=True)).is_empty():
        return []
    return [
        f"{counted(len(ids), 'job record')}, such as {quoted(ids[0])}, came or changed after the samples before"
        f" {shown_time(line)} had been pruned. Their GPU-hours follow the records, but a job keeps its metrics of that"
        " time only if it held the same GPUs then."
    ]
