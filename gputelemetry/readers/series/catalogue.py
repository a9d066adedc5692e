"""The series of one input: which counter each is, and which GPU it is from."""

from collections.abc import Mapping

import polars as pl

from gputelemetry.core.errors import NotTelemetryError, quoted
from gputelemetry.core.schema import LABELS
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.headers import Column
from gputelemetry.readers.identity import GpuNumbers, gpu_indices, labels
from gputelemetry.readers.mapping import MAP_CURE
from gputelemetry.readers.mig import MIG_COLUMNS
from gputelemetry.readers.series.labels import NAME

UNUSED = -1
_UNNAMED = "value"
_ROLES = ("node", "instance", "gpu", *LABELS, *MIG_COLUMNS)
_SCRAPER_LABELS = ("job", "instance", "replica", "prometheus", "prometheus_replica")


class Catalogue:
    """Numbers series as they turn up. `counters` lists the metrics that we use, and `counter_of` each series'."""

    def __init__(self, context: ReadContext) -> None:
        self.counters: list[Column] = []
        self.counter_of: list[int] = []
        self._context = context
        self._counter_numbers: dict[str, int] = {}
        self._roles: dict[tuple[str, ...], dict[str, str]] = {}
        self._numbers: dict[tuple[object, ...], int] = {}

    def number(self, labelled: Mapping[str, str]) -> int:
        """The number of the series with these labels, or `UNUSED`. Labels that we do not use tell none apart."""
        counter = self._counter(labelled.get(NAME) or _UNNAMED)
        if counter == UNUSED:
            return UNUSED
        keys = tuple(key for key, value in labelled.items() if value and key != NAME)
        if keys not in self._roles:
            self._roles[keys] = {role: column.header for role, column in self._context.match(keys).roles.items()}
        known = {role: labelled[key] for role, key in self._roles[keys].items()}
        if labelled.get("device", "").startswith("nvidia"):
            known.setdefault("gpu_minor", labelled["device"])
        scraper = "\n".join(labelled.get(key, "") for key in _SCRAPER_LABELS)
        number = self._numbers.setdefault((counter, scraper, *map(known.get, _ROLES)), len(self._numbers))
        if number == len(self.counter_of):
            self.counter_of.append(counter)
        return number

    def _counter(self, name: str) -> int:
        if name not in self._counter_numbers:
            matched = [column for column in self._context.match([name]).counters if column.gpu is None]
            self._counter_numbers[name] = len(self.counters) if matched else UNUSED
            self.counters += matched
        return self._counter_numbers[name]

    def series(self) -> pl.DataFrame:
        """A row for each series, in order. `entity` numbers the GPUs and MIG instances, and is null if unknown."""
        self._report_names()
        schema = pl.Schema({"counter": pl.Int32(), **dict.fromkeys(("scraper", *_ROLES), pl.String())})
        series = pl.DataFrame(list(self._numbers), schema, orient="row")
        series = series.with_columns(labels(series[name], name) for name in ("node", *LABELS, *MIG_COLUMNS))
        series = series.with_columns(self._nodes(series))
        series = series.with_columns(self._gpus(series))
        entity = pl.struct(pl.col("node", "gpu", "mig_id").cast(pl.String).fill_null("")).rank("dense")
        return series.drop("instance").with_columns(
            pl.col("scraper").rank("dense"), entity=pl.when(pl.col("gpu").is_not_null()).then(entity)
        )

    def _report_names(self) -> None:
        unused = [name for name, number in self._counter_numbers.items() if number == UNUSED]
        if not self.counters and unused == [_UNNAMED]:
            cause = "the series have no metric name, as after a PromQL function or under a legend."
            raise self._context.error(cause, "Say which counter they are, as in --map value=gpu_util:%.")
        if not self.counters:
            cause = f"none of the metrics is a GPU counter that we know: {quoted(', '.join(unused), 200)}."
            raise NotTelemetryError(cause, MAP_CURE, self._context.name)
        if unused:
            self._context.note_ignored(unused, "metrics")

    def _nodes(self, series: pl.DataFrame) -> pl.Series:
        """A series without a host has that of its UUID, so that one GPU under two label sets stays one."""
        hosts = pl.col("node").cast(pl.String).drop_nulls()
        of_uuid = pl.when(pl.col("gpu_uuid").is_not_null(), hosts.n_unique().over("gpu_uuid") == 1).then(
            hosts.first().over("gpu_uuid")
        )
        shared = series.drop_nulls("gpu_uuid").filter(hosts.n_unique().over("gpu_uuid") > 1)
        if shared.height:
            self._context.note(
                f"{shared['gpu_uuid'][0]} appears on several hosts, and counts as a GPU of each. If the host label"
                " names a pod, choose another with --map LABEL=node."
            )
        scraped = labels(series["instance"].str.extract(r"^(?:\w+://)?(\[.*\]|[^/:]+)").str.strip_chars("[]"), "node")
        return series.select(
            pl.coalesce("node", of_uuid.cast(pl.Categorical), scraped, pl.lit(self._context.node, pl.Categorical))
        ).to_series()

    def _gpus(self, series: pl.DataFrame) -> pl.Series:
        gpus = gpu_indices(series["gpu"])
        if gpus.count():
            of_uuid = pl.col("gpu").first(ignore_nulls=True).over("node", "gpu_uuid")
            known = pl.coalesce("gpu", pl.when(pl.col("gpu_uuid").is_not_null()).then(of_uuid))
            return series.with_columns(gpus).select(known).to_series()
        for name in ("gpu_uuid", "pci_bus_id", "gpu"):
            if series[name].count():
                return GpuNumbers().by_id(series["node"], series[name])
        if self._context.options.gpus != 1:
            cause = "no label says which GPU a reading is from, so it may be a sum or mean of several."
            cure = "Keep the gpu label in the query, or name yours with --map LABEL=gpu. For one GPU, give --gpus 1."
            raise self._context.error(cause, cure)
        return gpus.fill_null(0)
