"""Stata, SPSS and SAS files."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from leastwise.errors import DataError, make_missing_extra_error
from leastwise.sources.formats.spool import Spool
from leastwise.sources.formats.table import FormatMetadata, translate_read_errors
from leastwise.sources.names import Header
from leastwise.sources.options import ReadOptions, format_option

READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
_BATCH_ROW_COUNT = 200_000
_MAX_DAYS = 90_000_000  # from 1970: within the range of Polars' dates, and of int64 microseconds


class _TemporalEncoding(NamedTuple):
    """How a date or time is stored: as a count of `unit` since `epoch`."""

    dtype: pl.DataType
    unit: str
    epoch: str = "1960-01-01"


_DATE, _DATETIME, _TIME, _DURATION = pl.Date(), pl.Datetime("us"), pl.Time(), pl.Duration("us")
_UNITS_PER_DAY = {"day": 1, "second": 86_400, "millisecond": 86_400_000}
_UNITS_PER_YEAR = {"week": 52, "month": 12, "quarter": 4, "half": 2, "year": 1}
# Patterns of display formats, of which the first that matches applies.
_STATA_FORMATS = {
    r"%-?tcHH:MM(:SS)?": _TemporalEncoding(_TIME, "millisecond"),
    r"%-?t[cC].*": _TemporalEncoding(_DATETIME, "millisecond"),
    r"%-?t?d.*": _TemporalEncoding(_DATE, "day"),
    r"%-?tw.*": _TemporalEncoding(_DATE, "week"),
    r"%-?tm.*": _TemporalEncoding(_DATE, "month"),
    r"%-?tq.*": _TemporalEncoding(_DATE, "quarter"),
    r"%-?th.*": _TemporalEncoding(_DATE, "half"),
    r"%-?ty.*": _TemporalEncoding(_DATE, "year", "0000-01-01"),
}
_SPSS_FORMATS = {
    r"[AEJS]?DATE|QYR|MOYR|WKYR": _TemporalEncoding(_DATE, "second", "1582-10-14"),
    r"DATETIME|YMDHMS": _TemporalEncoding(_DATETIME, "second", "1582-10-14"),
    r"[DM]?TIME": _TemporalEncoding(_DURATION, "second"),
}
_SAS_FORMATS = {
    r"(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPSZ]?|(WEEK|WORD)DAT[EX]|(YY)?WEEK[UVW]|(WEEK|JUL)?DAY|DOWNAME"
    r"|DATE|JULIAN|PDJUL[GI]|MONYY|YYMON|MONNAME|MONTH|QTRR?|YEAR|NENGO|MINGUO|H(EB)?DATE|NLDATE[A-Z]*"
    r"|([BE]|IS|ND)8601DA|EURDF(D[DEN]|DWN|M[NY]|W[DK]X)": _TemporalEncoding(_DATE, "day"),
    r"DATETIME|(DATE|MDY)AMPM|DT(DATE|MONYY|WKDATX|WEEKV|YEAR|YYQC)|NLDATM[A-Z]*|EURDFDT"
    r"|([BE]|IS|ND)8601(D[NTXZ]|LX)": _TemporalEncoding(_DATETIME, "second"),
    r"TOD|TIMEAMPM|NLTIM(E|AP)|([BE]|IS|ND)8601(T[MXZ]|LZ)": _TemporalEncoding(_TIME, "second"),
    r"TIME|HHMM|HOUR|MMSS": _TemporalEncoding(_DURATION, "second"),
}


class StatisticalTable(Spool):
    """Cells are the stored codes; their labels are in `declared.value_labels`."""

    supported_options = frozenset({"encoding"})

    def __init__(self, path: Path, name: str, options: ReadOptions) -> None:
        try:
            import pyreadstat
        except ImportError:
            raise make_missing_extra_error(f"Reading {name}", "stats") from None
        if path.suffix.lower() == ".xpt" and path.stat().st_size % 80:  # the format stores no row count
            raise DataError(f"{name} ends in the middle of a record, so it is cut off. Copy it again.")
        encoding = options.encoding if options.is_given("encoding") else None
        reader = getattr(pyreadstat, READERS[path.suffix.lower()])
        read = partial(reader, str(path), encoding=encoding, output_format="polars", disable_datetime_conversion=True)
        with translate_read_errors(
            name, pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError
        ):
            try:
                metadata = read(metadataonly=True)[1]
                frames = _read_frames(read, _find_encodings(path.suffix.lower(), metadata.original_variable_types))
                declared = FormatMetadata(value_labels=metadata.variable_value_labels)
                super().__init__(frames, Header(metadata.column_names, name), declared)
            except UnicodeError:
                raise DataError(
                    f"The text in {name} is not {options.encoding.upper()}. "
                    f"Name its encoding with {format_option('encoding', 'latin1, say')}."
                ) from None


def _read_frames(
    read: Callable[..., tuple[pl.DataFrame, Any]], encodings: dict[str, _TemporalEncoding]
) -> Iterator[pl.DataFrame]:
    for offset in count(0, _BATCH_ROW_COUNT):
        frame = read(row_offset=offset, row_limit=_BATCH_ROW_COUNT)[0]
        encoded_columns = (frame[name] for name in encodings if frame.schema[name] != pl.String)
        yield frame.with_columns(_decode_times(counts, encodings[counts.name]) for counts in encoded_columns)
        if len(frame) < _BATCH_ROW_COUNT:
            return


def _find_encodings(suffix: str, display_formats: dict[str, str | None]) -> dict[str, _TemporalEncoding]:
    """Return the encoding of each date or time column. pyreadstat knows few formats, and wraps durations at a day."""
    encodings_by_pattern = {"read_dta": _STATA_FORMATS, "read_sav": _SPSS_FORMATS}.get(READERS[suffix], _SAS_FORMATS)
    encodings: dict[str, _TemporalEncoding] = {}
    for name, display_format in display_formats.items():
        for pattern, encoding in encodings_by_pattern.items():
            if re.fullmatch(rf"(?i:{pattern})[\d.]*", display_format or ""):
                encodings.setdefault(name, encoding)
    return encodings


def _decode_times(counts: pl.Series, encoding: _TemporalEncoding) -> pl.Series:
    """Convert stored counts. A week, month, quarter, half-year or year becomes its first day."""
    values, epoch = counts.cast(pl.Float64).fill_nan(None), np.datetime64(encoding.epoch)
    if per_year := _UNITS_PER_YEAR.get(encoding.unit):
        periods = values.fill_null(0).floor().clip(-200_000 * per_year, 200_000 * per_year).cast(pl.Int64).to_numpy()
        # Stata's year has 52 weeks, of which the first starts on 1 January.
        months, days = (periods // 52 * 12, periods % 52 * 7) if per_year == 52 else (periods * (12 // per_year), 0)
        starts = (epoch.astype("M8[M]") + months.astype("m8[M]")).astype("M8[D]").astype(np.int64) + days
        return pl.Series(counts.name, starts).set(values.is_null(), None).cast(pl.Date)
    per_day = _UNITS_PER_DAY[encoding.unit]
    if encoding.dtype in (_DATE, _DATETIME):
        values += float(epoch.astype(np.int64)) * per_day
    values = values.clip(-_MAX_DAYS * per_day, _MAX_DAYS * per_day)
    if encoding.dtype == _DATE:
        return (values.floor().cast(pl.Int64) // per_day).cast(pl.Date)
    microseconds = (values * (86_400e6 / per_day)).round().cast(pl.Int64)
    return (microseconds % 86_400_000_000 * 1000 if encoding.dtype == _TIME else microseconds).cast(encoding.dtype)
