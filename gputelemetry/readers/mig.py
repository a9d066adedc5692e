"""Fold the rows of MIG instances into one row for their card."""

import polars as pl

from gputelemetry.core.hardware import find_model
from gputelemetry.core.schema import FRACTIONS, KEYS, LABELS
from gputelemetry.readers.context import ReadContext

MIG_COLUMNS = ("mig_id", "mig_profile")
_PROFILE = r"(\d+)g\.(\d+)gb"  # 3g.20gb: three compute slices and 20 GB
_FOUR_SLICES = r"\bA30\b|RTX.PRO.6000"  # the other cards have seven
# The driver has no utilization under MIG, whatever it prints; and an instance's capacity is not the card's.
_NOT_OF_INSTANCES = ("gpu_util", "mem_util", "hbm_total_mib", "hbm_free_mib", "job_id")


def folded(rows: pl.DataFrame, reading: ReadContext) -> pl.DataFrame:
    """Power counts once, memory adds up, and activity is weighted by each instance's share of the card."""
    if not set(MIG_COLUMNS) & set(rows.columns):
        return rows
    rows = rows.with_columns(
        pl.lit(None, pl.Categorical).alias(name) for name in MIG_COLUMNS if name not in rows.columns
    )
    is_instance = pl.any_horizontal(pl.col(MIG_COLUMNS).is_not_null())
    cards, instances = rows.filter(~is_instance).drop(MIG_COLUMNS), rows.filter(is_instance)
    if instances.is_empty():
        return cards
    values = [name for name in cards.columns if name not in KEYS]
    sized = _with_shares(instances.unique([*KEYS, *MIG_COLUMNS], keep="first"))
    wholes = sized.group_by(*KEYS).agg(_of_card(name).alias(name) for name in values if name not in _NOT_OF_INSTANCES)

    # Where the card has a row of its own, that row knows best.
    both = cards.join(wholes, on=list(KEYS), how="full", coalesce=True, suffix="_folded")
    both = both.with_columns(pl.coalesce(name, f"{name}_folded") for name in values if name in wholes.columns)
    reading.tally.rows_merged += rows.height - both.height
    reading.note("MIG instances were folded into their cards, so the figures are each whole card's, not one job's.")
    if sized["compute_share"].has_nulls():
        reading.note("some MIG instances have no size (GPU_I_PROFILE), so their activity was not used.")
    return both.select(cards.columns).cast(cards.schema)


def _with_shares(instances: pl.DataFrame) -> pl.DataFrame:
    has_model = "gpu_model" in instances.columns
    model = pl.col("gpu_model").cast(pl.String) if has_model else pl.lit("")
    names = instances.select(model.unique().drop_nulls()).to_series()
    card_gb = {name: known.hbm_mib / 1024 for name in names if (known := find_model(name))}
    slices, gb = (pl.col("mig_profile").cast(pl.String).str.extract(_PROFILE, at).cast(pl.Float64) for at in (1, 2))
    has_four = model.str.contains(_FOUR_SLICES).fill_null(False)
    # Memory comes in eighths. Unless the card's size tells otherwise, 3 and 7 slices get one eighth more.
    usual_eighths = pl.when(has_four).then(2 * slices).otherwise(slices + slices.is_in([3.0, 7.0]))
    eighths = (8 * gb / model.replace_strict(card_gb, default=None, return_dtype=pl.Float64)).round()
    return instances.with_columns(
        compute_share=slices / pl.when(has_four).then(4).otherwise(7),
        memory_share=eighths.fill_null(usual_eighths) / 8,
    )


def _of_card(name: str) -> pl.Expr:
    if name in FRACTIONS:
        weighted = pl.col(name) * pl.col("memory_share" if name == "dram_active" else "compute_share")
        return pl.when(~weighted.has_nulls()).then(weighted.sum().clip(upper_bound=1))
    if name == "hbm_used_mib":
        return pl.when(~pl.col(name).has_nulls()).then(pl.col(name).sum())
    return pl.col(name).first(ignore_nulls=True) if name in LABELS else pl.col(name).max()
