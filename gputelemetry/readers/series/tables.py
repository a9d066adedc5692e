"""Series in tables: long, with a row for each reading; or wide as Grafana saves them, with a column for each series."""

import re
from pathlib import PurePath

import polars as pl

from gputelemetry.core.errors import quoted
from gputelemetry.files.times import with_dates
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.headers import Headers, match_header
from gputelemetry.readers.series.catalogue import OTHER_LABELS
from gputelemetry.readers.series.labels import NAME, parse_labels, parse_legend, parse_series
from gputelemetry.readers.series.points import Points

_NO_ROWS = pl.DataFrame()
_GRAFANA_FILE = re.compile(r"(.+?)-data-(as-\w+-)?\d{4}-\d\d-\d\d")


class LongTable:
    """A table with a row for each reading. `samples` hands the rows to `points`, and returns none."""

    def __init__(self, headers: Headers, points: Points, context: ReadContext) -> None:
        self.headers, self._points, self._context = headers, points, context
        context.format = "table of one reading a row"
        readings = [column.position for role, column in headers.roles.items() if role in ("time", "date", "value")]
        self._labels = [at for at, name in enumerate(headers.names) if at not in readings and _is_label(name, headers)]
        if ignored := [name for name in headers.ignored if not _is_label(name, headers)]:
            context.note_ignored(ignored)

    def samples(self, cells: pl.DataFrame, lines: pl.Series, *, decimal_comma: bool = False) -> pl.DataFrame:
        labels = pl.DataFrame([cells.to_series(at).cast(pl.String).alias(str(at)) for at in self._labels])
        distinct = labels.unique(maintain_order=True)
        numbers = [self._points.number(self._labelled(row)) for row in distinct.iter_rows()]
        numbered = distinct.with_columns(series=pl.Series(numbers, dtype=pl.Int64))
        series = labels.join(numbered, on=labels.columns, how="left", nulls_equal=True, maintain_order="left")["series"]
        points = pl.DataFrame({"series": series, "value": cells.to_series(self.headers.roles["value"].position)})
        self._points.add(points.with_columns(*_times(cells, self.headers), line=lines), decimal_comma=decimal_comma)
        return _NO_ROWS

    def _labelled(self, row: tuple[str | None, ...]) -> dict[str, str]:
        own = {at: cell.strip() for at, cell in zip(self._labels, row, strict=True) if cell and cell.strip()}
        metric, unit, more = (
            own.pop(self.headers.roles[role].position, "") if role in self.headers.roles else ""
            for role in ("metric", "unit", "labels")
        )
        labels = (parse_labels(more) or {}) | _series_of(metric, self._context)
        if unit and match_header(with_unit := f"{labels.get(NAME)} [{unit}]"):
            labels[NAME] = with_unit
        return labels | {self.headers.names[at]: cell for at, cell in own.items()}


class WideTable:
    """A table with a column for each series. `samples` hands the columns to `points`, and returns no rows."""

    def __init__(self, headers: Headers, points: Points, context: ReadContext) -> None:
        self._positions = series_columns(headers)
        self.headers, self._points = Headers(headers.names, {"time": headers.roles["time"]}), points
        context.format = "Grafana CSV"
        names = [headers.names[at] for at in self._positions]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            cure = "Set the panel's legend to '{{Hostname}} GPU {{gpu}}', or to Verbose, and export again."
            raise context.error(f"several columns are called {quoted(twice)}, and nothing tells them apart.", cure)
        if ignored := [name for name in self.headers.ignored if name not in set(names)]:
            context.note_ignored(ignored)
        self._numbers = [points.number(_series_of(name, context)) for name in names]

    def samples(self, cells: pl.DataFrame, lines: pl.Series, *, decimal_comma: bool = False) -> pl.DataFrame:
        rows = pl.DataFrame([*_times(cells, self.headers), lines.alias("line")])
        points = pl.concat(
            rows.with_columns(series=pl.lit(number, pl.Int64), value=cells.to_series(at).cast(pl.String))
            for at, number in zip(self._positions, self._numbers, strict=True)
        )
        # Series that are joined by time leave each other's moments empty.
        self._points.add(points.filter(pl.col("value").str.strip_chars() != ""), decimal_comma=decimal_comma)
        return _NO_ROWS


def series_columns(headers: Headers) -> list[int]:
    """Give the positions of the series in a table that is a time and then series; or none for any other table."""
    if "time" not in headers.roles or headers.counters or headers.is_long:
        return []
    return [
        at
        for at, name in enumerate(headers.names)
        if parse_legend(name) or ("{" in name and len(parse_series(name) or {}) > (not name.lstrip().startswith("{")))
    ]


def _is_label(name: str, headers: Headers) -> bool:
    """Tell whether a column is a label of the series. One that we do not know is not, as it may differ in every row."""
    return name in OTHER_LABELS or (bool(name.strip()) and name not in headers.ignored)


def _series_of(text: str, context: ReadContext) -> dict[str, str]:
    labels = parse_legend(text) or parse_series(text) or {NAME: text}
    if labels.get(NAME, "Value") != "Value":
        return labels
    labels.pop(NAME, None)
    # Grafana leaves the metric to the panel's title, which it puts in the file's name.
    if (panel := _GRAFANA_FILE.match(PurePath(context.name).name)) and "value" not in context.options.mapped:
        labels[NAME] = panel[1]
        context.note(f"the columns name no metric, so it is taken from the file's name: {quoted(panel[1])}.")
        # One host's panels are saved as a file each, and must not become as many hosts.
        context.node = "grafana"
    return labels


def _times(cells: pl.DataFrame, headers: Headers) -> list[pl.Series]:
    if "time" not in headers.roles:
        return []
    times, date = cells.to_series(headers.roles["time"].position).alias("time"), headers.roles.get("date")
    return [with_dates(times, cells.to_series(date.position)) if date else times]
