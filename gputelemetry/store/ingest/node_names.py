"""Keep each node name of a store for one machine, from one ingest to the next."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import polars as pl

from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.readers.inputs import Input
from gputelemetry.readers.node_names import HOSTLESS_FILES, HostlessFile, refuse_two_domains, shared_nodes, table_of
from gputelemetry.store.state.snapshot import Snapshot
from gputelemetry.store.transaction import Transaction

HOSTS = pl.Schema({"host": pl.String()})


class NodeNames:
    """Names the node of a file that names no host: after the file, and where machines share that name, its folder."""

    def __init__(self, change: Transaction) -> None:
        self._change = change
        self._paths: dict[str, Path] = {}
        self._nodes = set(Snapshot(change.root, change.before).census(labels=False).gpus["node"])
        self._need_a_folder = {node.rpartition("/")[2] for node in self._nodes} - self._nodes

    @cached_property
    def _files(self) -> pl.DataFrame:
        return self._change.table("hostless_files", HOSTLESS_FILES)

    def given_to(self, inputs: Iterable[Input]) -> Iterable[Input]:
        return [self._named(item) for item in inputs] if isinstance(inputs, list) else inputs

    def _named(self, item: Input) -> Input:
        if not item.path:
            return item
        name, with_folder, _ = item.node_names
        node = with_folder if with_folder in self._nodes or name in self._need_a_folder else name
        self._paths[node] = item.path
        return replace(item, node=node)

    def must_be_longer(self, files: list[HostlessFile]) -> bool:
        """Tell whether files must be read again under longer node names. Raise an error if that cannot help."""
        if not files:
            return False
        shared = shared_nodes(new := table_of(files), pl.concat([self._files, new]))
        for node in sorted(shared):
            if node in self._nodes or "/" in node:
                raise TelemetryError(
                    f"this file and another name no host, and would both be the node {quoted(node)}; but they have"
                    " different samples for the same time.",
                    "Name each file after its node, as in node07.csv, or give it a hostname column.",
                    self._paths.get(node),
                )
        self._need_a_folder |= shared
        return bool(shared)

    def tables(self, hosts: set[str], files: list[HostlessFile]) -> dict[str, pl.DataFrame]:
        """Give the tables that tell later ingests of these hosts, and of these files without one."""
        tables = {}
        if hosts and not hosts <= (stored := set(self._change.table("hosts", HOSTS)["host"])):
            refuse_two_domains(stored | hosts)
            tables["hosts"] = pl.DataFrame({"host": sorted(stored | hosts)})
        if files:
            both = pl.concat([self._files, table_of(files)])
            tables["hostless_files"] = both.unique(["node", "first", "counters"], keep="last", maintain_order=True)
        return tables
