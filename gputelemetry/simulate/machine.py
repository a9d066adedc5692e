"""The simulated machine, and the files that it writes."""

import math
import os
import shutil
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
import polars as pl

from gputelemetry.core.errors import TelemetryError
from gputelemetry.core.schema import HOUR, SECOND
from gputelemetry.jobs.hostlist import compress
from gputelemetry.simulate.counters import FIRST_NODE, START, blocks, capacities_mib
from gputelemetry.simulate.quirks import Quirks
from gputelemetry.simulate.schedule import Run, schedule
from gputelemetry.simulate.truth import truth

_MARK = "SIMULATED.md"
_SACCT_HEADER = (
    "JobID|JobIDRaw|Cluster|User|Account|Partition|QOS|State|Start|End|ElapsedRaw|NNodes|NodeList|AllocTRES"
    "|Constraints|JobName"
)
_PROGRAMS = ("lattice_qcd", "molecular_dynamics", "dft_relax", "train_model", "plasma_pic", "climate_run")


class Machine:
    """Nodes of four A100s, a seventh of them with 80 GB, sampled every 10 s from 2026-03-01 on.

    Args:
        nodes: How many nodes. Perlmutter has 1,792.
        hours: How long it runs.
        seed: The same seed gives the same machine.
        faults: Whether the samples have gaps, sentinels and counter resets, and some jobs a hang or a
            fault of the hardware or the sampler.
        trouble: Multiplies the number of the jobs that have such a hang or fault, which is about 4%.
        sampled_hours: Stop the samples after this long, while the job records go on.
        quirks: What real telemetry does, each on one node: any of "rate_change", "mixed_rates", "offset_counters",
            "swapped_cards", "returning_label", "left_running", "clock_step" and "power_spikes".

    >>> machine = Machine(nodes=2, hours=1)
    >>> machine.write("simulated")
    >>> store = gt.ingest("simulated/ldms", "store", jobs="simulated/sacct.txt")
    >>> gt.characterize(store).height == machine.truth().height
    True
    """

    def __init__(
        self,
        *,
        nodes: int = 16,
        hours: float = 4,
        seed: int = 0,
        faults: bool = True,
        trouble: float = 1,
        sampled_hours: float | None = None,
        quirks: Iterable[str] = (),
    ) -> None:
        if not (1 <= nodes <= 100_000 and 0.1 <= hours <= 10_000 and seed >= 0):
            cause = f"cannot simulate {nodes} nodes for {hours:g} hours with seed {seed}."
            raise TelemetryError(cause, "Give 1 to 100,000 nodes, 0.1 to 10,000 hours and a seed of 0 or more.")
        self._nodes, self._span_s, self._seed, self._faults = nodes, math.ceil(hours * 3600), seed, faults
        self._sampled_s = min(self._span_s, math.ceil((sampled_hours or hours) * 3600))
        runs = schedule(np.random.default_rng([seed, 0]), nodes, self._span_s, trouble if faults else 0)
        self._quirks = Quirks(quirks, runs, nodes)
        self._runs = self._quirks.runs

    def frames(self) -> Iterator[pl.DataFrame]:
        """The samples, a few hundred thousand at a time, for `ingest` to take without any file between."""
        for rows in self._blocks():
            # The prefix tells the reader that these have DCGM's units.
            yield rows.rename({name: f"dcgm_{name}" for name in rows.columns[4:] if name != "gpu_model"})

    def truth(self) -> pl.DataFrame:
        """What the job table should say of each job, but for noise and gaps."""
        return truth(self._runs, capacities_mib(self._nodes), self._quirks.swapped())

    def sacct(self) -> str:
        """The job records, as `sacct -P` prints them with times in epoch seconds."""
        return "\n".join([_SACCT_HEADER, *(line for run in self._runs for line in _sacct_lines(run)), ""])

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Write `ldms/dcgm.<epoch>` for each hour, `sacct.txt` and `truth.csv`, replacing an earlier simulation."""
        folder = Path(folder)
        try:
            if folder.exists() and not (folder / _MARK).exists() and any(folder.iterdir()):
                raise TelemetryError("this folder has other files in it.", "Give a new or empty one.", folder)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _MARK).write_text(self._description())
            shutil.rmtree(folder / "ldms", ignore_errors=True)
            (folder / "ldms").mkdir()
            (folder / "sacct.txt").write_text(self.sacct())
            self.truth().with_columns(pl.col("findings").list.join(" ")).write_csv(
                folder / "truth.csv", float_precision=6
            )
            delivered = (rows for rows in self._blocks() if rows.height)
            for hour, parts in groupby(delivered, lambda rows: rows["time_us"][0] // HOUR):
                with (folder / "ldms" / f"dcgm.{hour * 3600}").open("wb") as file:
                    file.write(b"#")
                    file.flush()
                    for number, rows in enumerate(parts):
                        _as_store_csv(rows).write_csv(file, include_header=number == 0)
        except OSError as error:
            cause = f"cannot be written: {error.strerror or error}."
            raise TelemetryError(cause, "Check the path, the space and the permissions.", folder) from error

    def _blocks(self) -> Iterator[pl.DataFrame]:
        tidy = blocks(self._runs, self._nodes, self._sampled_s, self._seed, self._faults)
        return map(self._quirks.played, tidy) if self._quirks else tidy

    def _description(self) -> str:
        command = f"gputelemetry simulate DIR --nodes {self._nodes} --hours {self._span_s / 3600:g} --seed {self._seed}"
        return (
            f"# Simulated data\n\nNo real machine, job or user is in these files. They come from\n`{command}`.\n\n"
            "- `ldms/`: LDMS `store_csv` dumps, one for each hour.\n"
            "- `sacct.txt`: the job records.\n"
            "- `truth.csv`: what the simulator planted in each job.\n"
        )


def _as_store_csv(rows: pl.DataFrame) -> pl.DataFrame:
    seconds, microseconds = pl.col("time_us") // SECOND, pl.col("time_us") % SECOND
    return rows.select(
        pl.format("{}.{}", seconds, microseconds.cast(pl.String).str.zfill(6)).alias("Time"),
        microseconds.alias("Time_usec"),
        "ProducerName",
        "job_id",
        pl.lit(0).alias("app_id"),
        pl.exclude("time_us", "ProducerName", "job_id"),
    )


def _sacct_lines(run: Run) -> list[str]:
    gpus, nodes = len(run.gpus), len(run.nodes)
    hosts = compress("nid", [FIRST_NODE + node for node in run.nodes], 6)
    tres = f"billing={32 * gpus},cpu={32 * gpus},gres/gpu:a100={gpus},gres/gpu={gpus},node={nodes}"
    end = "Unknown" if run.state == "RUNNING" else START + run.end
    ran = f"{START + run.start}|{end}|{run.end - run.start}|{nodes}|{hosts}|{tres}"
    account, qos = f"m{run.user // 3:04}_g", "gpu_shared" if run.is_shared else "gpu_regular"
    return [
        f"{run.job_id}|{run.raw_id}|simulated|user{run.user:03}|{account}|gpu|{qos}|{run.state}|{ran}"
        f"|{run.constraints}|{_PROGRAMS[run.user % len(_PROGRAMS)]}",
        f"{run.job_id}.extern|{run.raw_id}.extern|simulated||{account}|||COMPLETED|{ran}||extern",
    ]
