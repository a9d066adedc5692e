"""Make the simulated inputs of everything.py, at one size. Each is made when a case first asks for it."""

import shutil
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from shapes import Shape, write_records

import gputelemetry as gt

FIVE_MINUTE_TRACE = Path(__file__).resolve().parents[1] / "data/sample/one_job.csv"
ROWS_PER_NODE_HOUR = 4 * 360


@dataclass
class Inputs:
    """This holds the sizes of the inputs, and gives the inputs themselves as attributes."""

    name: str
    folder: Path
    shape: Shape
    hours: int  # of the store
    frame_rows: int
    trace_rows: int | None  # None takes the five-minute trace
    trace_files: int
    table_rows: int  # of the training tools' tables

    def _simulated(self, rows: int, nodes: int) -> pl.DataFrame:
        """Simulate about so many rows, in which a node runs about six jobs."""
        hours = max(rows / (nodes * ROWS_PER_NODE_HOUR), 0.1)
        return pl.concat(self.shape.machine(nodes=nodes, hours=hours, job_hours=hours / 32).frames())

    def _written(self, name: str, table: pl.DataFrame) -> Path:
        table.write_csv(self.folder / name)
        return self.folder / name

    # One job

    @cached_property
    def trace(self) -> Path:
        if self.trace_rows is None:
            return FIVE_MINUTE_TRACE
        return self._written("trace.csv", self._simulated(self.trace_rows, nodes=16).drop("job_id"))

    @cached_property
    def half_trace(self) -> Path:
        """A trace of the job in `trace`, on half of its GPUs."""
        rows = pl.read_csv(self.trace, infer_schema=False)
        return self._written("half.csv", rows.filter(pl.col("^gpu(_id)?$").is_in(["0", "1"])))

    @cached_property
    def phased_trace(self) -> Path:
        rows = pl.read_csv(self.trace, infer_schema=False)
        phase = pl.format("phase {}", pl.int_range(pl.len()) * 6 // pl.len() % 2)
        return self._written("phased.csv", rows.with_columns(phase=phase))

    @cached_property
    def traces(self) -> Path:
        (self.folder / "traces").mkdir()
        rows = pl.read_csv(FIVE_MINUTE_TRACE, infer_schema=False)
        for job in range(1, self.trace_files + 1):
            self._written(f"traces/{job}.csv", rows.with_columns(job_id=job))
        return self.folder / "traces"

    @cached_property
    def job(self) -> gt.JobProfile:
        return gt.classify(self.trace)

    @property
    def new_job(self) -> gt.JobProfile:
        """A profile that has not yet fetched its samples."""
        return gt.classify(self.trace)

    @cached_property
    def comparison(self) -> gt.Comparison:
        return gt.compare(self.job, self.job)

    @cached_property
    def scaling(self) -> pl.DataFrame:
        return gt.scaling(pl.DataFrame({"gpus": [1, 2, 4], "duration_s": [600, 400, 300]}))

    @cached_property
    def samples(self) -> pl.DataFrame:
        rows = self._simulated(self.frame_rows, nodes=max(round(self.frame_rows**0.5 / 20), 1))
        samples = gt.read(rows)
        print(f"  {self.name} frame: {samples.height:,} rows in {samples['job_id'].n_unique():,} groups", flush=True)
        return samples

    # A machine

    @cached_property
    def dumps(self) -> Path:
        """LDMS dumps, with the job records and the hour after in files beside their folder."""
        machine = self.shape.machine_with_an_hour_more(self.hours)
        machine.write(self.folder / "machine")
        last = max((dumps := self.folder / "machine/ldms").iterdir())
        write_records(machine, dumps.parent, now=int(last.suffix[1:]))
        last.rename(dumps.with_name("next.csv"))
        return dumps

    @property
    def sacct(self) -> Path:
        return self.dumps.with_name("sacct.txt")

    @property
    def next_hour(self) -> Path:
        return self.dumps.with_name("next.csv")

    @property
    def next_sacct(self) -> Path:
        return self.dumps.with_name("next-sacct.txt")

    @cached_property
    def store(self) -> gt.Store:
        return gt.ingest(self.dumps, self.folder / "store", jobs=self.sacct, progress=False)

    @property
    def store_copy(self) -> gt.Store:
        """A store that a case may change."""
        shutil.rmtree(self.folder / "copy", ignore_errors=True)
        return gt.Store(shutil.copytree(self.store, self.folder / "copy"))

    @cached_property
    def parquet(self) -> Path:
        """The store's samples as one plain file, for the rivals."""
        self.store.scan().sink_parquet(self.folder / "samples.parquet")
        return self.folder / "samples.parquet"

    @cached_property
    def table(self) -> pl.DataFrame:
        return gt.characterize(self.store, progress=False)

    @cached_property
    def table_file(self) -> Path:
        self.table.write_parquet(self.folder / "jobs.parquet")
        return self.folder / "jobs.parquet"

    @cached_property
    def study(self) -> gt.FleetStudy:
        return gt.study(self.store)

    @cached_property
    def job_id(self) -> str:
        """The job of median size among those that have samples and one attempt."""
        jobs = self.table.filter(pl.col("job_id").is_unique(), pl.col("coverage") > 0).sort("gpu_hours")
        return jobs["job_id"][jobs.height // 2]

    @cached_property
    def start(self) -> str:
        return self._hours_in(0)

    @cached_property
    def midway(self) -> str:
        return self._hours_in(max(self.hours // 2, 1))

    def _hours_in(self, hours: int) -> str:
        first = self.store.scan().select(pl.min("time").dt.truncate("1h")).collect().item()
        return (first + timedelta(hours=hours)).isoformat()

    @property
    def out(self) -> Path:
        """An empty folder."""
        shutil.rmtree(out := self.folder / "out", ignore_errors=True)
        out.mkdir()
        return out

    # Training

    def _uniform(self, low: float, high: float, count: int) -> np.ndarray:
        return np.random.default_rng([self.shape.seed, count, round(high)]).uniform(low, high, count)

    @cached_property
    def steps(self) -> Path:
        step, wait_s = np.arange(100 * self.table_rows), self._uniform(0, 0.2, 100 * self.table_rows)
        steps = {"epoch": step // 500, "step": step % 500, "wait_s": wait_s, "compute_s": 0.1, "workers": 2, "cores": 8}
        return self._written("steps.csv", pl.DataFrame(steps))

    @cached_property
    def trials(self) -> Path:
        workers = np.arange(self.table_rows) % 16
        return self._written("trials.csv", pl.DataFrame({"workers": workers, "throughput": 300 - 200 / (1 + workers)}))

    @cached_property
    def profile(self) -> Path:
        limit_w = self._uniform(100, 400, self.table_rows).round()
        profile = {"limit_w": limit_w, "time_s": 10 + 3000 / limit_w, "power_w": 0.9 * limit_w}
        return self._written("profile.csv", pl.DataFrame(profile))

    @cached_property
    def runs(self) -> Path:
        batch_size = self._uniform(1, 256, self.table_rows).round()
        peak_mib = 1000 + 120 * batch_size + self._uniform(0, 100, self.table_rows)
        return self._written("runs.csv", pl.DataFrame({"batch_size": batch_size, "peak_mib": peak_mib}))

    @cached_property
    def solo_jobs(self) -> Path:
        jobs = pl.DataFrame({"activity_mean": self._uniform(0.05, 0.9, self.table_rows), "gpu_hours": 8})
        jobs = jobs.with_columns(hbm_peak_mib=self._uniform(1000, 30000, self.table_rows)).with_row_index("job_id", 1)
        return self._written("solo.csv", jobs)

    @cached_property
    def power_model(self) -> gt.training.PowerModel:
        return gt.training.fit_power(self.profile)

    @cached_property
    def memory_model(self) -> gt.training.MemoryModel:
        return gt.training.fit_memory(self.runs)

    @property
    def collocation(self) -> gt.training.Collocation:
        return gt.training.collocate(self.solo_jobs, gpu=40960)

    @cached_property
    def recorder(self) -> gt.training.StepRecorder:
        list(recorder := gt.training.record(range(100 * self.table_rows)))
        return recorder

    @cached_property
    def epochs(self) -> pl.DataFrame:
        return gt.training.epochs(self.steps)

    @cached_property
    def advice(self) -> gt.training.WorkerAdvice:
        return gt.training.advise_workers(self.steps)

    @cached_property
    def sweep(self) -> gt.training.WorkerSweep:
        return gt.training.choose_workers(self.trials)
