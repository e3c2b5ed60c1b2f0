"""Locating the table in a grid of cells: the longest run of rows of equal width, under the nearest header row."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, takewhile

from leastwise.errors import DataError
from leastwise.formatting import format_count, quote_text
from leastwise.sources.formats.headings import (
    BODY_ROW_COUNT,
    Row,
    count_subheadings,
    is_data_row,
    is_filled,
    is_missing_token,
    is_numeric_cell,
    split_columns,
)
from leastwise.sources.options import ReadOptions, format_option

_FOOTNOTE = re.compile(r"(?i)(sources?|notes?|quelle|fuente|fonte) ?:|[*#©†`]|\(\d+ rows?\)")
_MAX_COLUMNS = 200  # the maximum number of columns examined


class RowPattern:
    """The widths, numeric columns and used columns of a table's data rows."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows[:BODY_ROW_COUNT]
        self.widths = range(min(map(len, self.rows)), max(map(len, self.rows)) + 1)

    @cached_property
    def numeric_columns(self) -> list[int]:
        return list(split_columns(self.rows)[0])

    @cached_property
    def used_columns(self) -> set[int]:
        counts = Counter(index for row in self.rows for index in _list_filled_columns(row))
        return {index for index, count in counts.items() if 2 * count >= len(self.rows)}

    @cached_property
    def named_columns(self) -> set[int]:
        """The indices of the columns that a header must name. The first may be an index without a name."""
        return set(sorted(self.used_columns)[len(self.used_columns) > 2 :])

    def is_complete(self, row: Row) -> bool:
        return self.named_columns <= set(_list_filled_columns(row)) and not is_filled(row[self.widths[-1] :])

    def is_data(self, row: Row) -> bool:
        cells = (row[index] for index in self.numeric_columns)
        return len(row) in self.widths and any(cell != "" and is_numeric_cell(cell) for cell in cells)

    def is_prose(self, row: Row) -> bool:
        """Whether a row is a line of text, and not a data row with a field too many or too few."""
        if len(row) > self.widths[-1]:
            return bool(self.numeric_columns) and not _count_numeric_cells(row)
        return len(row) == 1 < self.widths[0] - 1 and not is_numeric_cell(row[0])

    def list_misplaced_words(self, row: Row) -> list[object]:
        """Return the text cells of `row` in numeric columns, or in any column if its width is unexpected."""
        cells = [row[index] for index in self.numeric_columns] if len(row) in self.widths else row
        return [cell for cell in cells if not is_numeric_cell(cell) and not is_missing_token(cell)]


@dataclass(frozen=True)
class TableLayout:
    """Row indices count from 0."""

    names: list[object] | None  # None if the table has no header
    header_index: int
    body_index: int  # of the first data row
    notes: list[str]

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[Row],
        name: str,
        options: ReadOptions,
        is_prose: Callable[[int], bool] = lambda index: False,
        is_aligned: bool = False,
    ) -> TableLayout:
        """Examine the first rows of a grid. `is_prose` says which of them are spaced or marked unlike the data."""
        indices = [index for index in range(options.skip_rows or 0, len(rows)) if is_filled(rows[index])]
        if not indices:
            raise DataError(f"{name} is empty. It needs a row of column names and rows of data.")
        original_rows, rows = rows, _replace_missing_tokens(rows, options)
        run = find_longest_run(rows, indices)
        pattern = RowPattern([rows[index] for index in run])
        top_index = (
            indices[0] if options.skip_rows is not None else _find_top_row(rows, indices, run[0], pattern, is_prose)
        )
        indices_below = [index for index in indices if index > top_index]
        body = [rows[index][:_MAX_COLUMNS] for index in indices_below[:40]]
        has_header = options.header
        if has_header is None:
            has_header = not is_data_row(
                rows[top_index][:_MAX_COLUMNS], body, presume_names=options.skip_rows is not None
            )
        first_text = quote_text(" ".join(map(str, next(row for row in rows if is_filled(row)))).strip())
        skipped_note = (
            f"; the rows above it, from {first_text} on, were skipped" if any(map(is_filled, rows[:top_index])) else ""
        )
        if not has_header:
            note = f"The data starts on row {top_index + 1} with no header, so the columns are column_1, column_2, ..."
            return cls(None, top_index, top_index, [note])

        notes = [f"The header is on row {top_index + 1}{skipped_note}."] if skipped_note else []
        names, subheading_count = list(original_rows[top_index]), count_subheadings(rows[top_index], body)
        for row in body[subheading_count:-1]:
            # pandas writes the name of its index on a row of its own.
            follows_heading = subheading_count or names[0] == ""
            if (
                follows_heading
                and _list_filled_columns(row) == [0]
                and pattern.list_misplaced_words(row)
                and len(row) > 1
            ):
                names[0] = row[0]
            elif not _is_annotation(row, pattern, is_aligned):
                break
            subheading_count += 1
        if subheading_count:
            notes.append(
                f"Skipped {format_count(subheading_count, 'row')} under the header, "
                "with units or descriptions and no data."
            )
        return cls(
            names, top_index, indices_below[subheading_count - 1] + 1 if subheading_count else top_index + 1, notes
        )


def find_longest_run(rows: Sequence[Row], indices: Sequence[int]) -> list[int]:
    """Return the consecutive `indices` whose rows have equal width and the most numeric cells in total."""

    def get_signature(index: int) -> tuple[int, bool]:
        return len(rows[index]), any(map(is_numeric_cell, (cell for cell in rows[index][:10] if cell != "")))

    def measure_run(run: list[int]) -> tuple[bool, int, int]:
        row = rows[run[len(run) // 2]]
        return len(row) > 1, len(run) * _count_numeric_cells(row[:10]), len(run)

    return max((list(run) for _, run in groupby(indices, get_signature)), key=measure_run)


def _find_top_row(
    rows: Sequence[Row], indices: Sequence[int], run_start: int, pattern: RowPattern, is_prose: Callable[[int], bool]
) -> int:
    """Return the header's index or, without a header, that of the first data row."""
    indices_above = [index for index in indices if index <= run_start]
    complete_indices = [index for index in indices_above if pattern.is_complete(rows[index])]
    for index in reversed(complete_indices):
        is_below_data = index - 1 in indices_above and pattern.is_data(rows[index - 1])
        if pattern.list_misplaced_words(rows[index]) and not _count_numeric_cells(rows[index]) and not is_below_data:
            block = [index]  # of names, units and titles, with no data between them
            while block[0] - 1 in complete_indices and not pattern.is_data(rows[block[0] - 1]):
                block.insert(0, block[0] - 1)
            # Units repeat, and names do not.
            index = min(block, key=lambda i: (is_prose(i), _has_duplicates(rows[i]), -i if is_prose(i) else i))
            return next(
                i for i in complete_indices if set(rows[i]) == set(rows[index])
            )  # a repeated header starts at its first
    # The names are numbers, some are blank, or there are none.
    first = next((index for index in complete_indices if not is_prose(index)), run_start)
    if not pattern.is_data(rows[first]) and pattern.numeric_columns:
        return first
    used_columns = pattern.used_columns
    for index in indices_above:
        filled_columns = _list_filled_columns(rows[index])
        is_adjacent = all(i in indices_above and len(rows[i]) >= len(rows[first]) - 1 for i in range(index, first))
        names_last_columns = (
            index == first - 1 and len(filled_columns) > 1 and filled_columns[-1] == max(used_columns, default=0)
        )
        if index == first or (
            is_adjacent
            and (2 * len(used_columns.intersection(filled_columns)) > len(used_columns) or names_last_columns)
        ):
            return index
    return first


def _has_duplicates(row: Row) -> bool:
    cells = [cell for cell in row if cell != ""]
    return len(set(cells)) < len(cells)


def _is_annotation(row: Row, pattern: RowPattern, is_aligned: bool) -> bool:
    """Whether a row under the header is a comment, or has units for only some of the aligned columns."""
    return len(row) not in pattern.widths and (
        str(row[0]).startswith("# ") or (is_aligned and not _count_numeric_cells(row))
    )


def _replace_missing_tokens(rows: Sequence[Row], options: ReadOptions) -> Sequence[Row]:
    """Replace the cells of `missing_values`, so that a row of them is not classified as a header."""
    missing_tokens = {str(token).strip() for token in options.missing_values if not is_numeric_cell(str(token))}
    return [["NA" if cell in missing_tokens else cell for cell in row] for row in rows] if missing_tokens else rows


def find_table_end(
    last_rows: Sequence[Row],
    body: Sequence[Row],
    source_name: str,
    options: ReadOptions,
    earlier_row_count: int = 0,
) -> tuple[int, list[str]]:
    """Return how many of `last_rows` are in the table whose data starts with `body`, and a note on the rest."""
    filled_indices = [index for index, row in enumerate(last_rows) if is_filled(row)]
    if options.skip_footer is not None or not body:
        kept_indices = filled_indices[: max(len(filled_indices) - (options.skip_footer or 0), 0)]
        return kept_indices[-1] + 1 if kept_indices else 0, []
    pattern, last_rows = RowPattern(_replace_missing_tokens(body, options)), _replace_missing_tokens(last_rows, options)
    after_empty_rows = (i for i in range(1, len(filled_indices)) if filled_indices[i] > filled_indices[i - 1] + 1)
    kept_count = next(
        (i for i in after_empty_rows if _is_start_of_other_table(last_rows, filled_indices[i], pattern)),
        len(filled_indices),
    )
    trailing_rows = [last_rows[index] for index in filled_indices[kept_count:]]
    # Rows that look like this table's may be more of it, so they are skipped only if they are few and have a title.
    has_title = bool(trailing_rows) and not pattern.is_complete(trailing_rows[0])
    if sum(map(pattern.is_data, trailing_rows)) > has_title * (earlier_row_count + kept_count) / 8:
        raise DataError(
            f"{source_name} holds a second table of {format_count(len(trailing_rows), 'row')}, "
            f"from {_quote_row(trailing_rows[0])} on. To read the first table, "
            f"pass {format_option('skip_footer', str(len(trailing_rows)))}; to read both, join them under one header."
        )
    prose_count = len(
        list(takewhile(pattern.is_prose, (last_rows[index] for index in reversed(filled_indices[:kept_count]))))
    )
    kept_count -= prose_count if prose_count > 1 else 0  # a single short row may be a truncated data row
    while kept_count and _is_footnote(last_rows, filled_indices[kept_count - 1], body):
        kept_count -= 1
    notes = [
        f"Skipped {format_count(len(filled_indices) - kept_count, 'row')} under the table, "
        f"from {_quote_row(last_rows[index])} on."
        for index in filled_indices[kept_count:][:1]
    ]
    return filled_indices[kept_count - 1] + 1 if kept_count else 0, notes


def _is_start_of_other_table(rows: Sequence[Row], start: int, pattern: RowPattern) -> bool:
    """Whether another table's header starts at row `start`. A single misplaced word is an invalid cell instead."""
    stop = next((index for index in range(start, len(rows)) if _count_numeric_cells(rows[index])), len(rows))
    words = {word for row in rows[start:stop] for word in pattern.list_misplaced_words(row)}
    has_names = any(len(_list_filled_columns(row)) > 1 for row in rows[start:stop])
    return len(words) > 1 and (has_names or stop == len(rows))


def _count_numeric_cells(row: Row) -> int:
    return sum(cell != "" and is_numeric_cell(cell) for cell in row[:_MAX_COLUMNS])


def _is_footnote(rows: Sequence[Row], index: int, body: Sequence[Row]) -> bool:
    """Whether row `index` is a footnote in the table's first column, and not a row label with missing values."""
    row, filled_columns = rows[index], _list_filled_columns(rows[index])
    first_column = min((column for data in body[:5] for column in _list_filled_columns(data)), default=0)
    width = max(map(len, body))
    if filled_columns[:1] != [first_column] or width - first_column < 2:
        return False
    text = str(row[first_column]).strip()
    if _FOOTNOTE.match(text):
        return len(filled_columns) == 1 or len(row) != width
    if len(filled_columns) > 1 or is_numeric_cell(text) or is_missing_token(text):
        return False
    names = [str(data[first_column]) for data in body if len(data) > first_column and sum(map(bool, data)) > 1]
    has_many_words = len(text.split()) >= max((len(name.split()) for name in names), default=1) + 2
    follows_empty_row = not all(map(is_filled, rows[max(index - 3, 0) : index]))
    return has_many_words and (len(row) < width or follows_empty_row or all(map(is_numeric_cell, names)))


def _list_filled_columns(row: Row) -> list[int]:
    return [index for index, cell in enumerate(row[:_MAX_COLUMNS]) if str(cell).strip()]


def _quote_row(row: Row) -> str:
    return quote_text(" ".join(text for cell in row if (text := str(cell).strip())))
