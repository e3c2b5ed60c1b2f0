"""Conventional codes for a missing value, such as -999, where they lie far from a column's other values."""

from dataclasses import dataclass
from datetime import date

import numpy as np

from leastwise.formatting import format_count, quote_text
from leastwise.sources.batch import BatchLocation, ColumnIssue
from leastwise.sources.options import ColumnType, format_option, format_type_option
from leastwise.sources.parsing import dates


def _add_single_precision(*codes: float) -> frozenset[float]:
    return frozenset([*codes, *np.array(codes, np.float32).tolist()])


_FILL_VALUES = (1e20, 1e30, 9.96921e36, 3.4028235e38)
_CERTAIN_CODES = _add_single_precision(
    *(1 - 10.0**digits for digits in range(3, 10)),
    -999.9,
    -9999.9,
    -666666666.0,
    *_FILL_VALUES,
    *(-value for value in _FILL_VALUES),
)
# These are real values too, so they count only where they are repeated in a column of many distinct values.
_POSSIBLE_CODES = _add_single_precision(-99.0, -99.9, -99.99, -200.0, -999.25, -999.99, 9999.0, 9999.9, -32768.0)
_PLACEHOLDER_DATES = (date(1753, 1, 1), date(1899, 12, 30), date(1899, 12, 31), date(1900, 1, 1), date(1970, 1, 1))
MISSING_CODES: dict[ColumnType | None, frozenset[float]] = {
    "number": _CERTAIN_CODES.union(_POSSIBLE_CODES),
    "date": frozenset(float((day - date(1970, 1, 1)).days) for day in _PLACEHOLDER_DATES),
}
_MIN_DISTINCT_COUNT = 20
_MIN_DISTANCE = 5  # so that midnight is near any other time of day


@dataclass(frozen=True)
class _Occurrences:
    row_count: int
    first_index: int
    first_location: str

    def merge(self, other: _Occurrences) -> _Occurrences:
        first = min(self, other, key=lambda occurrences: occurrences.first_index)
        return _Occurrences(self.row_count + other.row_count, first.first_index, first.first_location)


@dataclass(frozen=True, eq=False)
class CodeEvidence:
    """The values of a column that are in `MISSING_CODES`, and the extremes of the others."""

    kind: ColumnType
    occurrences: dict[float, _Occurrences]
    extremes: np.ndarray  # the smallest and the largest distinct values, in order

    @classmethod
    def from_values(cls, values: np.ndarray, kind: ColumnType, location: BatchLocation) -> CodeEvidence:
        is_code = np.isin(values, list(MISSING_CODES[kind]))
        rows = np.flatnonzero(is_code)
        codes, first_indices, counts = np.unique(values[rows], return_index=True, return_counts=True)
        occurrences = {
            code: _Occurrences(row_count, location.start + row, location.describe(row))
            for code, row, row_count in zip(codes.tolist(), rows[first_indices].tolist(), counts.tolist(), strict=True)
        }
        return cls(kind, occurrences, _select_extremes(values[~is_code & np.isfinite(values)]))

    def merge(self, other: CodeEvidence) -> CodeEvidence:
        merged = {
            code: occurrences_of_code.merge(other.occurrences[code])
            for code, occurrences_of_code in self.occurrences.items()
            if code in other.occurrences
        }
        extremes = _select_extremes(np.concatenate([self.extremes, other.extremes]))
        return CodeEvidence(self.kind, self.occurrences | other.occurrences | merged, extremes)

    def is_near(self, code: float) -> bool:
        """Whether `code` could be an ordinary value. More rows can only bring it nearer."""
        if not len(self.extremes):
            return False
        low, high = self.extremes[0], self.extremes[-1]
        if self.kind == "number" and code < 0 <= low:  # the only negative value is far, however wide the range
            return False
        return bool(max(low - code, (code - high) / 2) <= max(high - low, _MIN_DISTANCE))

    def find_issue(self, label: str) -> ColumnIssue | None:
        has_many_values = len(self.extremes) >= _MIN_DISTINCT_COUNT
        find_missing_codes = [
            code
            for code, occurrences in sorted(self.occurrences.items())
            if not self.is_near(code) and (code in _CERTAIN_CODES or (has_many_values and occurrences.row_count > 1))
        ]
        if not find_missing_codes or len(self.extremes) < 2:
            return None
        code = max(find_missing_codes, key=lambda code: self.occurrences[code].row_count)
        description = f"{self._format_value(code)} in {format_count(self.occurrences[code].row_count, 'row')}"
        as_missing = format_option("missing_values", ",".join(map(self._format_value, find_missing_codes))).replace(
            " ", "=", 1
        )
        return ColumnIssue(
            f"{description} may mean missing",
            f"Column {quote_text(label)} has {description}, from {self.occurrences[code].first_location} on, far from "
            f"its other values ({self._format_value(self.extremes[0])} to {self._format_value(self.extremes[-1])}). "
            f"If it means missing, pass {as_missing}; if it is real, pass {format_type_option(label, self.kind)}.",
        )

    def _format_value(self, value: float) -> str:
        return dates.format_iso(value) if self.kind == "date" else repr(float(value)).removesuffix(".0")


def _select_extremes(values: np.ndarray) -> np.ndarray:
    distinct = np.unique(values)
    return np.union1d(distinct[:_MIN_DISTINCT_COUNT], distinct[-1:])
