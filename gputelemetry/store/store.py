"""The store as users see it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy.ma  # noqa: F401 - or polars imports it during the first look-up, which then takes a third longer
import polars as pl

from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.errors import quoted, warn
from gputelemetry.core.schema import JOB_RECORDS, SAMPLES, conform, to_public
from gputelemetry.core.tally import Tally
from gputelemetry.files.paths import PathLike
from gputelemetry.jobs.lookup import one_job, samples_of_one
from gputelemetry.store.snapshot import Snapshot, on_whole_state
from gputelemetry.store.sql import run_query
from gputelemetry.store.verify import check_for_other_readers, drop_damage, find_damage


class Store:
    """A folder of samples and job records that `ingest` wrote. Each call reads its latest committed state.

    Attributes:
        path: The folder.
        summary: On the store that `ingest` returns, the account of that ingest; otherwise None.

    >>> store = gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt")
    >>> gt.characterize(gt.Store("store")).height
    36
    """

    def __init__(self, path: PathLike) -> None:
        check_arguments(Store.__init__, locals())
        self.path = Path(path).expanduser().absolute()
        self.summary: Tally | None = None
        Snapshot.latest(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        slices = Snapshot.latest(self.path).manifest.slices
        rows, size = sum(entry.rows for entry in slices), sum(entry.bytes for entry in slices)
        return f"<Store {str(self.path)!r}: {rows:,} samples, {size / 1e6:,.1f} MB>"

    def jobs(self) -> pl.DataFrame:
        """The job records, as `read_jobs` gives them.

        >>> store = gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt")
        >>> store.jobs().select("job_id", "user", "gpus").row(0)
        ('40000001', 'user008', 4)
        """
        return conform(on_whole_state(self.path, Snapshot.records), JOB_RECORDS)

    def trace(self, job_id: str | int, *, attempt: int | None = None) -> pl.DataFrame:
        """One job's samples, as `read` gives them. An array task is found by either of its ids.

        >>> store = gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt")
        >>> store.trace(40000026)["gpu"].unique().to_list()
        [0, 1, 2, 3]
        """

        check_arguments(Store.trace, locals())

        def read(snapshot: Snapshot) -> pl.DataFrame:
            return samples_of_one(snapshot, one_job(snapshot, job_id, attempt))

        samples = on_whole_state(self.path, read)
        if samples.is_empty():
            warn(f"job {quoted(job_id)} has no samples. Check that the dumps cover its nodes and time.")
        return samples

    def scan(self) -> pl.LazyFrame:
        """All samples, lazily. The frame stays usable through the next two ingests that change the store.

        >>> store = gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt")
        >>> store.scan().select(pl.col("node").n_unique()).collect().item()
        7
        """
        return on_whole_state(self.path, _scan)

    def sql(self, query: str, parameters: Sequence[object] | Mapping[str, object] | None = None) -> pl.DataFrame:
        """Run DuckDB SQL over the tables `samples` and `jobs`. Pass values as `parameters` for `?` or `$name`.

        >>> store = gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt")
        >>> store.sql("select count(distinct gpu) from samples where node = ?", ["nid001002"]).item()
        4
        """
        check_arguments(Store.sql, locals())
        return on_whole_state(self.path, lambda snapshot: run_query(snapshot, query, parameters))

    def verify(self, *, drop_damaged: bool = False) -> list[str]:
        """Check every file against its checksums, and describe each one that is damaged.

        With `drop_damaged`, those files leave the store. Ingesting the dumps again then fills the holes.

        >>> store = gt.ingest("data/sample/ldms", "store", jobs="data/sample/sacct.txt")
        >>> store.verify()
        []
        """
        damage = drop_damage(self.path) if drop_damaged else find_damage(Snapshot.latest(self.path))
        return [f"{error.path}: {error.cause}" for error in damage.values()]


def _scan(snapshot: Snapshot) -> pl.LazyFrame:
    empty = to_public(SAMPLES.to_frame()).select(snapshot.columns)
    if not snapshot.slices:
        return empty.lazy()
    check_for_other_readers(snapshot)
    paths = [part.path for part in snapshot.slices]
    return pl.scan_parquet(paths, schema=empty.schema, missing_columns="insert", glob=False, hive_partitioning=False)
