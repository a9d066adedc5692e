"""Whatever happens to a store, its history equals what one reading of all the accepted data gives.

Where a record changes after its time was pruned, the job's hours still do, and what cannot be known is null.
"""

import random
from datetime import timedelta

import polars as pl
import pytest
from helpers import SEEDS
from polars.testing import assert_frame_equal

import gputelemetry as gt
from gputelemetry.simulate import Machine
from gputelemetry.store.ingest import slice_plans

QUIRKS = [[], ["swapped_cards", "returning_label", "rate_change"], ["mixed_rates", "left_running"]]
HOURS = 6
STEP = timedelta(minutes=40)  # between ingests, so that they end within hours
MINUTE, YEAR = timedelta(minutes=1), timedelta(days=365)
FACTS = ["cluster", "job_id", "attempt", "start", "end", "user", "state", "nodes", "gpus", "duration_s", "gpu_hours"]
START, END = pl.col("start"), pl.col("end")


class Centre:
    """A simulated machine whose samples and records reach a store bit by bit, and not always in order or right."""

    def __init__(self, folder, seed):
        self.random, self.store = random.Random(seed), folder / "store"
        self.has_records, self.slice_seconds = seed % 4 != 2, (3600, 1800, 7200)[seed // 3 % 3]
        Machine(nodes=4, hours=HOURS, seed=seed, quirks=QUIRKS[seed % 3], jitter=0.05 * (seed % 2), loss=0.01).write(
            folder / "dumps"
        )
        self.samples = gt.read(folder / "dumps/ldms")
        self.records = gt.read_jobs(folder / "dumps/sacct.txt").drop("attempt")
        self.nodes = self.samples["node"].unique().sort().to_list()
        self.now = self.start = self.samples["time"].min().replace(second=0, microsecond=0)
        self.line, self.late, self.lines = self.start, [], []
        self.accepted, self.rows_refused, self.rows_counted = [], 0, 0
        self.settings, self.remeasured_at = gt.Settings(), self.start
        self.given, self.unsure = None, []  # the last export; and stretches whose records changed after a prune
        self.withheld = self.random.sample(self.records["job_id"].to_list(), min(self.records.height // 2, seed % 5))
        # A node's sampler is down for two hours, while its jobs go on.
        since = self.start + self.random.randrange(30, 180) * MINUTE
        is_down = (pl.col("node") == self.nodes[0]) & pl.col("time").is_between(since, since + 120 * MINUTE)
        self.samples, self.outage = self.samples.remove(is_down), since

    def give(self, samples=None, records=None, **options):
        store = gt.ingest(
            [] if samples is None else samples, self.store, jobs=records, slice_seconds=self.slice_seconds, **options
        )
        self.rows_counted += store.summary.rows_set_aside["their time has been pruned"]
        if samples is not None:
            self.accepted.append(samples.filter(pl.col("time").is_between(self.line, self.now + YEAR / 2)))
            self.rows_refused += samples.filter(pl.col("time") < self.line).height
        if records is not None:
            self.note_changes(records)

    def note_changes(self, records):
        old, new = (
            each.filter(START < self.line).select(
                "job_id", "start", pl.col("hosts").list.join(","), END.fill_null(self.line).clip(None, self.line)
            )
            for each in (records.clear() if self.given is None else self.given, records)
        )
        self.unsure += set(old.rows()) ^ set(new.rows())
        self.given = records

    def export(self):
        """As sacct gives them now: without the ends that are still to come."""
        has_ended = END <= self.now
        records = self.records.filter(START < self.now, ~pl.col("job_id").is_in(self.withheld)).with_columns(
            pl.when(has_ended).then("end"),
            state=pl.when(has_ended).then("state").otherwise(pl.lit("RUNNING")),
            elapsedraw=(pl.min_horizontal(END, pl.lit(self.now)) - START).dt.total_seconds(),
        )
        return records if self.has_records and records.height else None

    def go_on(self):
        since, self.now = self.now, self.now + STEP
        new = self.samples.filter(pl.col("time").is_between(since, self.now, closed="left"))
        is_late = pl.col("node") == self.random.choice(self.nodes)
        is_late &= pl.col("time").dt.minute().is_between(10, self.random.choice([0, 15, 60]))
        self.late += [rows] if (rows := new.filter(is_late)).height else []
        self.give(new.filter(~is_late), self.export())

    def give_late_rows(self):
        if self.late:
            self.give(self.late.pop(self.random.randrange(len(self.late))))

    def give_late_records(self):
        self.withheld = []
        self.give(records=self.export())

    def correct_a_record(self):
        """It gets another user; and shrinks, grows, or moves in time or to another node."""
        ended = self.records.with_row_index().filter(END <= self.now, pl.len().over("job_id") == 1)
        if self.has_records and ended.height:
            is_it, third = pl.row_index() == self.random.choice(ended["index"].to_list()), (END - START) / 3
            changes = self.random.choice(
                [
                    {},
                    {"end": END - third},
                    {"end": END + 6 * third},
                    {"start": START + third, "end": END + third},
                    {"hosts": pl.when(pl.col("nodes") == 1).then(pl.lit([self.nodes[1]])).otherwise("hosts")},
                ]
            )
            changes = {
                name: pl.when(is_it).then(value).otherwise(name)
                for name, value in (changes | {"user": pl.lit("new")}).items()
            }
            self.records = self.records.with_columns(**changes).with_columns(pl.col("start", "end").dt.truncate("1s"))
            self.records = self.records.with_columns(end=pl.when(is_it).then(END.clip(None, self.now)).otherwise(END))
            self.give(records=self.export())

    def give_stray_times(self):
        strays = self.samples.head(2).with_columns(pl.col("time") + pl.Series([YEAR * 10, YEAR * 30]))
        self.give(strays)

    def change_a_setting(self):
        name, value = self.random.choice(
            [("window_s", 120), ("used_above", 0.01), ("price_per_kwh", 0.2), ("pue", 1.2)]
        )
        self.settings = gt.Settings(**vars(self.settings) | {name: value})
        self.remeasured_at = self.line if name in ("window_s", "used_above") else self.remeasured_at
        self.give(method=gt.Settings(**{name: value}))

    def prune(self):
        store, force = gt.Store(self.store), self.random.random() < 0.7
        self.line = store.prune(keep=self.random.choice([0, 30, 90]) * MINUTE, force=force).until or self.line
        self.lines.append(self.line)


@pytest.mark.parametrize("seed", sorted({*SEEDS, 16, 17, 45}))
def test_the_history_equals_a_recomputation(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(slice_plans, "FULL_ROWS", (1, 10_000)[seed // 2 % 2])
    centre = Centre(tmp_path, seed)
    events = [centre.give_late_rows, centre.correct_a_record, centre.prune] * 3
    events += [centre.give_late_records, centre.give_stray_times, centre.change_a_setting]
    centre.random.shuffle(events)
    for step in range(HOURS * 60 * MINUTE // STEP):
        centre.go_on()
        for _ in range(1 + step % 3 // 2):
            events.pop()()
    centre.give_late_rows()

    options = {"jobs": centre.given, "slice_seconds": centre.slice_seconds, "method": centre.settings}
    whole, store = gt.ingest(pl.concat(centre.accepted), tmp_path / "whole", **options), gt.Store(centre.store)
    kept, fresh = gt.characterize(store), gt.characterize(whole, recompute=True)
    assert store.settings == centre.settings
    assert_frame_equal(kept.select(FACTS), fresh.select(FACTS), rel_tol=1e-9)

    changed = pl.any_horizontal(
        False, *((START < span[-1] + MINUTE) & (END > span[1] - MINUTE) for span in centre.unsure)
    )
    is_sure = fresh.select((START >= centre.line) | (~changed & (START >= centre.remeasured_at))).to_series()
    # Samples can arrive next to pruned ones. Their job's sums follow, but a window that was closed does not.
    has_late_neighbours = (START < centre.line) & ("mixed_rates" in QUIRKS[seed % 3] or END > centre.outage)
    for rows, tolerance in ((~has_late_neighbours, 1e-9), (has_late_neighbours, 2e-4)):
        assert_frame_equal(*(each.filter(is_sure, rows) for each in (kept, fresh)), rel_tol=tolerance, abs_tol=1e-12)
    for row, true in zip(kept.filter(~is_sure).to_dicts(), fresh.filter(~is_sure).to_dicts(), strict=True):
        assert_has_only_its_own_sums(row, true, centre.line)

    # Nor do the last pruned rows of gpu_hours.
    is_at_a_line = pl.any_horizontal(False, *((END - line).abs() < MINUTE for line in centre.lines))
    # And a job that is pruned during an outage may have held its GPUs for the rest of that hour, or not.
    is_at_a_line |= (pl.col("node") == centre.nodes[0]) & (pl.col("hour") == centre.outage.replace(minute=0))
    in_a_changed_hour = pl.any_horizontal(
        False, *(pl.col("hour").is_between(span[1] - 60 * MINUTE, span[-1]) for span in centre.unsure)
    )
    kept, fresh = (each.gpu_hours().sort("node", "gpu", "start", "end").collect() for each in (store, whole))
    assert_frame_equal(*(each.remove(is_at_a_line | in_a_changed_hour) for each in (kept, fresh)), rel_tol=1e-6)
    assert kept["busy_hours"].sum() == pytest.approx(fresh["busy_hours"].sum(), rel=0.01)
    # A row is missing where a stretch has no samples, so only hours that were sampled throughout can be compared.
    is_sampled = (pl.sum("observed_hours").over("node", "gpu", "hour") > 0.99) & (
        pl.sum("gpu_hours").over("node", "gpu", "hour") > 0.9999
    )
    both = fresh.filter(is_sampled).join(kept.filter(is_sampled), on=["node", "gpu", "hour"], how="semi")
    held = (
        each.join(both, on=["node", "gpu", "hour"], how="semi")
        .group_by("job_id", "hour")
        .agg(pl.sum("gpu_hours"))
        .filter(pl.col("gpu_hours") > 0.02)
        .sort("job_id", "hour")
        for each in (kept, fresh)
    )
    assert_frame_equal(*held, abs_tol=0.01)
    assert centre.rows_counted == centre.rows_refused
    assert store.verify() == []


def assert_has_only_its_own_sums(row, true, line):
    """It has those of all its samples, or of its samples from some line on, or none."""
    assert row["coverage"] is None or row["coverage"] <= true["coverage"] + 0.03
    if row["activity_mean"] is None:
        assert true["activity_mean"] is None or row["end"] <= line or not row["coverage"]
    elif row["coverage"] > true["coverage"] - 0.01:
        assert row["activity_mean"] == pytest.approx(true["activity_mean"], abs=0.03)
    else:
        assert row["activity_mean"] * row["coverage"] <= true["activity_mean"] * true["coverage"] + 0.02
