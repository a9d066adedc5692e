"""The period that a user asks about, such as a month or `--since 7d`, in the site's time zone."""

import re
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import polars as pl

from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.core.limits import LATEST_US
from gputelemetry.core.schema import FOREVER, SECOND, as_datetime
from gputelemetry.files.times import check_zone, duration_us, parse_instant

_MONTH = re.compile(r"(20\d\d)[-/](0?[1-9]|1[0-2])")
_MONTHS_AGO = {"this": 0, "last": 1}
_OPTIONS = ("--since", "--until")  # what an error calls the two ends


@dataclass(frozen=True)
class Period:
    """The time from `since` up to but not including `until`, in microseconds.

    An open end is -`FOREVER` or `FOREVER`.
    """

    since: int = -FOREVER
    until: int = FOREVER
    tz: str = "UTC"

    @classmethod
    def of(cls, since: Any, until: Any, tz: str | None, options: tuple[str, str] = _OPTIONS) -> "Period":
        """Read a period from the user's two ends. None leaves an end open, and a month stands for its start."""
        check_zone(tz := tz or "UTC")

        def instant(given: Any, option: str, otherwise: int) -> int:
            if given is None:
                return otherwise
            month = _named_month(str(given), tz)
            return month.since if month else parse_instant(given, tz, option)

        return cls(instant(since, options[0], -FOREVER), instant(until, options[1], FOREVER), tz)

    @property
    def overlaps(self) -> pl.Expr:
        """Tell for each row whether any of the time from its `start` to its `end` lies in the period."""
        ends_after = pl.lit(True) if self.since == -FOREVER else pl.col("end").cast(pl.Int64) > self.since
        return ends_after if self.until == FOREVER else ends_after & (pl.col("start").cast(pl.Int64) < self.until)

    @property
    def is_all_time(self) -> bool:
        return (self.since, self.until) == (-FOREVER, FOREVER)

    @property
    def is_closed(self) -> bool:
        return self.since > -FOREVER and self.until < FOREVER

    def within(self, first: int, last: int) -> "Period":
        return replace(self, since=max(self.since, first), until=min(self.until, last))

    def local(self, instant: int) -> datetime:
        return as_datetime(min(max(instant, 0), LATEST_US)).astimezone(ZoneInfo(self.tz))  # no data lies beyond

    def as_keywords(self) -> dict[str, Any]:
        """Give `since` and `until` as the public functions take them."""
        ends = {"since": self.since, "until": self.until}
        return {name: self.local(end) if abs(end) < FOREVER else None for name, end in ends.items()}

    def days(self) -> dict[date, int]:
        """Give each day that a closed period touches, with the instant at which its part of the period begins."""
        first, last = self.local(self.since).date(), self.local(max(self.until - 1, self.since)).date()
        days = (first + timedelta(later) for later in range((last - first).days + 1))
        return {day: max(_midnight(day, self.tz), self.since) for day in days}

    def when(self) -> str:
        """Word the period to follow a verb, with a space and a preposition in front; or give nothing for all time.

        >>> [choose_period(*ends).when() for ends in [("2026-03-02", "2026-03-03"), ("2026-03", "2026-04"), ()]]
        [' on 2 March 2026', ' in March 2026', '']
        """
        text = str(self)
        preposition = "from" if " to " in text else "on" if text[0].isdigit() else "in"
        return "" if self.is_all_time else f" {preposition} {text}"

    def __str__(self) -> str:
        """Name the period as a person would.

        >>> print(choose_period(month="2026-03"), choose_period("2026-03-02", "2026-03-09"), sep="; ")
        March 2026; 2 March 2026 to 8 March 2026
        """
        if not self.is_closed:
            words = (f"{name} {at:%Y-%m-%d %H:%M %Z}" for name, at in self.as_keywords().items() if at)
            return " ".join(["the time", *words])
        since, until = self.local(self.since), self.local(self.until)
        if not since.time() == until.time() == time():
            return f"{since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M %Z}"
        if self == _month(since.year, since.month, self.tz):
            return f"{since:%B %Y}"
        return " to ".join(dict.fromkeys(f"{day.day} {day:%B %Y}" for day in (since, until - timedelta(1))))


def choose_period(since: Any = None, until: Any = None, month: str | None = None, tz: str = "UTC") -> Period:
    if month is None:
        return _not_empty(since, until, tz)
    if since is not None or until is not None:
        raise TelemetryError("--month does not go with --since or --until.", "Give one or the other.")
    if (period := _named_month(month, tz)) is None:
        raise TelemetryError(f"--month is {quoted(month)}.", "Give a month such as 2026-03, or last, or this.")
    return period


def period_against(given: Any, period: Period | None) -> Period:
    """Read the period that --against names. `period` is the report's own, or None if its jobs have no clock times."""
    if period is None:
        raise TelemetryError("no job has clock times, so there is no other period.", "Give --against a job table.")
    ends = given if isinstance(given, tuple | list) else re.split(r"\.\.|,| to |/(?=\d{4}-)", str(given))
    text, length = str(given).strip().lower(), period.until - period.since
    start = period.local(period.since)
    if len(ends) == 2:
        other = _not_empty(ends[0] or None, ends[1] or None, period.tz, ("--against", "--against"))
    elif text == "previous" and period == _month(start.year, start.month, period.tz):
        other = _month(start.year, start.month - 1, period.tz)
    elif back := length if text == "previous" else text[-1:].isalpha() and duration_us(text):
        other = replace(period, since=period.since - back, until=period.since)
    elif month := _named_month(text, period.tz):
        other = month
    else:
        try:
            since = parse_instant(given, period.tz, "--against")
        except TelemetryError as error:
            cure = "Give a month such as 2026-02, a range such as 2026-02-01..2026-02-08, previous, or a job table."
            raise TelemetryError(error.cause, cure) from error
        other = replace(
            period, since=since, until=min(since + length, period.since if since < period.since else FOREVER)
        )
    if other.since < period.until and period.since < other.until:
        raise TelemetryError(
            f"--against is {other}, which overlaps the report's period, {period}.",
            "Give the report's own period with --month, or --since and --until, and another with --against.",
        )
    return other


def _not_empty(since: Any, until: Any, tz: str, options: tuple[str, str] = _OPTIONS) -> Period:
    period = Period.of(since, until, tz, options)
    if period.since >= period.until:
        cause = f"the period is empty: it begins at {quoted(since)} and ends at {quoted(until)}."
        raise TelemetryError(cause, "The end is not part of it: for one day, end on the next day's date.")
    return period


def _named_month(text: str, tz: str) -> Period | None:
    text = text.strip().lower()
    if text in _MONTHS_AGO:
        today = datetime.now(ZoneInfo(tz))
        return _month(today.year, today.month - _MONTHS_AGO[text], tz)
    found = _MONTH.fullmatch(text)
    return _month(int(found[1]), int(found[2]), tz) if found else None


def _month(year: int, month: int, tz: str) -> Period:
    """Give a calendar month as a period. Month 0 is December of the year before."""
    since, until = (_midnight(date(year + count // 12, count % 12 + 1, 1), tz) for count in (month - 1, month))
    return Period(since, until, tz)


def _midnight(day: date, tz: str) -> int:
    return round(datetime.combine(day, time(), ZoneInfo(tz)).timestamp()) * SECOND
