"""Read a column of times, however they are spelled, as microseconds since 1970."""

import re
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from gputelemetry.core import limits
from gputelemetry.core.counters import TIME_UNITS
from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.readers.cells import with_decimal_point
from gputelemetry.readers.context import Clock, ReadContext
from gputelemetry.readers.options import check_zone

_EPOCH_UNITS = (1e6, 1e3, 1.0, 1e-3)  # between 2000 and 2100, a number's size tells its unit
_DAY = 86_400 * 10**6
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p")
_DATES = ("%Y-%m-%d", "%Y%m%d", "%d %b %Y", "%d-%b-%Y", "%b %d %Y", "%d %B %Y", "%B %d %Y")
_OFFSET = r"(?i)(:\d\d(?:\.\d+)?(?: [ap]m)?) ?(Z|UTC|GMT|(?:UTC|GMT)?[-+][01][0-9](?::?[0-5][0-9])?)$"
_YEAR_LAST = r"^(\d{1,2})([-/.])(\d{1,2})[-/.](\d{4}|\d\d)\b"


class AmbiguousDateError(ValueError):
    """Nothing in a column of dates such as 03/04/2026 tells the day from the month."""


class TimeText:
    """Parses dates with times of day, remembering between blocks whether the day comes first."""

    def __init__(self) -> None:
        self._day_first: bool | None = None

    def parse(self, text: pl.Series) -> pl.DataFrame:
        """Give the `wall` clock time, and the `offset` from UTC in microseconds where one is written."""
        text = text.str.strip_chars().str.replace(r"(\d)[T_](\d)", "$1 $2").str.replace(r"(:\d\d),(\d)", "$1.$2")
        zone = text.str.extract(_OFFSET, 2)
        digits = zone.str.replace_all(r"\D", "").str.pad_end(4, "0")
        minutes = digits.str.slice(0, 2).cast(pl.Int64) * 60 + digits.str.slice(2, 2).cast(pl.Int64)
        sign = 1 - 2 * zone.str.contains("-").cast(pl.Int64)
        text = self._year_first(text.str.replace(_OFFSET, "$1").str.replace_all(r",?\s+", " "))

        wall = pl.Series([None] * len(text), dtype=pl.Datetime("us"))
        unread = text
        for pattern in (f"{date} {clock}" for date in _DATES for clock in _CLOCKS):
            if not unread.count():
                break
            wall = wall.fill_null(unread.str.to_datetime(pattern, time_unit="us", strict=False))
            unread = unread.set(wall.is_not_null(), None)
        return pl.DataFrame({"wall": wall, "offset": sign * minutes * 60 * 10**6})

    def _year_first(self, text: pl.Series) -> pl.Series:
        text = text.str.replace(r"^(\d{4})[/.](\d{1,2})[/.](\d{1,2})", "$1-$2-$3")
        parts = text.str.extract_groups(_YEAR_LAST).struct.unnest().drop_nulls()
        if parts.is_empty():
            return text
        first, second = parts["1"].cast(pl.Int8, strict=False), parts["3"].cast(pl.Int8, strict=False)
        day_first = self._day_first
        if day_first is None:
            must_be_day_first = (first > 12).any() or (parts["2"] == ".").all()
            if must_be_day_first != (second > 12).any():
                day_first = self._day_first = must_be_day_first
            elif (first != second).any():
                raise AmbiguousDateError(text.filter(text.str.contains(_YEAR_LAST))[0])
        text = text.str.replace(_YEAR_LAST, "$4-$3-$1" if day_first else "$4-$1-$3")
        return text.str.replace(r"^(\d\d-\d{1,2}-\d{1,2} )", "20$1")


def localize(wall: pl.Series, zone: str, ambiguous: str = "null") -> pl.Series:
    """Read wall clock times in a zone. Those that daylight saving skips are null."""
    zoned = wall.dt.replace_time_zone(zone, ambiguous=pl.Series([ambiguous]), non_existent="null")
    return zoned.dt.epoch("us")


def with_dates(times: pl.Series, dates: pl.Series) -> pl.Series:
    """Join times of day to the dates that a column beside them has."""
    if times.dtype not in (pl.String, pl.Time):
        return times.alias("time")
    text = times.cast(pl.String).str.strip_chars()
    dated = dates.cast(pl.String).str.strip_chars() + " " + text
    return dated.zip_with(text.str.contains(r"^\d\d?:"), text).alias("time")


def parse_instant(given: datetime | str, tz: str | None, option: str) -> int:
    """Read the value of an option such as --since: ISO 8601, epoch seconds, or `now-2h`."""
    text = str(given).strip()
    check_zone(tz)
    try:
        if ago := re.fullmatch(r"now(?:-([0-9]{1,6})([smhdw]))?", text):
            return time.time_ns() // 1000 - int(ago[1] or 0) * _SECONDS_IN[ago[2] or "s"] * 10**6
        if re.fullmatch(r"\d{9,10}(\.\d*)?", text):
            return round(float(text) * 10**6)
        moment = datetime.fromisoformat(text)
        return round(moment.replace(tzinfo=moment.tzinfo or ZoneInfo(tz or "UTC")).timestamp() * 10**6)
    except (ValueError, OverflowError) as error:
        cure = "Give a time such as 2026-03-01, 2026-03-01T08:00+01:00 or now-2h."
        raise TelemetryError(f"{option} is {quoted(text)}.", cure) from error


def _are_spreadsheet_days(numbers: pl.Series) -> bool:
    """As seconds from a start, these would be samples a few milliseconds apart, ten hours into a run."""
    distinct = numbers.cast(pl.Float64).drop_nulls().unique().sort()
    is_close = distinct.diff().drop_nulls() < 0.005
    return bool(distinct.is_between(36_526, 73_050).all() and is_close.sum() > len(is_close) / 2)


class TimeCells:
    """Reads the time column of one file. `zone` is the zone that its format prescribes, if any."""

    def __init__(self, context: ReadContext, unit: float | None, zone: str | None) -> None:
        self._context, self._relative_unit = context, unit or 1e6
        self._zone = zone or context.options.tz
        self._epoch_unit: float | None = None
        self._text = TimeText()
        self._days_passed, self._last_time_of_day = 0, 0

    def values(self, cells: pl.Series, lines: pl.Series, *, decimal_comma: bool = False) -> pl.Series:
        """The times, with null where there is none that can be believed. Those rows are counted here."""
        times = self._parse(cells, lines, decimal_comma).alias("time")
        if self._context.clock is Clock.RELATIVE:
            believable, reason = times.abs() < limits.EARLIEST_US, "time out of range"
        else:
            believable = (times >= limits.EARLIEST_US) & (times < limits.LATEST_US)
            reason = "time before 2000 or after 2099"
        if times.null_count():
            reason_unread = "time missing, unreadable, or ambiguous under daylight saving"
            self._context.set_rows_aside(reason_unread, times.null_count(), lines.filter(times.is_null())[0])
        if believable.all():
            return times
        stray = lines.filter(~believable)
        self._context.set_rows_aside(reason, len(stray), stray[0])
        return times.set(~believable, None)

    def _parse(self, cells: pl.Series, lines: pl.Series, decimal_comma: bool) -> pl.Series:
        if isinstance(cells.dtype, pl.Datetime):
            if cells.dtype.time_zone is None:
                return self._from_wall_clock(cells, None)
            return self._settle(cells.dt.epoch("us"), Clock.ABSOLUTE)
        if isinstance(cells.dtype, pl.Duration):
            return self._settle(cells.dt.total_microseconds(), Clock.RELATIVE)
        if cells.dtype.is_numeric():
            return self._from_numbers(cells)
        if cells.dtype.is_nested() or cells.dtype == pl.Object:
            raise self._context.error(f"the time column holds {cells.dtype}.", "Give one time in each cell.")

        text = cells.cast(pl.String).str.strip_chars()
        plain = with_decimal_point(text, decimal_comma).str.replace_all(r"(\d)[ ,'\u{a0}\u{202f}]", "$1")
        numbers = plain.cast(pl.Float64, strict=False)
        if numbers.null_count() > text.null_count():
            with_unit = plain.str.extract_groups(r"^([0-9.]+) ?([a-z]+)$").struct.unnest()
            scale = (
                with_unit["2"].replace_strict(TIME_UNITS, default=None, return_dtype=pl.Float64) / self._relative_unit
            )
            numbers = numbers.fill_null(with_unit["1"].cast(pl.Float64, strict=False) * scale)
        if numbers.count() >= text.count() / 2:
            return self._from_numbers(numbers)
        if text.str.contains(r"^\d\d?:\d\d:\d\d([.,]\d+)?$").sum() > text.count() / 2:
            return self._from_times_of_day(text)

        # The GPUs of a sweep share their time, so there are far fewer spellings than rows.
        spellings = text.unique(maintain_order=True)
        try:
            parsed = self._text.parse(spellings).with_columns(text=spellings)
        except AmbiguousDateError as error:
            cause = f"the date in {quoted(error)} could have the day or the month first."
            raise self._context.error(cause, "Write dates as YYYY-MM-DD.", lines[0]) from error
        parsed = text.to_frame("text").join(parsed, on="text", how="left", maintain_order="left")
        return self._from_wall_clock(parsed["wall"], parsed["offset"])

    def _from_numbers(self, numbers: pl.Series) -> pl.Series:
        if self._epoch_unit is None and self._context.clock is not Clock.RELATIVE:
            spans = {unit: (limits.EARLIEST_US / unit, limits.LATEST_US / unit) for unit in _EPOCH_UNITS}
            votes = {unit: numbers.cast(pl.Float64).is_between(*span).sum() for unit, span in spans.items()}
            if any(votes.values()):
                self._epoch_unit = max(votes, key=votes.__getitem__)
            elif _are_spreadsheet_days(numbers):
                cause = f"times such as {numbers.drop_nulls()[0]} look like a spreadsheet's count of days."
                raise self._context.error(cause, "Format the column as YYYY-MM-DD hh:mm:ss, and save it again.")
        scaled = numbers.cast(pl.Float64).to_numpy().clip(-1e30, 1e30) * (self._epoch_unit or self._relative_unit)
        times = pl.Series(np.rint(scaled.clip(-(2.0**62), 2.0**62))).cast(pl.Int64, strict=False)
        return self._settle(times, Clock.ABSOLUTE if self._epoch_unit else Clock.RELATIVE)

    def _from_times_of_day(self, text: pl.Series) -> pl.Series:
        of_day = text.str.replace(",", ".").str.to_time("%H:%M:%S%.f", strict=False).cast(pl.Int64) // 1000
        known = of_day.forward_fill().fill_null(self._last_time_of_day)
        past_midnight = known - known.shift(fill_value=self._last_time_of_day) < -_DAY // 2
        days = past_midnight.cum_sum().cast(pl.Int64) + self._days_passed
        self._days_passed, self._last_time_of_day = days[-1], known[-1]
        return self._settle(of_day + days * _DAY, Clock.RELATIVE)

    def _from_wall_clock(self, wall: pl.Series, offset: pl.Series | None) -> pl.Series:
        stated = None if offset is None else wall.dt.epoch("us") - offset
        if stated is not None and stated.count() == wall.count():
            return self._settle(stated, Clock.ABSOLUTE)
        if stated is not None and stated.count() and not self._zone:
            raise self._context.error("some times have an offset and some have none.", "Give --tz for those.")
        local = localize(wall, self._zone or "UTC")
        times = local if stated is None else stated.fill_null(local)
        return self._settle(times, Clock.ABSOLUTE if self._zone else Clock.ZONELESS)

    def _settle(self, times: pl.Series, clock: Clock) -> pl.Series:
        """Let the first block that has times decide what kind of clock the file has."""
        if self._context.clock is None and times.count():
            # Times that all lie near 1970 were counted from a start, as in a frame that `read` returned.
            self._context.clock = clock if (times >= limits.EARLIEST_US).any() else Clock.RELATIVE
        return times
