"""Whatever happens to a store, its history equals what one reading of all the accepted data gives."""

import random

import polars as pl
import pytest
from helpers import SEEDS
from polars.testing import assert_frame_equal

import gputelemetry as gt
from gputelemetry.simulate import Machine
from gputelemetry.store import blocks

QUIRKS = [[], ["swapped_cards", "returning_label", "rate_change"], ["mixed_rates", "left_running"]]
HOURS = 4
STEP = 2400  # seconds between ingests, so that they end within hours


class Centre:
    """A simulated machine whose samples and records reach a store bit by bit, and not always in order."""

    def __init__(self, folder, seed):
        self.random, self.folder, self.store = random.Random(seed), folder, folder / "store"
        self.has_records, self.slice_seconds = seed % 4 != 2, (3600, 1800, 7200)[seed // 3 % 3]
        Machine(nodes=4, hours=HOURS, seed=seed, quirks=QUIRKS[seed % 3], jitter=0.05 * (seed % 2), loss=0.01).write(
            folder / "dumps"
        )
        self.samples = gt.read(folder / "dumps/ldms")
        self.records = gt.read_jobs(folder / "dumps/sacct.txt").drop("attempt")
        self.now = self.start = self.samples["time"].min().replace(second=0, microsecond=0)
        self.line, self.late, self.lines = self.start, [], []
        self.accepted, self.exports, self.rows_refused, self.rows_counted = [], [], 0, 0

    def give(self, samples=None, records=None):
        store = gt.ingest(
            [] if samples is None else samples, self.store, jobs=records, slice_seconds=self.slice_seconds
        )
        self.rows_counted += store.summary.rows_set_aside["their time has been pruned"]
        if samples is not None:
            self.accepted.append(samples.filter(pl.col("time") >= self.line))
            self.rows_refused += samples.height - self.accepted[-1].height
        self.exports += [] if records is None else [records]

    def export(self):
        """As sacct gives them now: without the ends that are still to come."""
        has_ended = pl.col("end") <= self.now
        records = self.records.filter(pl.col("start") < self.now).with_columns(
            pl.when(has_ended).then("end"), state=pl.when(has_ended).then("state").otherwise(pl.lit("RUNNING"))
        )
        return records if self.has_records and records.height else None

    def go_on(self):
        since, self.now = self.now, self.now + pl.select(pl.duration(seconds=STEP)).item()
        new = self.samples.filter(pl.col("time").is_between(since, self.now, closed="left"))
        is_late = pl.col("node") == self.random.choice(new["node"].unique().sort().to_list())
        is_late &= pl.col("time").dt.minute().is_between(10, self.random.choice([0, 15, 60]))
        self.late += [rows] if (rows := new.filter(is_late)).height else []
        self.give(new.filter(~is_late), self.export())

    def give_late_rows(self):
        if self.late:
            self.give(self.late.pop(self.random.randrange(len(self.late))))

    def correct_a_record(self):
        """Its user, whenever it ran; and its end, unless that has been pruned."""
        ended = self.records.with_row_index().filter(pl.col("end") <= self.now)
        if self.has_records and ended.height:
            is_it = pl.int_range(pl.len()) == self.random.choice(ended["index"].to_list())
            earlier = pl.col("end") - (pl.col("end") - pl.col("start")) / 3
            self.records = self.records.with_columns(
                user=pl.when(is_it).then(pl.lit("corrected")).otherwise("user"),
                end=pl.when(is_it, earlier > self.line).then(earlier.dt.truncate("1s")).otherwise("end"),
            )
            self.give(records=self.export())

    def prune(self):
        back = pl.select(pl.duration(minutes=self.random.choice([0, 30, 90]))).item()
        self.line = gt.Store(self.store).prune(before=self.now - back).until or self.line
        self.lines.append(self.line)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_history_equals_a_recomputation(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "FULL_ROWS", (1, 10_000)[seed // 2 % 2])
    centre = Centre(tmp_path, seed)
    events = [centre.give_late_rows, centre.correct_a_record, centre.prune] * (HOURS * 3600 // STEP // 3)
    centre.random.shuffle(events)
    while events:
        centre.go_on()
        events.pop()()
    centre.give_late_rows()

    jobs = centre.exports[-1] if centre.exports else None
    whole = gt.ingest(pl.concat(centre.accepted), tmp_path / "whole", jobs=jobs, slice_seconds=centre.slice_seconds)
    store = gt.Store(centre.store)
    # Samples can arrive next to pruned ones. Their job's sums follow, but a window that was closed does not.
    has_slower_activity = "mixed_rates" in QUIRKS[seed % 3]
    tables = (gt.characterize(store), gt.characterize(whole, recompute=True))
    assert_frame_equal(*tables, rel_tol=1e-4 if has_slower_activity else 1e-9, abs_tol=1e-12)
    # Nor do the last pruned rows of gpu_hours.
    is_at_a_line = pl.any_horizontal(
        False, *((pl.col("end") - line).abs() < pl.duration(minutes=1) for line in centre.lines)
    )
    kept, fresh = (
        each.gpu_hours().remove(is_at_a_line).sort("node", "gpu", "start").collect() for each in (store, whole)
    )
    assert_frame_equal(kept, fresh, rel_tol=1e-6)
    assert centre.rows_counted == centre.rows_refused
    assert store.verify() == []
