"""A file that is still being written can end in the middle of a line. Its record counts only until it is whole."""

import polars as pl

from gputelemetry.jobs.context import IS_LOG


def without_superseded(rows: pl.DataFrame) -> pl.DataFrame:
    """Drop each row that has a `cut_field`, if another `export` has the same record whole, or has it again."""
    if not rows["cut_field"].count():
        return rows
    keys = rows.with_row_index("row").select(
        "row", "export", "cut_field", "start", "end", "cluster", "authority", "gpu_ids", jobid="job_id"
    )
    cut = keys.drop_nulls("cut_field")
    pairs = pl.concat(
        [
            cut.join(keys, on="jobid", coalesce=False),
            cut.filter(pl.col("cut_field") == "jobid").join(keys, on="start", coalesce=False),
        ]
    )
    is_later = pl.col("export_right") > pl.col("export")
    # A log has several entries for one job and moment: for each node, or even for each GPU.
    own_ids = pl.col("gpu_ids").list.set_difference("gpu_ids_right").list.join(" ")
    names_no_others = pl.col("gpu_ids_right").list.join(" ").str.contains(own_ids, literal=True)
    superseded = pairs.filter(
        *map(_fits, ("jobid", "cluster")),
        pl.col("authority") == pl.col("authority_right"),
        ~IS_LOG | names_no_others | (is_later & (pl.col("cut_field") == "nodelist")),
        (pl.col("start") == pl.col("start_right")).fill_null(True),
        pl.col("end").is_null() | pl.col("end_right").is_not_null(),
        is_later | (pl.col("cut_field_right").is_null() & (pl.col("jobid") == pl.col("jobid_right"))),
    )
    return rows.filter(~pl.int_range(pl.len(), dtype=pl.UInt32).is_in(superseded["row"].implode()))


def _fits(field: str) -> pl.Expr:
    own, other = pl.col(field), pl.col(f"{field}_right")
    return own.is_null() | (own == other) | ((pl.col("cut_field") == field) & other.str.starts_with(own))
