"""Add the quirks of real telemetry to tidy samples. Each quirk strikes one node, and leaves the work as it was."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import polars as pl

from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.core.schema import SECOND
from gputelemetry.simulate.counters import RESERVED_MIB, START, node_name
from gputelemetry.simulate.faults import PROFILING
from gputelemetry.simulate.samplers import INTERVAL_S
from gputelemetry.simulate.schedule import Run

QUIRKS = (
    "rate_change",
    "mixed_rates",
    "offset_counters",
    "swapped_cards",
    "returning_label",
    "left_running",
    "clock_step",
    "power_spikes",
)
MODELS = {40960: "NVIDIA A100-SXM4-40GB", 81920: "NVIDIA A100-SXM4-80GB"}
_KEYS = ("time_us", "ProducerName", "job_id", "gpu_id")
_SLOWER = 3
_OFFSET_US, _CLOCK_STEP_S = 3000, 45
_LIMIT_W, _SPIKE_W, _SWEEPS_PER_SPIKE = 400.0, 2500.0, 23


class Quirks:
    """These are the chosen quirks of one schedule. The first is on node 0, the next on node 1, and so on around."""

    def __init__(self, names: Iterable[str], runs: list[Run], nodes: int) -> None:
        self._node_of = {name: number % nodes for number, name in enumerate(names)}
        if unknown := [name for name in self._node_of if name not in QUIRKS]:
            raise TelemetryError(f"there is no quirk {quoted(unknown[0])}.", f"Give a list of {', '.join(QUIRKS)}.")
        self.runs = runs
        if len(own := self._runs_alone("returning_label")) > 2:
            first, again = own[0], own[2]
            self._replace(first, state="REQUEUED")
            self._replace(again, job_id=first.job_id, raw_id=first.raw_id, user=first.user, attempt=2)
        if len(own := self._runs_alone("left_running")) > 2:
            self._replace(own[1], state="RUNNING")

    def __bool__(self) -> bool:
        return bool(self._node_of)

    def swapped(self) -> tuple[int, int] | None:
        """Give the node that gets cards of 80 GB and the time at which it does; or None."""
        node = self._node_of.get("swapped_cards")
        return None if node is None else (node, self._midway("swapped_cards"))

    def applied_to(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Give a block of tidy rows as they are with the quirks."""
        time, free_mib = pl.col("time_us"), pl.col("fb_free")
        sweep = (time // SECOND - START) // INTERVAL_S
        is_skipped = sweep % _SLOWER != 0
        if "swapped_cards" in self._node_of:
            small, large = (capacity - RESERVED_MIB[capacity] for capacity in MODELS)
            is_large = self._since_midway("swapped_cards") | (pl.col("fb_used") + free_mib > small)
            rows = rows.with_columns(
                fb_free=pl.when(is_large).then(large - pl.col("fb_used")).otherwise(free_mib),
                gpu_model=pl.when(is_large).then(pl.lit(MODELS[81920])).otherwise(pl.lit(MODELS[40960])),
            )
        if "power_spikes" in self._node_of:  # LDMS names no model, so only this tells what the card can draw
            rows = rows.with_columns(power_mgmt_limit=pl.lit(_LIMIT_W))
        is_spike = self._on("power_spikes") & (sweep % _SWEEPS_PER_SPIKE == 1)
        rows = rows.filter(~(self._since_midway("rate_change") & is_skipped)).with_columns(
            pl.when(~(self._on("mixed_rates") & is_skipped)).then("gpu_utilization"),
            # Without the counter, energy has to come from the power readings.
            pl.when(~self._on("power_spikes")).then("total_energy_consumption"),
            power_usage=pl.when(is_spike).then(_SPIKE_W).otherwise("power_usage"),
            time_us=time - self._is_behind() * _CLOCK_STEP_S * SECOND,
        )
        is_split = self._on("offset_counters")
        later = rows.filter(is_split).select(*_KEYS, *PROFILING).with_columns(time + _OFFSET_US)
        return pl.concat([rows.with_columns(pl.when(~is_split).then(pl.col(PROFILING))), later], how="diagonal")

    def _runs_on(self, quirk: str) -> list[Run]:
        return [run for run in self.runs if self._node_of.get(quirk) in run.nodes]

    def _runs_alone(self, quirk: str) -> list[Run]:
        """List the runs that have all of the quirk's node and no other node, and are their job's only attempt."""
        own = (run for run in self._runs_on(quirk) if len(run.nodes) == 1 and not run.is_shared)
        return [run for run in own if run.attempt == 1 and run.state != "REQUEUED"]

    def _replace(self, old: Run, **changes: Any) -> None:
        self.runs = [replace(run, **changes) if run is old else run for run in self.runs]

    def _midway(self, quirk: str) -> int:
        """Give the start of the middle one of the runs on the quirk's node."""
        own = self._runs_on(quirk)
        return own[len(own) // 2].start if own else 0

    def _on(self, quirk: str) -> pl.Expr:
        node = self._node_of.get(quirk)
        return pl.col("ProducerName") == ("" if node is None else node_name(node))

    def _since(self, second: float) -> pl.Expr:
        return pl.col("time_us") >= (START + round(second)) * SECOND

    def _since_midway(self, quirk: str) -> pl.Expr:
        return self._on(quirk) & self._since(self._midway(quirk))

    def _is_behind(self) -> pl.Expr:
        """Tell the rows whose clock is behind: from the middle of the node's longest run until its end."""
        if not (own := self._runs_on("clock_step")):
            return pl.lit(False)
        run = max(own, key=lambda run: run.end - run.start)
        return self._on("clock_step") & self._since((run.start + run.end) / 2) & ~self._since(run.end)
