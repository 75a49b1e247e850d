"""Reads a time as people, logs and VPC flow logs write it."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from typing import NamedTuple

from dateutil import parser, tz

from ipamd.errors import Problem

_EPOCH = r"@?(\d{9,10}(?:\.\d+)?|\d{13}|\d{16}|\d{19})"
_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}
_AMOUNT = r"(\d{1,9}(?:\.\d+)?|an?\b) ?([a-z]+) ?"
_TWO_CLOCKS = (
    r"([^:]* )?(\d\d?:\d\d) ?(?:-|\u2013|\.\.|to) ?(\d\d?:\d\d)(z| [a-z]{3,5}| ?[+-]\d\d:?\d\d)?"
)
_WEEKDAYS = "monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"
_DAYS_AGO = {"today": 0, "yesterday": 1}
_CLOCKS_DIFFER_SECONDS = 60
_EXAMPLES = "write it like 2026-03-14T09:26:53Z, 'yesterday 14:30', '2h ago' or 1773480413"


class Span(NamedTuple):
    """In seconds since the epoch. A time that is given to the minute covers that whole minute."""

    first: float
    last: float

    def __str__(self) -> str:
        return f"{self.first:.3f}..{self.last:.3f}"


def read(text: str, now: datetime) -> Span:
    """A time without a zone is in that of `now`. Two times, as FIRST..LAST, are a range."""
    cleaned = " ".join(text.replace("\u2212", "-").strip().strip("\"'[]").lower().split())
    # A flow log's record has two numbers, `start` and `end`.
    pair = re.fullmatch(rf"{_EPOCH}[ ,-]+{_EPOCH}", cleaned)
    parts = pair.groups() if pair else cleaned.split("..", 1)
    if clocks := re.fullmatch(_TWO_CLOCKS, cleaned):  # the day and the zone are for both
        day, first, last, zone = clocks.groups("")
        parts = [f"{day}{first}{zone}", f"{day}{last}{zone}"]
    elif len(parts) == 2 and (shared := re.search(r" (utc|gmt)$", cleaned)):
        parts = [
            parts[0] + shared[0] * bool(re.search(r"(^| )\d\d?:[\d:]+ ?$", parts[0])),
            parts[1],
        ]
    try:
        spans = [_one(part.strip(), now) for part in parts]
    except (ValueError, ArithmeticError, OSError):
        raise Problem(f"{text[:60]!r} is not a time", _EXAMPLES) from None
    span = Span(spans[0].first, spans[-1].last)
    if span.first > span.last:
        raise Problem(f"{text[:60]!r} ends before it begins", "give the earlier time first")
    if span.first > now.timestamp() + _CLOCKS_DIFFER_SECONDS:
        raise Problem(f"{text[:60]!r} is in the future", "check its date and its time zone")
    if span.first < 10**9:
        raise Problem(f"{text[:60]!r} is too long ago", _EXAMPLES)
    return span


def as_text(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def _one(text: str, now: datetime) -> Span:
    if match := re.fullmatch(_EPOCH, text):
        digits = len(match[1].partition(".")[0])
        seconds = float(match[1]) / 10 ** max(digits - 10, 0)
        return Span(seconds, seconds + 0.999 * (digits <= 10 and "." not in text))
    if (ago := _seconds_ago(text)) is not None:
        return Span(now.timestamp() - ago, now.timestamp() - ago)
    return _on_the_calendar(text, now)


def _seconds_ago(text: str) -> float | None:
    if text == "now":
        return 0
    amounts = text.removeprefix("now").strip().removeprefix("-").removesuffix("ago").strip()
    found = re.findall(_AMOUNT, amounts)
    if not found or re.sub(_AMOUNT, "", amounts) or any(unit not in _UNITS for _, unit in found):
        return None
    return sum((1 if count[0] == "a" else float(count)) * _UNITS[unit] for count, unit in found)


def _on_the_calendar(text: str, now: datetime) -> Span:
    day = now.replace(hour=0, minute=0, second=0, microsecond=0)
    # A weekday is the last such day, unless a date comes with it.
    named = () if re.search(r"\d{4}(?<![+-]\d{4})", text) else enumerate(_WEEKDAYS)
    for word, days in (_DAYS_AGO | {name: (day.weekday() - n) % 7 for n, name in named}).items():
        if word in text:
            day -= timedelta(days=days)
            text = text.replace(word, day.date().isoformat() + " " * text.endswith(word)).strip()
            text = re.sub(r"^(.+) (\d{4}-\d\d-\d\d)$", r"\2 \1", text)
    # A bare number could be an hour, a day or a year. A bare month would get today's day.
    if re.fullmatch(r"[\d.+-]{0,7}|[a-z]+,?( \d{4})?", text):
        raise ValueError(text)
    if (date := re.match(r"(\d\d?)[/.-](\d\d?)[/.-]\d", text)) and (
        int(date[1]) != int(date[2]) and max(int(date[1]), int(date[2])) <= 12
    ):
        raise Problem(f"in {text[:60]!r}, day and month could be either way round", _EXAMPLES)
    # dateutil would read UTC+2 as POSIX does, which is two hours behind UTC.
    text = re.sub(r"(UTC|GMT) ?(?=[+-]\d)", "", text.upper())
    # Go prints both an offset and a name. Apache puts a colon after the date.
    text = re.sub(r"(?<=[+-]\d{4}) [A-Z]{3,5}$", "", re.sub(r"(?<=/\d{4}):", " ", text))

    def zone(name: str | None, offset: int | None) -> tzinfo | None:
        if offset is not None:
            return tz.tzoffset(None, offset)
        if name and name != now.tzname():
            raise Problem(f"the time zone {name} is not known", "give an offset, such as +01:00")
        return now.tzinfo

    # The parts that the text leaves out are taken from the default.
    first, last = (
        parser.parse(text, default=default.replace(tzinfo=None), tzinfos=zone).timestamp()
        for default in (day, day.replace(hour=23, minute=59, second=59))
    )
    return Span(first, last + 0.999 * (not re.search(r":\d\d[.,]\d", text)))
