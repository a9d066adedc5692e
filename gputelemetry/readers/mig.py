"""Fold the rows of MIG instances into one row for their card."""

import polars as pl

from gputelemetry.core.mig import Share, share_of_profile, share_that_weighs
from gputelemetry.core.schema import FRACTIONS, KEYS, LABELS
from gputelemetry.readers.context import ReadContext

MIG_COLUMNS = ("mig_id", "mig_profile")
# The driver has no utilization under MIG, whatever it prints; and an instance's capacity is not the card's.
_NOT_OF_INSTANCES = ("gpu_util", "mem_util", "hbm_total_mib", "hbm_free_mib", "hbm_reserved_mib", "job_id")


def folded(rows: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    """Fold MIG instances into their cards. Power counts once, memory adds up, and activity is weighted by share."""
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
    context.tally.rows_merged += rows.height - both.height
    context.note("MIG instances were folded into their cards, so the figures are each whole card's, not one job's.")
    if sized["compute"].has_nulls():
        context.note("some MIG instances have no size (GPU_I_PROFILE), so their activity was not used.")
    return both.select(cards.columns).cast(cards.schema)


def _with_shares(instances: pl.DataFrame) -> pl.DataFrame:
    """Add the fields of each instance's `Share`, which are null if its size is not known."""
    model = pl.col("gpu_model") if "gpu_model" in instances.columns else pl.lit(None)
    kinds = instances.select(pl.col("mig_profile").cast(pl.String), model=model.cast(pl.String))
    known = [(*kind, *share) for kind in kinds.unique().rows() if (share := share_of_profile(*kind))]
    shares = pl.DataFrame(known, {**kinds.schema, **dict.fromkeys(Share._fields, pl.Float64())}, orient="row")
    shares = kinds.join(shares, on=kinds.columns, how="left", nulls_equal=True, maintain_order="left")
    return instances.hstack(shares.select(Share._fields))


def _of_card(name: str) -> pl.Expr:
    if name in FRACTIONS:
        weighted = pl.col(name) * pl.col(share_that_weighs(name))
        return pl.when(~weighted.has_nulls()).then(weighted.sum().clip(upper_bound=1))
    if name == "hbm_used_mib":
        return pl.when(~pl.col(name).has_nulls()).then(pl.col(name).sum())
    return pl.col(name).first(ignore_nulls=True) if name in LABELS else pl.col(name).max()
