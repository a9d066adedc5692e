"""Hold years of job records in little memory, and hand them out in batches that never divide a job."""

from collections.abc import Iterator, Sequence
from io import BytesIO

import polars as pl

from gputelemetry.core.schema import FOREVER
from gputelemetry.records.gpu_log import whole_job_id

ROWS_PER_BLOCK = 100_000  # reading a record takes some 3 kB, and keeping it packed 40 bytes
_ROWS_WORTH_PACKING = 20_000
IDS = (whole_job_id(), pl.coalesce("job_id_raw", whole_job_id()))  # records that share either may be of one job


class Packed:
    """A table that is kept compressed, if it is large."""

    def __init__(self, table: pl.DataFrame) -> None:
        self.columns, self.height = tuple(table.columns), table.height
        self._content: pl.DataFrame | bytes = table
        if table.height >= _ROWS_WORTH_PACKING:
            table.write_parquet(packed := BytesIO(), compression="lz4", statistics=False)
            self._content = packed.getvalue()

    def table(self, columns: list[str] | None = None) -> pl.DataFrame:
        if isinstance(self._content, bytes):
            return pl.read_parquet(self._content, columns=columns)
        return self._content if columns is None else self._content[columns]


def in_blocks(fields: pl.DataFrame) -> list[Packed]:
    """Cut a long table of Slurm's fields into blocks.

    Other tables can have several rows for a job, so they stay whole.
    """
    is_long = "alloctres" in fields.columns and fields.height > ROWS_PER_BLOCK
    return [Packed(block) for block in (fields.iter_slices(ROWS_PER_BLOCK) if is_long else [fields])]


def in_batches(blocks: Sequence[Packed]) -> Iterator[pl.DataFrame]:
    """Regroup blocks of records by the time at which each job first ran. Within a batch, their order stays."""
    if sum(block.height for block in blocks) <= ROWS_PER_BLOCK:
        yield pl.concat(block.table() for block in blocks)
        return
    by_id, by_raw_id = (ids.hash() for ids in IDS)
    start = pl.col("start").cast(pl.Int64).fill_null(FOREVER)
    keys = pl.concat(
        block.table(["job_id", "job_id_raw", "start"]).select(
            start, id=by_id, raw=by_raw_id, block=pl.lit(at, pl.Int32)
        )
        for at, block in enumerate(blocks)
    )
    # An array task has an id of its array and one of its own, and other sources may know either alone.
    for link in ("id", "raw", "id"):
        keys = keys.with_columns(pl.min("start").over(link))
    borders = keys["start"].sort().gather_every(ROWS_PER_BLOCK, offset=ROWS_PER_BLOCK).unique().sort()
    batch_of = keys.select("block", batch=borders.search_sorted(keys["start"], "right")).partition_by(
        "block", as_dict=True
    )
    del keys
    for batch in range(len(borders) + 1):
        wanted = ((blocks[at], rows["batch"] == batch) for (at,), rows in batch_of.items())
        if parts := [block.table().filter(is_in) for block, is_in in wanted if is_in.any()]:
            yield pl.concat(parts, rechunk=True)
