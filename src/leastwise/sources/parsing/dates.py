"""Parse dates and times in common formats, as days since 1970 (UTC)."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from functools import lru_cache

import numpy as np
import polars as pl

ORDERS = {"dmy": "the day first", "mdy": "the month first"}
CLOCKS = {"h:mm": "hours and minutes", "m:ss": "minutes and seconds"}
DEFAULT_LATEST_YEAR = 2068  # as POSIX has it
SERIAL_1970, SERIAL_1980 = 25_569, 29_221  # spreadsheets count days from 1900
SHORT_YEAR = r"^(\d\d?([-/. ]\w+|\p{L}+\d?)|\p{L}+\d?( \d\d?,?)?)[-/. ']\d\d( |$)|^\d\d?\p{L}{3}\d\d( |:|$)"

_MICROSECONDS_PER_DAY = 86_400_000_000
_TICKS_PER_DAY = {"ms": 86_400_000, "us": _MICROSECONDS_PER_DAY, "ns": 1000 * _MICROSECONDS_PER_DAY}
_MAX_DAY = (date(9999, 12, 31) - date(1970, 1, 1)).days  # database sentinel for infinity
_MIN_DAY = (date.min - date(1970, 1, 1)).days
_MONTHS = "january february march april may june july august september october november december"
_TIMESTAMP = (
    r"(?i)^(?<day>.*?)(?:(?:^|[ T,]+|:)(?<hour>\d{1,4}):(?<minute>[0-5]\d)(?::(?<second>[0-5]\d))?(?<fraction>\.\d+)?"
    r" ?(?<half>[ap]m)? ?(?:Z|UTC|GMT|(?<zone>[-+]\d\d):?(?<zone_minute>\d\d)?)?)?$"
)
_OFFSET = r"(:\d\d(?:\.\d+)?) ?[-+]\d\d(?::?\d\d)?\s*$"
_PACKED_TIME = r"^(\d{8})T?(\d\d)(\d\d)?(\d\d)?Z?$"
_YEAR, _SHORT = r"(?P<year>[12]\d{3})", r"(?P<year>\d\d)"
# Lowercase date patterns with an unambiguous field order. A period maps to its first day.
_DATE_PATTERNS = (
    rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)?",  # 20230403, 202304
    r"(?P<year>\d{4})[-/. ]+(?P<month>\d\d?|[a-z]{3,})[-/. ]+(?P<day>\d\d?)\.?",  # 2023-04-03
    rf"{_YEAR}[-/](?P<month>\d\d)",  # 2023-04; but 2023-1 is as often a semester
    rf"{_YEAR}[-/: ]?m(?P<month>\d\d?)",  # 2023M04
    rf"{_YEAR}\W*(?P<month>[a-z]{{3,}})",  # 2023 Apr
    rf"(?P<month>\d\d?[-/.]|[a-z]{{3,}}\W*){_YEAR}",  # 4/2023, April 2023
    rf"(?P<month>[a-z]{{3,}})(?:-| ?'){_SHORT}",  # Apr-23, as spreadsheets show a month
    rf"{_YEAR}\W?q(?P<quarter>[1-4])",
    rf"q(?P<quarter>[1-4])\W*{_YEAR}",
    rf"q(?P<quarter>[1-4])[-/ ']+{_SHORT}",
    rf"(?P<quarter>[1-4])q\W?{_YEAR}",
    rf"(?P<quarter>[1-4])q\W?{_SHORT}",
    rf"{_YEAR}\W?h(?P<half>[12])",
    rf"h(?P<half>[12])\W+{_YEAR}",
    rf"{_YEAR}\W?w(?P<week>\d\d?)",
    rf"{_YEAR}[年년] ?(?P<month>\d\d?)[月월](?: ?(?P<day>\d\d?)[日일])?",
    r"(?P<day>\d\d?)[-/., ]*(?P<month>[a-z]{3,})[-/., ]*(?P<year>\d\d|\d{4})",  # 3 April 2023, 03APR23
    r"(?P<month>[a-z]{3,})[-/., ]+(?P<day>\d\d?)[-/., ]+(?P<year>\d\d|\d{4})",  # April 3, 2023
)
_AMBIGUOUS_ORDER = re.compile(r"(\d\d?)[-/. ]+(\d\d?)[-/., ]+(\d\d|\d{4})\.?")
_ORDINALS_AND_WEEKDAYS = re.compile(r"(?<=\d)(st|nd|rd|th)\b|^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[,. ]+")


@dataclass(frozen=True)
class DateFormat:
    """The settings that determine how date text is parsed. None means undetermined."""

    order: str | None = None
    clock: str | None = None  # the format of 19:40 without a date
    latest_year: int | None = None  # a two-digit year is one of the hundred up to this
    first_serial: int = SERIAL_1980  # a smaller number is too likely to be something else


class TimestampParser:
    """Splits normalized text into date and time parts, to be parsed under one or more date formats."""

    def __init__(self, text: pl.Series) -> None:
        self.text = text
        text = text.str.replace(r"(?i)^(\d\d?) ?([ap]m)$", "$1:00 $2")
        packed = text.str.contains(_PACKED_TIME)
        if packed.any():
            digits = text.str.replace_all("[TZ]", "").str.pad_end(14, "0")
            text = digits.str.replace(_PACKED_TIME, "$1 $2:$3:$4").zip_with(packed, text)
        self.parts = text.str.extract_groups(_TIMESTAMP).struct.unnest()
        is_time_only = (self.parts["day"] == "") & self.parts["half"].is_null()
        self.is_two_part_time = (is_time_only & self.parts["second"].is_null()).fill_null(False)  # such as 19:40
        self.is_three_part_time = (is_time_only & self.parts["second"].is_not_null()).fill_null(
            False
        )  # such as 1:01:06
        self.has_short_years = bool(self.parts["day"].str.contains(SHORT_YEAR).any())

    def parse_days(self, date_format: DateFormat) -> pl.Series:
        """Return each cell as days since 1970, or null if invalid. A setting that is None takes its default."""
        order = date_format.order or "dmy"
        latest_year = date_format.latest_year or DEFAULT_LATEST_YEAR
        date_texts = self.parts["day"].drop_nulls().unique()
        distinct_days = pl.Series(
            [_parse_day(date_text, order, latest_year) for date_text in date_texts], dtype=pl.Int64
        )
        epoch_days = self.parts["day"].replace_strict(date_texts, distinct_days, default=None, return_dtype=pl.Int64)
        values = _convert_ticks_to_days(
            epoch_days * _MICROSECONDS_PER_DAY + self._parse_microseconds(date_format.clock), _MICROSECONDS_PER_DAY
        )
        if not values.has_nulls():
            return values
        serials = self.text.str.extract(r"^(\d{5}(\.\d+)?)$").cast(pl.Float64)
        return values.fill_null(convert_serials(serials, date_format))

    def parse_any_format(self) -> pl.Series:
        """Return each cell as days since 1970, under any date format that parses it."""
        return self.parse_days(DateFormat("dmy", "m:ss")).fill_null(self.parse_days(DateFormat("mdy")))

    def find_ambiguous(self, date_format: DateFormat, field_name: str, values: tuple[object, object]) -> pl.Series:
        """Flag the cells that parse differently under the two `values` of the setting `field_name`."""
        first, second = (self.parse_days(replace(date_format, **{field_name: value})) for value in values)  # type: ignore[arg-type]
        return first.ne_missing(second)

    def _parse_microseconds(self, clock: str | None) -> pl.Series:
        hour, minute, second, fraction, zone, zone_minute = (
            pl.col(name).cast(pl.Float64).fill_null(0)
            for name in ("hour", "minute", "second", "fraction", "zone", "zone_minute")
        )
        meridiem = pl.col("half").str.to_lowercase()
        # Only a time without a date can be a duration of more than 24 hours.
        valid = (hour <= 24) | ((pl.col("day") == "") & meridiem.is_null())
        valid &= pl.col("second").is_not_null() | pl.col("fraction").is_null()
        hour = pl.when(meridiem.is_null()).then(hour).otherwise(hour % 12 + 12 * (meridiem == "pm"))
        offset = 60 * zone + pl.when(pl.col("zone").str.starts_with("-")).then(-zone_minute).otherwise(zone_minute)
        seconds: pl.Expr = pl.when(valid).then(60 * (60 * hour + minute - offset) + second + fraction)
        if clock == "m:ss":
            seconds = pl.when(self.is_two_part_time).then(60 * hour + minute + fraction).otherwise(seconds)
        return self.parts.select((seconds * 1e6).round().cast(pl.Int64)).to_series()


def to_days(values: pl.Series) -> pl.Series:
    """Convert typed dates, times and durations to days. A database's maximum date becomes infinity."""
    ticks = values.to_physical()
    unit = "ns" if values.dtype == pl.Time else getattr(values.dtype, "time_unit", None)
    converted = _convert_ticks_to_days(ticks, _TICKS_PER_DAY[unit]) if unit else ticks.cast(pl.Float64)
    if values.dtype not in (pl.Date, pl.Datetime):
        return converted
    return replace_infinity_sentinels(
        converted, (ticks >= 2**63 - 1, ticks <= 1 - 2**63) if unit == "ns" else (False, False)
    )


def replace_infinity_sentinels(
    values: pl.Series, extra_masks: tuple[pl.Series | bool, pl.Series | bool] = (False, False)
) -> pl.Series:
    is_positive_infinity = (values >= _MAX_DAY) | extra_masks[0]
    is_negative_infinity = (values <= _MIN_DAY) | extra_masks[1]
    if not is_positive_infinity.any() and not is_negative_infinity.any():
        return values
    return values.set(is_positive_infinity.fill_null(False), np.inf).set(is_negative_infinity.fill_null(False), -np.inf)


def convert_serials(serials: pl.Series, date_format: DateFormat) -> pl.Series:
    """Convert spreadsheet serial dates to days since 1970; null where out of range."""
    is_out_of_range = (serials < date_format.first_serial) | (serials >= 100_000)
    return (serials - SERIAL_1970).set(is_out_of_range.fill_null(False), None)


def parse_unambiguous_date(text: str) -> float | None:
    """Return `text` as days since 1970; None if it is invalid or ambiguous."""
    timestamps = TimestampParser(pl.Series([text]))
    value = timestamps.parse_days(DateFormat("dmy"))
    return replace_infinity_sentinels(value).item() if value.equals(timestamps.parse_days(DateFormat("mdy"))) else None


def has_zone(cells: pl.Series) -> bool:
    """Whether timestamps may have a zone other than UTC. In text, +00:00 may change to +01:00 in summer."""
    if isinstance(cells.dtype, pl.Datetime):
        return cells.dtype.time_zone not in (None, "UTC")
    return cells.dtype == pl.String and cells.str.contains(_OFFSET).any()


def strip_time_zone(cells: pl.Series) -> pl.Series | None:
    """Return `cells` as naive local timestamps; None if they have no time zone."""
    if not has_zone(cells):
        return None
    return cells.str.replace(_OFFSET, "$1") if cells.dtype == pl.String else cells.dt.replace_time_zone(None)


def format_labels(values: pl.Series) -> pl.Series:
    """Format days since 1970 as category labels."""
    return pl.Series(list(map(format_iso, values)), dtype=pl.String)


def format_iso(value: float) -> str:
    """Format days since 1970 as an ISO date or timestamp."""
    with suppress(OverflowError):
        timestamp = datetime(1970, 1, 1) + timedelta(seconds=round(value * 86400, 3))
        return timestamp.isoformat(" ").removesuffix(" 00:00:00")
    return f"day {value:g}"


def _convert_ticks_to_days(ticks: pl.Series, ticks_per_day: int) -> pl.Series:
    # Polars multiplies by the reciprocal, which would leave whole days a little off.
    return pl.Series(ticks.name, np.divide(ticks.to_numpy(), float(ticks_per_day)), nan_to_null=True)


@lru_cache(maxsize=200_000)
def _parse_day(text: str, order: str, latest_year: int) -> int | None:
    if not text:
        return 0  # a time alone
    if len(text) > 40:
        return None
    normalized = _ORDINALS_AND_WEEKDAYS.sub("", text.lower())
    if match := _AMBIGUOUS_ORDER.fullmatch(normalized):
        names = ("day", "month", "year") if order == "dmy" else ("month", "day", "year")
        return _compute_epoch_day(dict(zip(names, match.groups(), strict=True)), latest_year)
    for pattern in _DATE_PATTERNS:
        if match := re.fullmatch(pattern, normalized):
            return _compute_epoch_day(match.groupdict(), latest_year)
    return None


def _compute_epoch_day(parts: dict[str, str], latest_year: int) -> int | None:
    year = int(parts["year"])
    if len(parts["year"]) == 2:
        year = latest_year - (latest_year - year) % 100
    try:
        if "week" in parts:
            day = date.fromisocalendar(year, int(parts["week"]), 1)
        elif "quarter" in parts:
            day = date(year, 3 * int(parts["quarter"]) - 2, 1)
        elif "half" in parts:
            day = date(year, 6 * int(parts["half"]) - 5, 1)
        else:
            day = date(year, _parse_month(re.sub(r"\W", "", parts["month"])), int(parts.get("day") or 1))
    except ValueError:
        return None
    return (day - date(1970, 1, 1)).days


def _parse_month(text: str) -> int:
    """Return the number of a month that is given by number or by name; 0 if there is none."""
    if text.isdecimal():
        return int(text)
    return next((i for i, name in enumerate(_MONTHS.split(), 1) if name.startswith(text)), 0)
