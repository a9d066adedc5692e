"""Times, however they are spelled, as microseconds since 1970."""

import re
import time
from datetime import datetime, timedelta
from typing import TypeVar
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import polars as pl

from gputelemetry.core import limits
from gputelemetry.core.arrays import Array
from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.core.schema import HOUR
from gputelemetry.files.context import FileContext

QUARTER_HOUR = HOUR // 4  # every time zone's offset is a multiple of it
FURTHEST_ZONE = 16 * HOUR
Instants = TypeVar("Instants", pl.Series, Array)

EPOCH_UNITS = (1e6, 1e3, 1.0, 1e-3)  # in microseconds. Between 2000 and 2100, a number's size tells its unit.
# As `date` prints them. Python and polars both read these patterns.
WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? +"
ZONE_LETTERS = r"[A-Z]{2,4}T|MSK|WIB"

_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_SECONDS_IN |= {"mo": 31 * 86_400, "y": 366 * 86_400}  # the longest, so that --keep never keeps less than was meant
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p")
_DATES = ("%Y-%m-%d", "%Y%m%d", "%d %b %Y", "%d-%b-%Y", "%b %d %Y", "%d %B %Y", "%B %d %Y")
_OFFSET = r"(?i)(:\d\d(?:\.\d+)?(?: [ap]m)?) ?(Z|UTC|GMT|(?:UTC|GMT)?[-+][01][0-9](?::?[0-5][0-9])?)$"
_YEAR_LAST = r"^(\d{1,2})([-/.])(\d{1,2})[-/.](\d{4}|\d\d)\b"
_PLAIN_TIME = re.compile(r"\d{4}([-/])\d\d\1\d\d([ T])\d\d:\d\d:\d\d(?:\.\d+)?(Z|\+00:00|)")


class TimeText:
    """A parser of dates with times of day, which remembers between blocks whether the day comes first.

    `tz` says what letters such as CST mean. With `may_stay_open`, a text that has only one date is not refused when
    its day or its month could come first: that date is then `open_date`, and only its times of day can be relied on.
    """

    def __init__(self, context: FileContext, cure: str, tz: str | None = None, *, may_stay_open: bool = False) -> None:
        self._context, self._cure, self._tz, self._may_stay_open = context, cure, tz, may_stay_open
        self._day_first: bool | None = None
        self._letters: set[str] = set()
        self.open_date: str | None = None

    def parse(self, text: pl.Series, line: int) -> pl.DataFrame:
        """Give the `wall` clock time, and the instant as `stated` where a zone is written. `line` is for errors."""
        text = text.str.strip_chars().str.replace(r"(\d)[T_](\d)", "$1 $2").str.replace(r"(:\d\d),(\d)", "$1.$2")
        text = text.str.replace_all(r",?\s+", " ").str.replace(f"^{WEEKDAY}", "")
        text = text.str.replace(r"^(\w+ \w+) (\d+:.*) (\d{4})$", "$1 $3 $2")  # `date` puts the year last
        zone = text.str.extract(_OFFSET, 2)
        digits = zone.str.replace_all(r"\D", "").str.pad_end(4, "0")
        minutes = digits.str.slice(0, 2).cast(pl.Int64) * 60 + digits.str.slice(2, 2).cast(pl.Int64)
        sign = 1 - 2 * zone.str.contains("-").cast(pl.Int64)
        text = text.str.replace(_OFFSET, "$1")
        letters = text.str.extract(f" ({ZONE_LETTERS})$")
        text = self._year_first(text.str.replace(f" ({ZONE_LETTERS})$", ""), line)

        wall = pl.Series([None] * len(text), dtype=pl.Datetime("us"))
        unread = text
        for pattern in (f"{date} {clock}" for date in _DATES for clock in _CLOCKS):
            if not unread.count():
                break
            wall = wall.fill_null(unread.str.to_datetime(pattern, time_unit="us", strict=False))
            unread = unread.set(wall.is_not_null(), None)
        stated = wall.dt.epoch("us") - sign * minutes * 60 * 10**6
        if (letters := letters.set(wall.is_null(), None)).count() and not self.open_date:
            stated = stated.fill_null(self._by_letters(wall, letters, line))
        return pl.DataFrame({"wall": wall, "stated": stated})

    def _by_letters(self, wall: pl.Series, letters: pl.Series, line: int) -> pl.Series:
        """Give the instants of times that have a zone's letters, such as CST; or nulls if there is no `tz`.

        Several zones share their letters, so the letters only check `tz`, and tell its repeated hours apart.
        """
        cure = "Give --tz with the zone where it was recorded, such as --tz Europe/Oslo."
        instants = pl.Series([None] * len(wall), dtype=pl.Int64)
        if self._tz is None:
            self._letters.update(letters.drop_nulls())
            if len(self._letters) > 1:
                raise self._context.error(f"the times are in {' and '.join(sorted(self._letters))}.", cure, line)
            return instants
        for which in ("earliest", "latest"):
            local = localize(wall, self._tz, which)
            theirs = local.cast(pl.Datetime("us", "UTC")).dt.convert_time_zone(self._tz).dt.strftime("%Z")
            instants = instants.fill_null(local.set(theirs.ne_missing(letters), None))
        if len(others := letters.filter(instants.is_null()).drop_nulls()):
            raise self._context.error(f"a time is in {others[0]}, which {self._tz} was not in then.", cure, line)
        return instants

    def _year_first(self, text: pl.Series, line: int) -> pl.Series:
        text = text.str.replace(r"^(\d{4})[/.](\d{1,2})[/.](\d{1,2})", "$1-$2-$3")
        parts = text.str.extract_groups(_YEAR_LAST).struct.unnest().drop_nulls()
        if parts.is_empty() and not self.open_date:
            return text
        first, second = parts["1"].cast(pl.Int8, strict=False), parts["3"].cast(pl.Int8, strict=False)
        if self._day_first is None:
            must_be_day_first = (first > 12).any() or (parts["2"] == ".").all()
            if must_be_day_first != (second > 12).any() and not self.open_date:
                self._day_first = must_be_day_first
            elif (first != second).any() or self.open_date:
                self._leave_open(text, line)
        text = text.str.replace(_YEAR_LAST, "$4-$3-$1" if self._day_first else "$4-$1-$3")
        return text.str.replace(r"^(\d\d-\d{1,2}-\d{1,2} )", "20$1")

    def _leave_open(self, text: pl.Series, line: int) -> None:
        self.open_date = self.open_date or text.str.extract(_YEAR_LAST, 0).drop_nulls()[0]
        dates = text.str.extract(r"^(\d+[-/.]\d+[-/.]\d+) ").drop_nulls()
        if not self._may_stay_open or (dates != self.open_date).any():
            cause = f"the date {quoted(self.open_date)} could have the day or the month first."
            raise self._context.error(cause, self._cure, line)


def plain_times(text: pl.Series) -> tuple[pl.Series, bool] | None:
    """Parse times in one pass if all are spelled as programs do, and tell whether they state UTC; or else give None.

    >>> wall, is_utc = plain_times(pl.Series(["2026-03-01T08:00:00.5Z"]))
    >>> str(wall[0]), is_utc, plain_times(pl.Series(["2026-03-01 08:00:00", "1 Mar 2026 08:00:10"]))
    ('2026-03-01 08:00:00.500000', True, None)
    """
    if not (first := _PLAIN_TIME.fullmatch((text[0] or "").strip())):
        return None
    mark, gap, utc = first.groups()
    wall = text.str.to_datetime(f"%Y{mark}%m{mark}%d{gap}%H:%M:%S%.f{utc}", time_unit="us", strict=False)
    # The pattern would take a first number of two digits for a year.
    is_read = not wall.has_nulls() and wall.cast(pl.Int64).to_numpy().min() >= limits.EARLIEST_US
    return (wall, bool(utc)) if is_read else None


def to_microseconds(numbers: pl.Series, unit: float) -> pl.Series:
    scaled = numbers.cast(pl.Float64).to_numpy().clip(-1e30, 1e30) * unit
    return pl.Series(np.rint(scaled.clip(-(2.0**62), 2.0**62))).cast(pl.Int64, strict=False)


def is_believable(instants: Instants) -> Instants:
    return (instants >= limits.EARLIEST_US) & (instants < limits.LATEST_US)


def localize(wall: pl.Series, zone: str, ambiguous: str = "null") -> pl.Series:
    """Read wall clock times in a zone. Those that daylight saving skips are null."""
    if zone == "UTC" and wall.dtype == pl.Datetime("us"):
        return wall.cast(pl.Int64)
    zoned = wall.dt.replace_time_zone(zone, ambiguous=pl.Series([ambiguous]), non_existent="null")
    return zoned.dt.epoch("us")


def with_dates(times: pl.Series, dates: pl.Series) -> pl.Series:
    """Join times of day to the dates that a column beside them has."""
    if times.dtype not in (pl.String, pl.Time):
        return times.alias("time")
    text = times.cast(pl.String).str.strip_chars()
    dated = dates.cast(pl.String).str.strip_chars() + " " + text
    return dated.zip_with(text.str.contains(r"^\d\d?:"), text).alias("time")


def duration_us(given: object) -> int | None:
    """Read a length of time; None if it is not one. A bare number is seconds, unless it is large enough to be a date.

    >>> [duration_us(text) for text in ("90", "1.5 min", "1m30s", "0:01:30", "soon")]
    [90000000, 90000000, 90000000, 90000000, None]
    """
    text = str(given.total_seconds() if isinstance(given, timedelta) else given).strip().lower()
    text = re.sub(r"^(\d+):(\d\d):([\d.]+)$", r"\1h\2m\3s", text)
    text = re.sub(r"^(\d{1,8}(\.\d+)?)$", r"\1s", text)
    amount = (
        r"([0-9]{1,8}(?:\.[0-9]+)?) ?(ms|mo|[smhdwy])(?:ec(?:ond)?s?|in(?:ute)?s?|(?:ou|ea)?rs?|ays?|eeks?|nths?|s)? ?"
    )
    if not re.fullmatch(f"(?:{amount}){{1,5}}", text):
        return None
    seconds = sum(float(count) * _SECONDS_IN[unit] for count, unit in re.findall(amount, text))
    return min(round(seconds * 10**6), limits.LATEST_US)


def parse_instant(given: datetime | str, tz: str | None, option: str) -> int:
    """Read the value of an option such as --since: ISO 8601, epoch seconds, `yesterday`, `7d` or `now-2h`."""
    text = str(given).strip()
    check_zone(tz)
    try:
        if (days := {"today": 0, "yesterday": 1}.get(text.lower())) is not None:
            text = str(datetime.now(ZoneInfo(tz or "UTC")).date() - timedelta(days))
        is_relative = text.startswith("now") or text[-1:].isalpha()
        if is_relative and (ago := duration_us(text.removeprefix("now-").replace("now", "0"))) is not None:
            return time.time_ns() // 1000 - ago
        if re.fullmatch(r"\d{9,10}(\.\d*)?", text):
            return round(float(text) * 10**6)
        moment = datetime.fromisoformat(text)
        return round(moment.replace(tzinfo=moment.tzinfo or ZoneInfo(tz or "UTC")).timestamp() * 10**6)
    except (ValueError, OverflowError) as error:
        cure = "Give a time such as 2026-03-01, 2026-03-01T08:00+01:00, yesterday, 7d or now-2h."
        raise TelemetryError(f"{option} is {quoted(text)}.", cure) from error


def check_zone(tz: str | None) -> None:
    try:
        if tz is not None:
            ZoneInfo(tz)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        cure = "Give an IANA name, such as UTC or America/Los_Angeles."
        raise TelemetryError(f"there is no time zone {quoted(tz)}.", cure) from error
