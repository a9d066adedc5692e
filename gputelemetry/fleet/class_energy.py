"""Do memory-bound jobs use more energy than compute-bound ones of the same size on the same GPUs?"""

import numpy as np
import polars as pl

from gputelemetry.fleet.workload import CLASSES, CannotTellError, capacity_gib, totals

FEWEST_JOBS = 10
_FEWEST_USERS = 30
_RATE = "energy_wh_per_gpu_hour"
_COLUMNS = ("bound", "user", "gpu_hours", "gpu_model", "hbm_capacity_mib", "activity_mean", "energy_j", _RATE)


def comparable(jobs: pl.DataFrame) -> pl.DataFrame:
    """Keep the classified jobs that have an energy, and add their `model` and their half decade of GPU-hours."""
    jobs = jobs.select(_COLUMNS).filter(pl.col("bound").is_in(CLASSES[:2]), pl.col(_RATE) > 0, pl.col("gpu_hours") > 0)
    if jobs.is_empty():
        raise CannotTellError("no job has both a class and an energy")
    # Slurm's name for a model often covers cards of different sizes.
    model = pl.concat_str("gpu_model", pl.format("{} GiB", capacity_gib()), separator=", ", ignore_nulls=True)
    return jobs.with_columns(
        model=model.replace("", "unknown"), gpu_hours_from=10 ** ((2 * pl.col("gpu_hours").log10()).floor() / 2)
    )


def _rates() -> list[pl.Expr]:
    shares = {"wh_per_gpu_hour_p25": 0.25, "wh_per_gpu_hour_median": 0.5, "wh_per_gpu_hour_p75": 0.75}
    return [*totals(), *(pl.col(_RATE).quantile(share, "linear").alias(name) for name, share in shares.items())]


def by_size(jobs: pl.DataFrame) -> pl.DataFrame:
    table = comparable(jobs).group_by("gpu_hours_from", "bound").agg(_rates()).sort("gpu_hours_from", "bound")
    return table.insert_column(1, (table["gpu_hours_from"] * 10**0.5).alias("gpu_hours_to"))


def by_model(jobs: pl.DataFrame) -> pl.DataFrame:
    return comparable(jobs).group_by("model", "bound").agg(_rates()).sort("model", "bound")


def ratio_near_roof(jobs: pl.DataFrame) -> pl.DataFrame:
    """Give the `ratio` among only the jobs that their roof really limits."""
    if (near := jobs.filter(pl.col("limiter").is_in(["compute", "bandwidth"]))).is_empty():
        raise CannotTellError("no job is known to run near a roof")
    return ratio(near)


def ratio_at_equal_activity(jobs: pl.DataFrame) -> pl.DataFrame:
    """Give the `ratio` with activity held equal too: in strata of a tenth, and within those by regression."""
    return ratio(jobs.drop_nulls("activity_mean"), holds_activity=True)


def ratio(jobs: pl.DataFrame, *, holds_activity: bool = False) -> pl.DataFrame:
    """Estimate memory-bound over compute-bound energy at equal GPU-hours, with a 95% confidence interval.

    Log energy per GPU-hour is regressed on the class and on log GPU-hours, within strata of GPU model and half a
    decade of GPU-hours. Only strata that have both classes count, so nothing is extrapolated.
    """
    from scipy.special import stdtrit

    activity = pl.col("activity_mean") * holds_activity
    stratum = ("model", "gpu_hours_from", "activity_band")
    shared = comparable(jobs).with_columns(activity_band=(10 * activity).floor().clip(0, 9))
    shared = shared.filter(pl.col("bound").n_unique().over(stratum) == 2)
    counts = {name: int((shared["bound"] == name).sum()) for name in CLASSES[:2]}
    if min(counts.values()) < FEWEST_JOBS:
        raise CannotTellError(
            f"too few jobs: it takes {FEWEST_JOBS} of each class at comparable GPU-hours on one model, and there are"
            f" {counts['memory']} memory-bound and {counts['compute']} compute-bound"
        )
    terms = (pl.col(_RATE).log(), (pl.col("bound") == "memory").cast(pl.Float64), pl.col("gpu_hours").log(), activity)
    centred = shared.select(term - term.mean().over(stratum) for term in terms).to_numpy()
    outcome, design = centred[:, 0], centred[:, 1:][:, centred[:, 1:].std(axis=0) > 1e-9]
    if np.linalg.matrix_rank(design, tol=1e-6) < design.shape[1]:
        raise CannotTellError("each class has its own GPU-hours or activity, so their effects cannot be told apart")
    weights = np.linalg.pinv(design)
    coefficients = weights @ outcome
    influence = weights[0] * (outcome - design @ coefficients)

    # One user's jobs are often one program run many times, so where there are enough users, they are the sample.
    by_user = shared["user"].n_unique() >= _FEWEST_USERS and not shared["user"].null_count()
    residual_df = shared.height - shared.n_unique(stratum) - design.shape[1]
    if by_user:
        influence = np.bincount(shared["user"].rank("dense").to_numpy() - 1, influence)
    units = len(influence)
    error = np.sqrt(np.square(influence).sum() * units / (units - 1) * (shared.height - 1) / residual_df)
    margin = stdtrit(min(units, *counts.values()) - 1, 0.975) * error
    estimate, low, high = np.exp(coefficients[0] + np.array([0, -margin, margin]))
    row = {"ratio": estimate, "low": low, "high": high, **{f"{name}_jobs": count for name, count in counts.items()}}
    return pl.DataFrame([row | {"errors_by": "user" if by_user else "job"}])
