"""Remove samples that were wrong, and all that was made of them, so that they can be given again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.core.schema import as_datetime
from gputelemetry.core.text import short_host, shown_time
from gputelemetry.readers.node_names import HOSTLESS_FILES
from gputelemetry.store.draft import Draft
from gputelemetry.store.ingest import ledger
from gputelemetry.store.ingest.node_names import HOSTS
from gputelemetry.store.removal import Removal
from gputelemetry.store.state.manifest import SliceEntry
from gputelemetry.store.state.slices import SliceFile, write_slice
from gputelemetry.store.state.snapshot import Snapshot
from gputelemetry.store.transaction import Transaction, transaction


@dataclass(frozen=True)
class Selection:
    """The samples from `since` up to but not including `until`, of some `nodes` or of all."""

    since: int
    until: int
    nodes: Sequence[str] | None

    @property
    def is_on_nodes(self) -> pl.Expr:
        return pl.lit(True) if self.nodes is None else pl.col("node").cast(pl.String).is_in(list(self.nodes))

    def check(self, store: Snapshot) -> None:
        if self.until <= self.since:
            cure = "Give the first time to erase, and the first to keep."
            raise TelemetryError("--until is not after --since.", cure)
        if (line := store.pruned_before) is not None and self.since < line:
            raise TelemetryError(
                f"the samples before {shown_time(line)} were pruned, and what was made of them cannot be made again.",
                f"Erase from --since {as_datetime(line).isoformat()} on, or start a new store.",
            )
        if self.nodes is not None and not self.nodes:
            raise TelemetryError("no node is named.", "Name some, or leave --node out to erase on all.")
        known = store.census(labels=False).gpus["node"].unique().sort()
        if unknown := [node for node in self.nodes or () if node not in known]:
            cure = f"Its nodes include {', '.join(map(quoted, known.head(3)))}." if len(known) else "Check the path."
            raise TelemetryError(f"the store has no node {quoted(unknown[0])}.", cure)

    def left_of(self, part: SliceFile) -> tuple[int, pl.DataFrame | None]:
        """Count the samples of a slice that stay; and unless that is none or all of them, also give those samples."""
        if part.end <= self.since or part.start >= self.until:
            return part.entry.rows, None
        if self.nodes is None and self.since <= part.start and part.end <= self.until:
            return 0, None
        goes = pl.col("time").is_between(self.since, self.until, closed="left") & self.is_on_nodes
        left = pl.concat((frame.filter(~goes) for frame in part.frames()), rechunk=True)
        return left.height, left if 0 < left.height < part.entry.rows else None


def erasable(selection: Selection, store: Snapshot) -> Removal:
    selection.check(store)
    return _removal([(part.entry, selection.left_of(part)[0]) for part in store.slices], selection)


def _removal(rows_left: list[tuple[SliceEntry, int]], selection: Selection) -> Removal:
    samples = sum(entry.rows - left for entry, left in rows_left)
    size = sum(entry.bytes * (entry.rows - left) // entry.rows for entry, left in rows_left)
    return Removal(samples, size, as_datetime(selection.until), as_datetime(selection.since)) if samples else Removal()


def erase(root: Path, selection: Selection, wait: float) -> Removal:
    with transaction(root, wait, uses_reserve=True) as change:
        selection.check(store := Snapshot(root, change.before))
        slices, rows_left = [], []
        for part in store.slices:
            count, left = selection.left_of(part)
            rows_left.append((part.entry, count))
            if left is not None:
                filled = [column for column in left if column.count()]
                slices.append(write_slice(root, part.start, part.end, pl.DataFrame(filled)))
            elif count:
                slices.append(part.entry)
        if (removal := _removal(rows_left, selection)).samples:
            is_new = not slices and change.before.pruned_before is None
            interval = None if is_new else change.before.default_interval
            after = replace(change.before, slices=slices, default_interval=interval)
            erased = Draft(root, change.before).update(after, _forgetting(change, selection, store))
            change.commit(erased.manifest, frees_space=True)
        return removal


def _forgetting(change: Transaction, selection: Selection, store: Snapshot) -> dict[str, pl.DataFrame]:
    """Give the tables by which an ingest would skip or refuse the erased samples, without their entries."""
    first, last = pl.col("first"), pl.col("last")
    nodes = store.census(labels=False).gpus.group_by("node").agg(first.min(), last.max())
    gone = set(nodes.filter(selection.is_on_nodes, first >= selection.since, last < selection.until)["node"])
    hosts = [host for host in change.table("hosts", HOSTS)["host"] if short_host(host) not in gone]
    is_erased = selection.is_on_nodes & (first < selection.until) & (last >= selection.since)
    # The ledger does not know which times a file had, so every one is read again. Only its headers are kept.
    headers = change.table("ledger", ledger.SCHEMA).drop_nulls("header")
    return {
        "ledger": headers.with_columns(modified_ns=pl.lit(-1, pl.Int64), offset=pl.lit(None, pl.Int64)),
        "hosts": pl.DataFrame({"host": hosts}, HOSTS),
        "hostless_files": change.table("hostless_files", HOSTLESS_FILES).filter(~is_erased),
    }
