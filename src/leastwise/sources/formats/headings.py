"""Heuristics that distinguish header and unit rows from data rows."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

from leastwise.sources.missing_tokens import NUMERIC_MISSING_TOKENS
from leastwise.sources.names import Header

Row = Sequence[object]

_NUMERIC_CELL = re.compile(r"[^\w]*\d[\W\d]*|[-+]?[\d.]+[eE][-+]?\d+|(?i:[-+]?inf(inity)?)")
_YEAR = re.compile(r"(1[6-9]|20)\d\d")
_DATE = re.compile(r"(19|20)\d\d([-/.QM]\w|\d\d(\d\d)?$)|\d\d?[-/.]\w+[-/.]\d\d")
_THOUSANDS = re.compile(r"\([$€£]?'?000s?\)|[$€£]'?000s?|'000s?")
_MAX_SUBHEADING_COUNT = 4
BODY_ROW_COUNT = 30  # the maximum number of data rows examined


def make_column_names(width: int) -> list[str]:
    return [f"column_{i}" for i in range(1, width + 1)]


def make_header(names: Sequence[str], rows: Sequence[Row], source_name: str, header_hint: str) -> Header:
    """An unnamed first column of dates is an index: usable as the time column, but a predictor only if named."""
    has_dates = bool(rows) and all(row and _DATE.match(str(row[0]).strip()) for row in rows[:10])
    if names[0] or not has_dates or "column_1" in names:
        return Header(names, source_name, header_hint)
    return Header(["column_1", *names[1:]], source_name, header_hint, index=["column_1"])


def is_filled(row: Row) -> bool:
    for cell in row:  # noqa: SIM110 (a generator would take three times as long)
        if cell != "" and not str(cell).isspace():
            return True
    return False


def is_numeric_cell(cell: object) -> bool:
    return not isinstance(cell, str) or bool(_NUMERIC_CELL.fullmatch(cell.strip()))


def split_columns(rows: Sequence[Row]) -> tuple[dict[int, list[object]], dict[int, list[object]]]:
    """Return the non-missing values of the numeric columns and of the text columns, by column index."""
    values: dict[int, list[object]] = {}
    for row in rows:
        for i, cell in enumerate(row):
            if not is_missing_token(cell):
                values.setdefault(i, []).append(cell)
    numeric_columns = {i: cells for i, cells in values.items() if 2 * sum(map(is_numeric_cell, cells)) > len(cells)}
    return numeric_columns, {i: cells for i, cells in values.items() if i not in numeric_columns}


def is_missing_token(cell: object) -> bool:
    return str(cell).strip().lower() in NUMERIC_MISSING_TOKENS


def _select_cells(row: Row, columns: dict[int, list[object]]) -> dict[int, object]:
    return {i: row[i] for i in columns if i < len(row) and not is_missing_token(row[i])}


def is_data_row(row: Row, rows_below: Sequence[Row], presume_names: bool) -> bool:
    """Whether the top `row` is data like `rows_below`, and not a header with numeric names."""
    if not any(map(is_numeric_cell, row)):
        return False
    numeric_columns, text_columns = split_columns(rows_below)
    numeric_column_cells = _select_cells(row, numeric_columns)
    if not numeric_column_cells or not all(map(is_numeric_cell, numeric_column_cells.values())):
        return False
    # Names such as 0, 1, 2 or 1850, 1860 are monotonic, which few data rows are.
    if series_type := _classify_sequence(numeric_column_cells.values()):
        return sum(
            _classify_sequence(_select_cells(data, numeric_columns).values()) == series_type for data in rows_below
        ) > 0.9 * len(rows_below)
    if any(cell in text_columns[i] for i, cell in _select_cells(row, text_columns).items()):
        return True
    if any(2 * len(set(cells)) <= len(cells) and len(cells) >= 10 for cells in text_columns.values()):
        return False  # the text above a categorical column is not one of its levels
    if any(map(_has_fraction, numeric_column_cells.values())):
        return True
    is_above_fractions = all(
        4 * sum(map(_has_fraction, numeric_columns[i])) >= 3 * len(numeric_columns[i]) for i in numeric_column_cells
    )
    return not is_above_fractions and not presume_names


def _has_fraction(cell: object) -> bool:
    return bool(re.search(r"[.,]\d*[1-9]", str(cell)))


def _classify_sequence(cells: Iterable[object]) -> str | None:
    """Return the type of sequence that `cells` form, or None."""
    texts = [str(cell).strip() for cell in cells]
    if all(re.search(r"^\d{4}-\d\d|\d/\d\d?/\d", text) for text in texts):
        return "dates" if len(set(texts)) == len(texts) else None
    try:
        numbers = list(map(float, texts))
    except ValueError:
        return None
    steps = {round(later - earlier, 9) for earlier, later in pairwise(numbers)}
    if not (all(step > 0 for step in steps) or all(step < 0 for step in steps)):
        return None
    if all(_YEAR.fullmatch(f"{number:g}") for number in numbers):
        return "years"
    if len(steps) == 1 and (len(numbers) > 2 or numbers == [0, 1]):
        return "evenly spaced"
    return "sorted" if len(numbers) > 5 else None


def count_subheadings(names: Row, rows: Sequence[Row]) -> int:
    """Return how many rows under the names describe the columns."""
    for i, row in enumerate(rows[:_MAX_SUBHEADING_COUNT]):
        body = rows[max(i + 1, min(_MAX_SUBHEADING_COUNT, len(rows) // 2)) :][:BODY_ROW_COUNT]
        if not is_filled(row) or not (
            _is_horizontal_rule(row) or _is_column_numbering(row, names, body) or _is_description(row, body)
        ):
            return i
    return min(len(rows), _MAX_SUBHEADING_COUNT)


def _is_horizontal_rule(row: Row) -> bool:
    return all(re.fullmatch(r"\s*(:?[-=_+]{3,}:?)?\s*", str(cell)) for cell in row)


def _is_column_numbering(row: Row, names: Row, body: Sequence[Row]) -> bool:
    """Whether a row gives the columns numbers, as (1), (2), (3), or years, and has no name of its own."""
    texts = [
        str(cell).strip().removesuffix(".0") for cell, name in zip(row, names, strict=False) if cell not in ("", name)
    ]
    if len(texts) < 2:
        return False
    if texts in ([f"({i})" for i in range(first, first + len(texts))] for first in (1, 2)):
        return True
    is_numbering = texts == [str(i + 1) for i in range(len(texts))]
    are_years = all(map(_YEAR.fullmatch, texts))
    if not is_numbering and not are_years:
        return False
    numeric_columns, text_columns = split_columns(body)
    if is_numbering:
        return bool(_select_cells(row, text_columns))  # a number where the rows below have names
    return bool(text_columns) and not any(
        _YEAR.fullmatch(str(cells[0]).removesuffix(".0")) for cells in numeric_columns.values()
    )


def _is_description(row: Row, body: Sequence[Row]) -> bool:
    """Whether `row` has descriptions or units in the numeric columns of `body`."""
    if any(is_numeric_cell(cell) and not is_missing_token(cell) and not _is_scale(cell) for cell in row[1:]):
        return False
    numeric_columns, text_columns = split_columns(body)
    numeric_column_cells, labels = _select_cells(row, numeric_columns), _select_cells(row, text_columns)
    if any(
        cell in (numeric_columns | text_columns)[i]
        for i, cell in (numeric_column_cells | labels).items()
        if not is_numeric_cell(cell)
    ):
        return False  # the same value occurs in `body`, so the row is data
    if len(numeric_column_cells) > 1 and all(re.fullmatch(r"\d+[a-z]", str(cell)) for cell in row):
        return True  # each column's width and type, as in 15s
    scales = [cell for cell in numeric_column_cells.values() if _is_scale(cell)]
    # "5 kg" is a value with its unit, but "1000 EUR" is a unit.
    texts = [
        str(cell)
        for cell in numeric_column_cells.values()
        if not is_numeric_cell(cell) and not re.match(r"\W*(?!10*\b)\d", str(cell))
    ]
    if len(texts) + len(scales) < len(numeric_column_cells):
        return False
    if any(_THOUSANDS.fullmatch(str(cell).strip()) for cell in scales) or any(map(_is_unit_or_question, texts)):
        return not labels or len(numeric_column_cells) > 1
    # A single text cell could be an invalid value, and one text repeated in all could mean "not detected".
    is_unnamed = bool(text_columns) and not labels
    has_unit_label = any(re.match(r"(?i)\W*(unit|einheit)", str(cell)) for cell in labels.values())
    return len(set(texts)) > 1 or (
        bool(texts) and (is_unnamed or has_unit_label or (len(texts) > 1 and not text_columns))
    )


def _is_scale(cell: object) -> bool:
    text = str(cell).strip()
    return bool(re.fullmatch(r"1(,?000)*(\.0)?", text) or _THOUSANDS.fullmatch(text))


def _is_unit_or_question(text: str) -> bool:
    return bool(re.fullmatch(r"[(\[].*[)\]]|[%$€£¥]|.*\w.*\?|10* ?[^\W\d]+", text.strip()))
