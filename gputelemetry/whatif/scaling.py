"""Show how one program's time falls with its number of GPUs, and how many GPUs are worth asking for."""

import polars as pl

from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.core.hardware import model_name
from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure, percent

# The columns of the job table that are used. Only `gpus` and `duration_s` must be known.
RUNS = pl.Schema(
    {
        **dict.fromkeys(("job_id", "state", "gpu_model", "limiter"), pl.String()),
        **dict.fromkeys(("gpus", "unused_gpus"), pl.Int32()),
        **dict.fromkeys(("duration_s", "energy_j", "gpu_hours", "hours_startup", "coverage"), pl.Float64()),
    }
)
_COLUMNS = ("gpus", "duration_s", "speedup", "efficiency", "energy_j", "limiter", "recommended")
_SUPERLINEAR_ABOVE = 1.15  # caches and noise can explain an efficiency a little above 1, but hardly more
_GAPS_BELOW = 0.9  # with less coverage, the missing energy distorts a comparison of runs
_NAME = pl.coalesce("job_id", pl.lit("run"))


def scaling_table(runs: pl.DataFrame, min_efficiency: float) -> tuple[pl.DataFrame, list[str]]:
    """Give a row for each run, from the fewest GPUs up, and notes on what may mislead.

    `runs` has the columns `RUNS`.
    """
    runs = runs.sort("gpus", maintain_order=True)
    _check(runs)
    runs = _with_efficiency(runs, min_efficiency)
    return runs.select(_COLUMNS), _doubts(runs) + _startup_note(runs, min_efficiency)


def _check(runs: pl.DataFrame) -> None:
    if runs.height < 2:
        cure = "Give at least two runs of one program, on different numbers of GPUs."
        raise TelemetryError(f"there is {'only one' if runs.height else 'no'} run, which is too few.", cure)
    is_known = (pl.col("gpus") > 0) & (pl.col("duration_s") > 0) & pl.col("duration_s").is_finite()
    if (unknown := runs.filter(~is_known.fill_null(False))).height:
        cause = f"{quoted(unknown.select(_NAME)[0, 0])} has no GPU count or no duration."
        raise TelemetryError(cause, "Leave that run out.")
    if (repeated := runs.filter(pl.col("gpus").is_duplicated())).height:
        equal = repeated.filter(pl.col("gpus") == pl.min("gpus"))
        names = ", ".join(map(quoted, equal["job_id"].drop_nulls().unique(maintain_order=True).head(3)))
        cause = f"{equal.height:,} runs have the same GPU count, {equal['gpus'][0]:,}{names and f', such as {names}'}."
        cure = "Give one run of one program for each count: name their files, or their jobs with --job. For two runs on"
        raise TelemetryError(cause, f"{cure} equal GPUs, use compare.")


def _with_efficiency(runs: pl.DataFrame, min_efficiency: float) -> pl.DataFrame:
    gpus, speedup = pl.col("gpus"), pl.first("duration_s") / pl.col("duration_s")
    efficiency = speedup * gpus.first() / gpus
    is_efficient = efficiency.round(9) >= min_efficiency  # the last bits must not fail a run of exactly 70%
    return runs.with_columns(
        speedup=speedup, efficiency=efficiency, recommended=gpus == gpus.filter(is_efficient).max()
    )


def _doubts(runs: pl.DataFrame) -> list[str]:
    did_not_finish = pl.col("state").str.contains("(?i)FAIL|CANCEL|TIMEOUT|MEMORY|PREEMPT|REQUEUE|RUNNING|DEADLINE")
    doubts = {
        "did not run to the end, and so did less work": did_not_finish,
        "left some of them unused": pl.col("unused_gpus") > 0,
        "went faster than the added GPUs explain. Was the work the same?": pl.col("efficiency") > _SUPERLINEAR_ABOVE,
        "had gaps in the samples, which lower the energy": (pl.col("coverage") < _GAPS_BELOW)
        & (pl.col("energy_j") > 0),
    }
    notes = [
        f"the run{'s' * (len(counts) > 1)} on {', '.join(map(str, counts))} GPU{'s' * (counts != [1])} {doubt}"
        + "." * (not doubt.endswith("?"))
        for doubt, holds in doubts.items()
        if (counts := runs.filter(holds)["gpus"].to_list())
    ]
    if len(models := sorted({model_name(name) for name in runs["gpu_model"].drop_nulls()})) > 1:
        notes.append(f"the runs had different GPUs ({', '.join(map(quoted, models))}), which is in the speed-up too.")
    return notes


def _startup_note(runs: pl.DataFrame, min_efficiency: float) -> list[str]:
    """Note if more GPUs would be recommended but for start-up, which makes a short trial understate the scaling."""
    duration = pl.col("duration_s")
    startup_s = duration * pl.col("hours_startup") / pl.col("gpu_hours")
    # A start-up that only some runs show is more likely a counter that missed their work.
    common_s = runs.select(startup_s.fill_null(0).min()).item()
    if not 0 < common_s < runs.select(duration.min()).item():
        return []
    longer = _with_efficiency(runs.with_columns(duration - common_s), min_efficiency).row(
        by_predicate=pl.col("recommended"), named=True
    )
    if longer["gpus"] == runs.filter("recommended")["gpus"].item():
        return []
    return [
        f"each run has at least {figure(common_s)} s of start-up, which more GPUs do not shorten. Without it,"
        f" {counted(longer['gpus'], 'GPU')} would be recommended, at an efficiency of {percent(longer['efficiency'])}."
        " If your real runs are longer than these, time longer ones."
    ]
