"""Turn the cells of any table into samples: the step that all readers share."""

import re
from collections.abc import Sequence

import polars as pl

from gputelemetry import limits
from gputelemetry.errors import NotTelemetryError, quoted
from gputelemetry.readers.capacity import with_capacity
from gputelemetry.readers.cells import CounterCells
from gputelemetry.readers.headers import match_headers
from gputelemetry.readers.identity import GpuNumbers, gpu_indices, labels
from gputelemetry.readers.reading import Clock, Reading
from gputelemetry.readers.times import TimeCells
from gputelemetry.schema import LABELS, SECOND

_NERSC_INTERVAL_S = 10.0
# Columns that LDMS and pandas add, which nobody expects us to use.
_BOOKKEEPING = re.compile(r"app_id|component_id|.*\.userdata|index|__index_level_\d+__|Unnamed: \d+")


class Table:
    """Reads the rows that stand under one header, block after block."""

    def __init__(self, names: Sequence[str], reading: Reading, *, dcgm: bool = False) -> None:
        if len(names) > limits.COLUMNS:
            cause = f"the table has more than the limit of {limits.COLUMNS:,} columns."
            raise reading.error(cause, "Give one row for each GPU and moment.")
        self.headers = match_headers(names, dcgm=dcgm)
        if not self.headers.counters:
            cause = f"none of the columns is a GPU counter that we know: {quoted(', '.join(names), 200)}."
            cure = "Name them as in docs/formats.md, for example gpu_util [%] and power_w."
            raise NotTelemetryError(cause, cure, reading.name)
        if ignored := [name for name in self.headers.ignored if not _BOOKKEEPING.fullmatch(name)]:
            reading.note_ignored(ignored)
        self._reading, self._roles = reading, self.headers.roles
        self._counters = [(column, CounterCells(column, reading)) for column in self.headers.counters]
        self._numbers = GpuNumbers(reading)
        self._index_is_gpu: bool | None = None
        self._sweeps = pl.Schema({"node": pl.Categorical(), "gpu": pl.Int16(), "sweeps": pl.Int64()}).to_frame()

        from_nersc = any(name.startswith("nersc_ldms_") or name == "gpu_power" for name in names)
        from_nersc &= {"timestamp", "hostname", "gpu_id"} <= set(names)
        if from_nersc:
            reading.default_interval = _NERSC_INTERVAL_S
        self._times = None
        if time := self._roles.get("time"):
            self._times = TimeCells(reading, time.scale, "UTC" if from_nersc or time.certain else None)

    def samples(self, cells: pl.DataFrame, lines: pl.Series, *, decimal_comma: bool = False) -> pl.DataFrame:
        """Convert `cells`, whose columns stand in the order of the header. `lines` numbers its rows."""
        role = {name: cells.to_series(column.position) for name, column in self._roles.items()}
        self._reading.tally.rows_read += cells.height
        rows = pl.DataFrame([self._nodes(role, cells.height), lines.alias("line")])
        if self._times:
            rows = rows.with_columns(self._read_times(self._times, role, lines, decimal_comma))
        rows = rows.with_columns(labels(role[name], name) for name in LABELS if name in role)

        groups: dict[int | None, list[pl.Series]] = {}
        for column, counter in self._counters:
            values = counter.values(cells.to_series(column.position), lines, decimal_comma=decimal_comma)
            groups.setdefault(column.gpu, []).append(values)
        if None in groups:
            rows = self._identified(rows.with_columns(self._gpus(role, rows), *groups[None]))
        else:
            rows = self._identified(rows.with_columns(gpu=pl.lit(0, pl.Int16)))
            kept = lines.is_in(rows["line"].implode())
            self._reading.tally.rows_read += rows.height * (len(groups) - 1)
            rows = pl.concat(
                [
                    rows.with_columns(*(column.filter(kept) for column in values), gpu=pl.lit(gpu, pl.Int16))
                    for gpu, values in groups.items()
                ],
                how="diagonal",
            )
        if not self._times:
            rows = self._timed_by_sweep(rows)
        return with_capacity(rows.drop("line"))

    def _nodes(self, role: dict[str, pl.Series], rows: int) -> pl.Series:
        if "node" in role:
            return labels(role["node"], "node")
        if "instance" in role:  # LDMS writes nid001234/gpu_2, and Prometheus nid001234:9400
            return labels(role["instance"].cast(pl.String).str.extract(r"^([^/:]+)"), "node")
        return pl.repeat(self._reading.node, rows, dtype=pl.Categorical, eager=True).alias("node")

    def _read_times(
        self, reader: TimeCells, role: dict[str, pl.Series], lines: pl.Series, decimal_comma: bool
    ) -> pl.Series:
        cells = role["time"]
        if "date" in role and cells.dtype in (pl.String, pl.Time):
            text = cells.cast(pl.String).str.strip_chars()
            dated = role["date"].cast(pl.String).str.strip_chars() + " " + text
            cells = dated.zip_with(text.str.contains(r"^\d\d?:"), text)
        times = reader.values(cells, lines, decimal_comma=decimal_comma)
        if "microseconds" in role and self._roles["time"].scale == 1e3:
            # Beside LDMS's Time_msec this is the remainder. Beside Time it only repeats the decimals.
            times += role["microseconds"].cast(pl.Int64, strict=False).fill_null(0).clip(0, 999)
        return times

    def _gpus(self, role: dict[str, pl.Series], rows: pl.DataFrame) -> pl.Series:
        if "gpu" in role:
            if role["gpu"].dtype == pl.String and role["gpu"].str.contains(r"^\s*GPU-\w{8}").any():
                return self._numbers.by_id(rows["node"], role["gpu"])
            return gpu_indices(role["gpu"])
        if "instance" in role and (named := role["instance"].cast(pl.String).str.extract(r"/gpu_(\d+)")).count():
            return gpu_indices(named)
        if "index" in role:
            indices = gpu_indices(role["index"])
            if self._index_is_gpu is None:
                self._index_is_gpu = _is_gpu_index(indices, rows.get_column("time", default=None))
            if self._index_is_gpu:
                return indices
        for name in ("gpu_uuid", "bus_id"):
            if name in role and role[name].count():
                return self._numbers.by_id(rows["node"], role[name])
        return self._numbers.by_position(rows["node"], rows.get_column("time", default=None))

    def _identified(self, rows: pl.DataFrame) -> pl.DataFrame:
        if self._times and rows["time"].null_count():
            rows = rows.drop_nulls("time")  # counted by `TimeCells`, which knows the reason
        for name, reason in (("node", "no host name"), ("gpu", "GPU index missing or unreadable")):
            if count := rows[name].null_count():
                self._reading.set_rows_aside(reason, count, rows["line"].filter(rows[name].is_null())[0])
                rows = rows.drop_nulls(name)
        return rows

    def _timed_by_sweep(self, rows: pl.DataFrame) -> pl.DataFrame:
        self._reading.clock = Clock.RELATIVE
        self._reading.note_assumed_interval()
        earlier = rows.join(self._sweeps, on=["node", "gpu"], how="left", maintain_order="left")["sweeps"]
        rows = rows.with_columns(sweeps=pl.int_range(1, pl.len() + 1).over("node", "gpu") + earlier.fill_null(0))
        self._sweeps = (
            pl.concat([self._sweeps, rows.select(self._sweeps.columns)]).group_by("node", "gpu").agg(pl.max("sweeps"))
        )
        step = round(self._reading.interval * SECOND)
        return rows.with_columns(time=(pl.col("sweeps") - 1) * step).drop("sweeps")


def _is_gpu_index(indices: pl.Series, times: pl.Series | None) -> bool:
    """nvidia-smi's `index` is the GPU, but the one that pandas writes only numbers the rows."""
    if indices.drop_nulls().is_duplicated().any():
        return True
    return len(indices) <= 16 and times is not None and not (times.diff().abs() > SECOND // 10).any()
