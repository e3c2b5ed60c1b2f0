"""Infers the sampling period of times, and extracts date parts. A date is a number of days since 1970."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

Unit = Literal["month", "week", "year_week", "weekday", "day", "second", "number"]

SECONDS_PER_DAY = 86_400  # seconds
MONDAY = -3  # the last Monday before 1970, in days
STEP_TOLERANCE = 0.25  # fraction of a step, so that a time that was rounded down stays in its period
DATE_PART_LEVELS = {
    "quarter": ("Q1", "Q2", "Q3", "Q4"),
    "month": ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"),
    "weekday": ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"),
    "hour": tuple(map(str, range(24))),
}
_PERIOD_NAMES: dict[tuple[Unit, float], str] = {
    ("month", 12): "year",
    ("month", 3): "quarter",
    ("year_week", 1): "week",
    ("second", 3600): "hour",
    ("second", 60): "minute",
    ("number", 1): "period",
}


@dataclass(frozen=True)
class Period:
    unit: Unit
    step: float  # in units
    origin: float  # the start of period 0, in units
    day: float = 0.0  # zero-based day of the month on which times fall

    @classmethod
    def from_times(cls, times: np.ndarray, are_dates: bool) -> Period | None:
        """Infer the period from sorted, distinct `times`. Return None if they are irregularly spaced."""
        if len(times) < 2:
            return None
        unit = _infer_unit(times) if are_dates else "number"
        ticks = _to_ticks(unit, times)
        if unit == "second":
            ticks = np.rint(ticks)
        intervals = np.diff(ticks)
        if not intervals.all() or np.abs(ticks).max() > 2**52:
            return None
        step = _infer_fractional_step(ticks) if np.any(ticks % 1) else float(np.gcd.reduce(intervals.astype(np.int64)))
        counts = (ticks - ticks[0]) / step
        is_regular = np.abs(counts - np.rint(counts)).max() < STEP_TOLERANCE and np.median(intervals) < 2.5 * step
        if not is_regular:
            return None
        return cls(unit, step, float(ticks[0]), _infer_day_of_month(times) if unit == "month" else 0.0)

    def compute_indices(self, times: np.ndarray) -> np.ndarray:
        """Return the period index of each of `times`, which must not be NaN."""
        counts = _to_ticks(self.unit, times) - (self.origin - STEP_TOLERANCE * self.step)
        if self.step != 1:
            counts /= self.step
        return np.floor(counts, out=counts).astype(np.int64)

    def compute_future_times(self, last_time: float, steps: np.ndarray) -> np.ndarray:
        """Return the times `steps` periods after `last_time`, on the same day of the month or week."""
        offset = steps * self.step
        if self.unit == "month":
            start, end = (
                _to_month_starts(_to_months(np.array([last_time])) + offset + month_offset) for month_offset in (0, 1)
            )
            return np.minimum(start + self.day, end - 1) + last_time % 1
        if self.unit == "year_week":
            years, weeks = np.divmod(_to_ticks("year_week", np.array([last_time])) + offset, 52)
            return _to_month_starts(12 * years) + 7 * weeks + last_time % 1
        if self.unit == "weekday":
            weeks, days = np.divmod(_to_ticks("weekday", np.array([last_time])) + offset, 5)
            return MONDAY + 7 * weeks + days + last_time % 1
        return last_time + offset * {"week": 7, "second": 1 / SECONDS_PER_DAY}.get(self.unit, 1)

    @property
    def name(self) -> str:
        if (self.unit, self.step) in _PERIOD_NAMES:
            return _PERIOD_NAMES[self.unit, self.step]
        if self.unit == "number":
            return f"step of {self.step:.4g}"
        return self.unit if self.step == 1 else f"{self.step:g} {self.unit.removeprefix('year_')}s"

    @property
    def cycles(self) -> dict[str, int]:
        """The length in periods of each applicable seasonal cycle: day, week or year."""
        lengths: dict[Unit, dict[str, int]] = {
            "month": {"year": 12},
            "week": {"year": 52},
            "year_week": {"year": 52},
            "weekday": {"week": 5, "year": 260},
            "day": {"week": 7, "year": 364},
            "second": {"day": SECONDS_PER_DAY, "week": 7 * SECONDS_PER_DAY},
            "number": {"year": 1} if round(1 / self.step) in (4, 12) else {},
        }
        counts = {cycle: round(length / self.step, 6) for cycle, length in lengths[self.unit].items()}
        return {cycle: int(count) for cycle, count in counts.items() if count > 1 and not count % 1}


def compute_date_part_codes(part: str, days: np.ndarray) -> np.ndarray:
    """Return each date's year, or its level index for any other `part`. `days` must not contain NaN."""
    if part == "hour":
        return np.rint(days * SECONDS_PER_DAY * 1000) // 3_600_000 % 24
    if part == "weekday":
        return (np.floor(days) - MONDAY) % 7
    months = _to_months(days)
    if part == "year":
        return months // 12 + 1970
    return months % 12 // (3 if part == "quarter" else 1)


def extract_date_part(part: str, days: np.ndarray) -> pl.Series:
    is_known = np.isfinite(days)
    numbers = pl.Series(
        np.where(is_known, compute_date_part_codes(part, np.where(is_known, days, 0)), np.nan), nan_to_null=True
    )
    if part not in DATE_PART_LEVELS:
        return numbers
    return pl.Series(DATE_PART_LEVELS[part], dtype=pl.Enum(DATE_PART_LEVELS[part])).gather(numbers.cast(pl.UInt32))


def _infer_fractional_step(times: np.ndarray) -> float:
    """Return the step between possibly rounded `times`: 1/n for an integer n, if one fits."""
    intervals, time_range = np.diff(times), times[-1] - times[0]
    step_count = np.rint(intervals / intervals[intervals < 1.5 * intervals.min()].mean()).sum()
    steps_per_unit = np.rint(step_count / time_range)
    return float(
        1 / steps_per_unit
        if steps_per_unit and abs(time_range * steps_per_unit - step_count) < STEP_TOLERANCE / 2
        else time_range / step_count
    )


def _infer_day_of_month(times: np.ndarray) -> float:
    """Infer the zero-based day of the month of `times`, allowing for short months that clip it to their last day."""
    months = _to_months(times)
    days = np.floor(times) - _to_month_starts(months)
    lengths = _to_month_starts(months + 1) - _to_month_starts(months)
    if np.array_equal(days, lengths - 1):
        return 30.0
    return float(days.max() if np.array_equal(days, np.minimum(days.max(), lengths - 1)) else days.min())


def _infer_unit(times: np.ndarray) -> Unit:
    days = np.floor(times)
    intervals = np.diff(days)
    if not intervals.all():
        return "second"
    if intervals.min() >= 25 and np.diff(_to_months(days)).all() and np.any(intervals % 28):
        return "month"
    if (
        intervals.min() >= 7
        and np.any(intervals % 7)
        and np.isin(days - _to_month_starts(_to_months(days) // 12 * 12), 7 * np.arange(52)).all()
    ):
        return "year_week"  # Stata's calendar: 52 weeks from each 1 January, of which the last is longer
    if intervals.min() >= 4 and np.median(intervals) % 7 == 0 and np.diff(_to_ticks("week", days)).all():
        return "week"
    has_weekend = np.any((days - MONDAY) % 7 > 4)
    return "weekday" if intervals.min() == 1 and intervals.max() > 2 and not has_weekend else "day"


def _to_ticks(unit: Unit, times: np.ndarray) -> np.ndarray:
    if unit == "number":
        return times
    if unit == "second":
        return times * SECONDS_PER_DAY
    if unit == "month":
        return _to_months(times)
    if unit == "year_week":
        years = _to_months(times) // 12
        return 52 * years + np.minimum((times - _to_month_starts(12 * years)) // 7, 51)
    if unit == "day":
        return np.floor(times)
    weeks = np.floor((times - MONDAY) / 7)
    return weeks if unit == "week" else 5 * weeks + np.minimum(np.floor(times) - MONDAY - 7 * weeks, 4)


def _to_months(days: np.ndarray) -> np.ndarray:
    whole_days = np.floor(days).astype(np.int64)
    if len(whole_days) and (width := int(whole_days.max()) - int(whole_days.min()) + 1) < len(
        whole_days
    ):  # each day is converted once
        return _to_months(whole_days.min() + np.arange(width)).take(whole_days - whole_days.min())
    return whole_days.astype("datetime64[D]").astype("datetime64[M]").astype(float)


def _to_month_starts(months: np.ndarray) -> np.ndarray:
    return months.astype(np.int64).astype("datetime64[M]").astype("datetime64[D]").astype(float)
