"""Settle the node and the index of each series, from labels that may be absent or untrue."""

from collections.abc import Callable

import polars as pl

from gputelemetry.core.errors import quoted
from gputelemetry.readers.cards import at_one_time, join_moved_cards, split_shared_places
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.identity import GpuNumbers, gpu_indices, labels
from gputelemetry.samples.consolidate import card

LOOPBACK = r"localhost(\..*)?|127\.[\d.]+|0\.0\.0\.0|::1"  # every machine has these names
_IS_WHOLE_UUID = pl.col("card").str.contains(r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")


def placed(series: pl.DataFrame, find_stretches: Callable[[], pl.DataFrame], context: ReadContext) -> pl.DataFrame:
    """Settle the `node` and `gpu` of each series.

    `find_stretches` says when each has readings. That reads them all, so it is called only if labels disagree.
    """
    scraped = series["instance"].str.extract(r"^(?:\w+://)?(\[.*\]|[^/:]+)").str.strip_chars("[]")
    series = series.with_columns(
        card(),
        scraped=labels(scraped, "node", context.hosts if series["node"].has_nulls() else None),
        series=pl.int_range(pl.len(), dtype=pl.UInt32),
    )
    series = series.with_columns(node=_node(context.node))
    series = series.with_columns(_gpus(series, context))

    def stretches() -> pl.DataFrame:
        return find_stretches().join(series.drop_nulls("gpu"), on="series")

    def differs(name: str | pl.Expr, *within: str) -> bool:
        values = pl.col(name) if isinstance(name, str) else name
        return bool(series.drop_nulls(within).select((values.drop_nulls().n_unique().over(within) > 1).any()).item())

    if differs(pl.struct("node", "gpu"), "card"):
        # A made-up id such as GPU-0 may be on every node, unless all of its series come from one address.
        address = pl.col("scraped").cast(pl.String).fill_null("localhost")
        is_local = (address.n_unique().over("card") == 1) & ~address.str.contains(f"^({LOOPBACK})$")
        is_one_card = _IS_WHOLE_UUID | pl.col("card").is_in(series.filter(is_local)["card"].implode())
        series = join_moved_cards(series, stretches(), context.tally, also_at_one_time=is_one_card)
    if differs("cluster", "node") or differs("scraped", "node", "gpu"):
        _refuse_namesakes(stretches(), context)
    if differs("card", "node", "gpu"):
        series = _by_address(series, at_one_time(stretches(), "card"), context)
        series = split_shared_places(series, stretches(), context.tally)
    return series.drop("series", "card", "scraped", "instance", "cluster")


def _node(default: str) -> pl.Expr:
    """Choose each series' node. One without a host gets that of its UUID, so one GPU under two label sets stays one."""
    named, scraped = (
        pl.when(~pl.col(name).cast(pl.String).str.contains(f"^({LOOPBACK})$")).then(name)
        for name in ("node", "scraped")
    )
    has_one_host = pl.col("card").is_not_null() & (named.drop_nulls().n_unique().over("card") == 1)
    of_card = pl.when(has_one_host).then(named.first(ignore_nulls=True).over("card"))
    return pl.coalesce(named, of_card, scraped, "node", "scraped", pl.lit(default, pl.Categorical))


def _gpus(series: pl.DataFrame, context: ReadContext) -> pl.Series:
    gpus = gpu_indices(series["gpu"])
    if gpus.count():
        of_card = pl.when(pl.col("card").is_not_null()).then(
            pl.col("gpu").first(ignore_nulls=True).over("node", "card")
        )
        return series.with_columns(gpus).select(pl.coalesce("gpu", of_card)).to_series()
    for name in ("gpu_uuid", "pci_bus_id", "gpu"):
        if series[name].count():
            return GpuNumbers().by_id(series["node"], series[name])
    if context.options.gpus != 1:
        cause = "no label says which GPU a reading is from, so it may be a sum or mean of several."
        cure = "Keep the gpu label in the query, or name yours with --map LABEL=gpu. For one GPU, give --gpus 1."
        raise context.error(cause, cure)
    return gpus.fill_null(0)


def _refuse_namesakes(stretches: pl.DataFrame, context: ReadContext) -> None:
    """Raise an error if two machines have one host label, and no UUID shows that they are one."""
    cards = pl.col("card").drop_nulls().n_unique().over("node", "gpu")
    if (clashes := at_one_time(stretches.filter(cards != 1), "cluster", ("node",))).height:
        node, cluster = clashes.select("node", "cluster").row(0)
        cure = f"Ask the server for one cluster at a time, as with --selector 'cluster=\"{cluster}\"'."
        raise context.error(f"several clusters have a node {quoted(node)}.", cure)
    if (clashes := at_one_time(stretches.filter(cards == 0), "scraped")).height:
        node, gpu = clashes.select("node", "gpu").row(0)
        cause = f"GPU {gpu} of {quoted(node)} comes from several addresses at one time, and has no UUID."
        cure = "If they are several machines, give --map instance=node. If they are one, give --map instance=ignore."
        raise context.error(cause, cure)


def _by_address(series: pl.DataFrame, clashes: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    """Name nodes by the address that was scraped, where one host label is that of several machines."""
    is_mixed = pl.col("node").is_in(clashes["node"].implode()) & (pl.col("scraped").n_unique().over("node") > 1)
    for node in series.filter(is_mixed)["node"].head(1):
        context.note(f"several machines have the host label {quoted(node)}, so their nodes are named by instance.")
    address = pl.col("scraped").first(ignore_nulls=True).over("node", "card")
    address = pl.when(pl.col("card").is_null()).then("scraped").otherwise(address)
    return series.with_columns(node=pl.coalesce(pl.when(is_mixed).then(address), "node"))
