"""Infer a column's type from a sample of its cells."""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl

from leastwise.sources import names
from leastwise.sources.missing_tokens import NUMERIC_MISSING_TOKENS
from leastwise.sources.options import ColumnType
from leastwise.sources.parsing import dates, numbers
from leastwise.sources.parsing.column_sample import ColumnSample
from leastwise.sources.parsing.text import normalize_text

_MAX_LEVELS = 30
_PACKED = r"^(19|20)\d\d(0[1-9]|1[0-2])((\d\d){1,4})?$"  # 202304, 20230403, and so on down to the second
_LAST_SERIAL = 51_136  # the start of 2040
_DATE_NAME = re.compile(
    r"(?<!to )\b(date|datum|fecha|datetime|dob)\b|(order|sale|start|end|birth|due|ship|invoice|trade|hire)date\b"
)
_MONTH_AND_YEAR = r"(0[1-9]|1[0-2])\.(19|20)\d\d"  # 01.2023
_BAND = r"(?i)^([<>≤≥]=? ?\d+|\d+ ?(\+|or (more|less|over)|and (over|above|under))|\d+ ?(-|–|to) ?\d+)( ?\p{L}+)?$"
_OPEN_BAND = r"^\d+-$"  # 1935-, which beside other numbers is negative
_NUMBERED = r"^\d+([.)_]| -) *\p{L}"  # 1. East
_NUMBER_OR_DATE_PREFIX = (  # how one may start
    r"\n\W*(\d|[A-Z]{3}\d|kr|Rs|(?i:[a-z]{1,3}\W+\d|[qh]\d|[a-z]{3}\W|[a-z]*day\b"
    r"|jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec))"
)
_PERIOD = r"(?i)\d\W?[qhwm]\d|^[qh]\d|\dq"  # 2023-Q1
_LONG_PAIR = r"^(2[5-9]|[3-9]\d|\d{3,}):\d\d$"  # 45:10
_LETTERED = r"^\d+[A-Za-z]$"  # 136A
_UNSUPPORTED_NUMBER = r"^[\d&&[^0-9]][\d.,]*$|^\p{Sc}[\d.,]+ ?(?i:k|m|bn?)$"  # digits of other scripts, and $2.7M


@dataclass(frozen=True)
class InferredType:
    """The inferred type of a column."""

    kind: ColumnType
    as_label: ColumnType  # its type when it is used as a grouping label
    levels: tuple[str, ...] | None = None  # their order, if it is declared to be a category
    remark: str | None = None  # how it was read, where that could surprise
    may_be_date: bool = False  # whether its numbers can be read as dates where a formula needs dates
    needs_full_scan: bool = False

    @property
    def is_numeric_date(self) -> bool:
        """Whether it holds numbers, such as 20230403, that were inferred to be dates."""
        return self.kind == "date" and self.as_label == "code"


NUMBER, DATE, TEXT = InferredType("number", "code"), InferredType("date", "date"), InferredType("text", "text")
UNKNOWN = InferredType("number", "code", needs_full_scan=True)


def infer_type(name: str, sample: ColumnSample, is_typed: bool = False) -> InferredType:
    """`is_typed` says that the format declares its column types, as Parquet does and CSV does not."""
    dtype = sample.dtype
    if dtype.is_temporal():
        return DATE
    if isinstance(dtype, pl.Categorical | pl.Enum):
        return TEXT
    if sample.cells.is_empty():
        return UNKNOWN
    if dtype.is_numeric():
        inferred_type = _infer_from_numbers(name, sample)
        is_declared_float = is_typed and not dtype.is_integer()
        return (
            InferredType("number", "code", may_be_date=True)
            if is_declared_float and inferred_type.kind == "date"
            else inferred_type
        )
    if dtype != pl.String:
        return NUMBER if dtype == pl.Boolean else TEXT
    if not sample.has_pattern(r"\d"):
        return _infer_from_words(sample)
    if not sample.has_pattern(_NUMBER_OR_DATE_PREFIX):
        return TEXT  # fast path for names such as S01
    if _has_codes(sample):
        return InferredType("text", "text", remark="as a category, for its leading zeros (I(column) reads a number)")
    if sample.has_pattern(r"\n0\d\.\d{4}\n") and all(
        re.fullmatch(_MONTH_AND_YEAR, cell) for cell in sample.distinct_text
    ):
        return DATE
    if collision := _find_numeric_collision(sample, is_typed):
        return InferredType(
            "text", "text", remark=f"as a category, since {collision} would be one number (I(column) reads that)"
        )
    if sample.non_plain_cells.is_empty():
        return _infer_from_numbers(name, sample)
    return _infer_from_text(sample)


def _infer_from_words(sample: ColumnSample) -> InferredType:
    words = {names.normalize_string(cell).lower() for cell in sample.distinct} - NUMERIC_MISSING_TOKENS
    if not words:  # but *, ** and *** are ratings, unless numbers follow
        is_rating = sample.has_pattern(r"\*") or sum(not cell.strip("- ") for cell in sample.distinct) > 1
        return InferredType("text", "text", needs_full_scan=True) if is_rating else UNKNOWN
    return NUMBER if words <= {"true", "false"} or words <= {"inf", "-inf"} else TEXT


def _has_codes(sample: ColumnSample) -> bool:
    if not sample.has_pattern(r"\n *0\d+ *\n"):
        return False
    return _is_mostly_true(sample.distinct_text.str.contains(r"^[\d-]+$"))


def _find_numeric_collision(sample: ColumnSample, is_typed: bool) -> str | None:
    """Name two codes that would become one number. In a text file or among many values, 1.5 and 1.50 are no codes."""
    may_have_codes = is_typed or sample.has_pattern(r"\n *\d+[eE]\d+ *\n")
    if not may_have_codes or (sample.has_pattern(r"\.") and not (is_typed and len(sample.distinct) <= _MAX_LEVELS)):
        return None
    cells = pl.DataFrame({"text": sample.distinct_text, "value": numbers.parse_plain(sample.distinct_text, ".")})
    colliding = cells.filter(pl.col("value").is_finite(), pl.col("value") != 0, pl.col("value").is_duplicated())
    return " and ".join(map(repr, colliding.sort("value", "text")["text"][:2])) or None


def _is_mostly_true(mask: pl.Series) -> bool:
    return 2 * mask.sum() >= len(mask) > 0


def _infer_from_numbers(name: str, sample: ColumnSample) -> InferredType:
    """Distinguish numbers from dates that are stored as numbers."""
    values = sample.plain_values.to_numpy()
    large_count = np.count_nonzero(values >= dates.SERIAL_1980)
    if not large_count or 2 * large_count < sample.plain_values.count():
        return NUMBER
    values = values[~np.isnan(values)]
    if large_count == len(values) and values.max() <= _LAST_SERIAL:
        return _infer_from_serials(name, pl.Series(values).unique())
    if not _is_mostly_packed(values):
        return NUMBER
    distinct = pl.Series(values).unique()
    digits = numbers.format_labels(distinct)
    packed = digits.filter(digits.str.contains(_PACKED))
    if len(packed) < 0.5 * len(distinct):
        return NUMBER
    packed = packed.filter(dates.TimestampParser(packed).parse_days(dates.DateFormat()).is_not_null())
    # By chance, one in eight numbers near 200,000 is a valid month, and one in thirty near 20 million a day.
    is_monthly = packed.str.len_chars().max() == 6
    has_evidence = len(packed) >= (6 if is_monthly else 3) or _DATE_NAME.search(names.split_name_words(name))
    # 200001, 200002, ... may be a counter, and 202301 may be a week.
    is_counter = is_monthly and (
        packed.str.starts_with("2000").all() or bool(re.search(r"\b(week|wk)", names.split_name_words(name)))
    )
    # One invalid day among many is a bad cell, but 202313 is a week or an identifier.
    tolerated_count = 0 if is_monthly else len(distinct) // 10
    if has_evidence and not is_counter and len(packed) >= max(len(distinct) - tolerated_count, 1):
        return InferredType(
            "date", "code", remark=f"as dates ({packed.min()!s} is {dates.format_iso(_parse_earliest_day(packed))})"
        )
    return UNKNOWN if len(packed) == len(distinct) else NUMBER


def _is_mostly_packed(values: np.ndarray) -> bool:
    """A fast check: whether at least half of `values` are integers that start with a recent year."""
    with np.errstate(all="ignore"):
        leading = values / 100 ** np.floor(np.log10(values) / 2)
        return bool(2 * np.count_nonzero((leading >= 19) & (leading < 21) & (values % 1 == 0)) >= len(values))


def _parse_earliest_day(packed: pl.Series) -> float:
    return float(dates.TimestampParser(packed.sort().head(1)).parse_days(dates.DateFormat()).item())


def _infer_from_serials(name: str, distinct: pl.Series) -> InferredType:
    first = distinct.sort()[0]
    example = f"{first:g} is {dates.format_iso(int(first) - dates.SERIAL_1970)}"
    if _DATE_NAME.search(names.split_name_words(name)):
        return InferredType("date", "code", remark=f"as a spreadsheet's dates ({example})", needs_full_scan=True)
    return InferredType("number", "code", may_be_date=True)


def _infer_from_text(sample: ColumnSample) -> InferredType:
    """Infer the type of a column with non-plain cells, by the majority of its distinct values."""
    text = sample.distinct_text
    stored_count = numbers.parse_stored(sample.text).drop_nulls().n_unique()
    if not stored_count and 2 * sum(
        bool(re.match(_NUMBER_OR_DATE_PREFIX, f"\n{cell}")) for cell in text.to_list()
    ) < len(text):
        return InferredType("text", "text", needs_full_scan=sample.plain_values.count() > 0)
    is_plain = numbers.parse_plain(text, ".").is_not_null()
    plain_count = int(is_plain.sum()) + stored_count
    if len(text) > 1 and (all(map(_is_season, text)) or text.str.contains(_OPEN_BAND).all()):
        return TEXT
    if (
        2 * plain_count < len(text) + stored_count
        and _is_mostly_true(_flag_dates(text.head(100)))
        and _is_mostly_true(is_date := _flag_dates(text))
    ):
        # These patterns have other uses, so they count only if every cell matches.
        if not text.str.contains(_PERIOD).any() and not text.str.contains(_LONG_PAIR).any():
            return DATE
        if is_date.all() or is_date.sum() >= 0.97 * len(text) > 100:
            return InferredType("date", "text")  # a quarter's text is a better label than its first day
        return TEXT
    if _is_categorical(sample, len(text) + stored_count):
        return InferredType("text", "text", needs_full_scan=plain_count > 0)

    parsed = sample.parsed_numbers
    is_parsable = parsed["."].is_not_null() | parsed[","].is_not_null()
    units = [unit for unit in parsed["unit"].filter(is_parsable).drop_nulls().unique() if unit]
    # 2Story is a level and 2 kg a number; 2kg is a number only among many similar cells; 12 Main is an address.
    if len(text) <= 10 or len(units) > 2:
        is_parsable &= ~text.str.contains(r"\d\p{L}+$")
    if sum(not numbers.is_currency(unit) for unit in units) > 3:
        is_parsable &= parsed["unit"].fill_null("") == ""
    # In a mostly numeric column, conversion reports each unparsable cell with its row.
    number_count = (
        int((is_plain | (is_parsable & ~text.str.contains(_NUMBERED)) | text.str.contains(_UNSUPPORTED_NUMBER)).sum())
        + stored_count
    )
    if 2 * number_count >= len(text) + stored_count + (not plain_count):
        return NUMBER
    return InferredType("text", "text", needs_full_scan=plain_count > 0)


def _flag_dates(text: pl.Series) -> pl.Series:
    is_candidate = text.str.contains(
        r"\d\d.*\d|\d[-/.]\d\d?[-/.]\d\d|\d:\d|\d ?(?i:[ap]m|q\d)|\p{L}\d?\W+\d\d|\d\d\W*\p{L}{3}"
    )  # avoids parsing most names
    return (
        dates.TimestampParser(text).parse_any_format().is_not_null() if _is_mostly_true(is_candidate) else is_candidate
    )


def _is_categorical(sample: ColumnSample, distinct_count: int) -> bool:
    """Whether integers with signs or words are category levels: 0, 1, 2+; 136, 136A; 1 virgin, 8 pregnant."""
    non_plain = sample.non_plain_cells
    if (sample.plain_values.drop_nulls().drop_nans() % 1 != 0).any():
        return False
    if non_plain.str.contains(_LETTERED).all() and non_plain.str.slice(-1).is_in(list("kKmM")).not_().any():
        stems = non_plain.str.head(-1).cast(pl.Float64)
        if non_plain.str.slice(-1).n_unique() > 1 or (
            len(non_plain) > 1 and stems.is_in(sample.plain_values.implode()).all()
        ):
            return True
    if distinct_count > _MAX_LEVELS or len(non_plain) < 2 or 2 * len(sample.cells) < 3 * distinct_count:
        return False
    is_level_like = non_plain.str.contains(f"{_BAND}|{_LETTERED}|^[A-Z]$")
    if (is_level_like | (non_plain.str.contains(_OPEN_BAND) & non_plain.str.ends_with("+").any())).all():
        return True
    # One word among numbers may mean missing; several that recur are levels.
    if (
        (is_level_like.any() or non_plain.n_unique() > 1)
        and non_plain.is_duplicated().all()
        and sample.plain_values.count()
    ):
        return non_plain.filter(~is_level_like).str.contains(r"^\D+$").all() and distinct_count <= 15
    if (sample.plain_values != 0).any() or not non_plain.str.contains(r"^\d+ ?\p{L}|^\D+$").all():
        return False
    # Words after numbers: several different ones, or one beside a level that has no number.
    words = non_plain.str.extract(r"^\d+ ?(.*?)s?$").str.to_lowercase()
    has_none = normalize_text(sample.text).str.to_lowercase().eq("none").any()
    return distinct_count <= 12 and (words.n_unique() > 1 or has_none)


def _is_season(text: str) -> bool:
    """Whether `text` is a year range like 2011-12, which could be parsed as a month."""
    return bool(re.fullmatch(r"\d{4}[-/]\d\d", text)) and (int(text[:4]) + 1) % 100 == int(text[5:])
