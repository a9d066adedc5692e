"""Show how one program's time falls with its number of GPUs, and how many GPUs are worth asking for."""

import polars as pl

from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.core.hardware import model_name
from gputelemetry.core.tally import counted

# The columns that are used: the job table's, and `working_s`. Only `gpus` and `duration_s` must be known.
RUNS = pl.Schema(
    {
        **dict.fromkeys(("job_id", "state", "gpu_model", "limiter"), pl.String()),
        **dict.fromkeys(("attempt", "gpus", "unused_gpus"), pl.Int32()),
        **dict.fromkeys(("duration_s", "working_s", "energy_j", "gpu_hours", "coverage"), pl.Float64()),
        **dict.fromkeys(("hours_startup", "hours_tail", "hours_unobserved"), pl.Float64()),
    }
)
_COLUMNS = (
    *("gpus", "duration_s", "speedup", "efficiency", "energy_j", "limiter", "recommended"),
    *("working_s", "working_speedup", "working_efficiency"),
)
_SUPERLINEAR_ABOVE = 1.15  # caches and noise can explain an efficiency a little above 1, but hardly more
_CUT_SHORT_ABOVE = 3  # efficiency: far beyond what caches give, so the likelier cause is a crash
_SUSPECT_SPEEDUP_BELOW = 0.5  # more GPUs seldom double a run's time, but a crash of the run on the fewest looks so
GAPS_BELOW = 0.9  # with less coverage, the missing samples distort a comparison of runs
_NAME = pl.coalesce("job_id", pl.lit("run"))
# Slurm's states, in full and as squeue's codes, and the words of people's own tables.
_FAILED = r"(?i)FAIL|CANCEL|TIME.?OUT|MEMORY|PREEMPT|REQUEUE|DEADLINE|CRASH|KILL|ABORT|ERROR|^(F|NF|CA|TO|OOM|PR)$"
_RUNNING = r"(?i)RUNNING|PENDING|SUSPENDED|^(R|PD)$"


def finished_runs(runs: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    """Give the runs that did all their work, from the fewest GPUs up, and notes that count the others."""
    state, gpu_seconds = pl.col("state").fill_null(""), pl.col("gpus") * pl.col("duration_s")
    # A run's GPU-seconds hardly fall as it gets more GPUs, so the least on any smaller count is the yardstick.
    least_so_far = pl.when(gpu_seconds > 0).then(gpu_seconds).cum_min().forward_fill()
    on_fewer = least_so_far.shift().gather(pl.col("gpus").rank("min") - 1)
    causes = {
        "not having run to the end": state.str.contains(_FAILED),
        "not having ended yet": state.str.contains(_RUNNING),
        "having ended too soon to have done the same work (a state of COMPLETED keeps a run)": (
            (state == "") & (gpu_seconds > 0) & (on_fewer > _CUT_SHORT_ABOVE * gpu_seconds)
        ),
    }
    runs, notes = runs.sort("gpus", maintain_order=True, nulls_last=True), []
    for cause, holds in causes.items():
        is_out = runs.select(holds.fill_null(False)).to_series()
        if (out := runs.filter(is_out)).height:
            counts = out["gpus"].drop_nulls().unique(maintain_order=True).to_list()
            notes.append(f"left out for {cause}: {counted(out.height, 'run')}{f', on {_gpus(counts)}' * bool(counts)}.")
        runs = runs.filter(~is_out)
    return runs, notes


def scaling_table(runs: pl.DataFrame, min_efficiency: float) -> tuple[pl.DataFrame, list[str]]:
    """Give a row for each run, and notes on what may mislead. `runs` are finished ones that pass `check_runs`."""
    working, duration = pl.col("working_s"), pl.col("duration_s")
    runs = runs.with_columns(working_s=pl.when(working > 0, working.is_finite()).then(working.clip(0, duration)))
    # One run's working time against another's whole duration would be no speed-up.
    runs = runs.with_columns(**_gains(duration, ""), **_gains(pl.when(~working.has_nulls()).then(working), "working_"))
    efficiency = pl.coalesce("working_efficiency", "efficiency")
    runs = runs.with_columns(recommended=pl.col("gpus") == largest_efficient(efficiency, min_efficiency))
    return runs.select(_COLUMNS), _doubts(runs)


def largest_efficient(efficiency: pl.Expr, min_efficiency: float) -> pl.Expr:
    """Give the largest GPU count that has the least efficiency."""
    is_efficient = efficiency.round(9) >= min_efficiency  # the last bits must not fail a run of exactly 70%
    return pl.col("gpus").filter(is_efficient).max()


def check_runs(runs: pl.DataFrame) -> None:
    """Refuse runs that are too few, lack a size or a duration, or share a GPU count."""
    if runs.height < 2:
        cure = "Give at least two finished runs of one program, on different numbers of GPUs."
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


def _gains(seconds: pl.Expr, prefix: str) -> dict[str, pl.Expr]:
    speedup = seconds.first() / seconds
    return {f"{prefix}speedup": speedup, f"{prefix}efficiency": speedup * pl.first("gpus") / pl.col("gpus")}


def _gpus(counts: list[int]) -> str:
    return f"{', '.join(map(str, counts))} GPU{'s' * (counts != [1])}"


def _doubts(runs: pl.DataFrame) -> list[str]:
    doubts = {
        "had no working time that could be told, so all are judged by their whole durations": (
            pl.col("working_s").is_null() & pl.col("working_s").is_not_null().any()
        ),
        "took over twice as long as that on the fewest. Did that one finish?": (
            (pl.col("speedup") < _SUSPECT_SPEEDUP_BELOW) & pl.first("state").is_null()
        ),
        "left some of them unused": pl.col("unused_gpus") > 0,
        "went faster than the added GPUs explain. Was the work the same?": (
            pl.coalesce("working_efficiency", "efficiency") > _SUPERLINEAR_ABOVE
        ),
        "had gaps in the samples, which lower the energy": (pl.col("coverage") < GAPS_BELOW) & (pl.col("energy_j") > 0),
    }
    notes = [
        f"the run{'s' * (len(counts) > 1)} on {_gpus(counts)} {doubt}" + "." * (not doubt.endswith("?"))
        for doubt, holds in doubts.items()
        if (counts := runs.filter(holds)["gpus"].to_list())
    ]
    if len(models := sorted({model_name(name) for name in runs["gpu_model"].drop_nulls()})) > 1:
        notes.append(f"the runs had different GPUs ({', '.join(map(quoted, models))}), which is in the speed-up too.")
    return notes
