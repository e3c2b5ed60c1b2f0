"""Inference of the dialect of a delimited text file from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING

from leastwise.sources.formats.aligned import Alignment
from leastwise.sources.formats.headings import is_filled, is_numeric_cell, make_column_names
from leastwise.sources.formats.layout import TableLayout, find_longest_run
from leastwise.sources.options import ReadOptions

if TYPE_CHECKING:
    from _csv import Reader

# The csv module's own limit on a cell is 131,072 characters, and one setting serves the whole process.
csv.field_size_limit(2**31 - 1)

_SEPARATOR_NAMES = {";": "semicolons", "\t": "tabs", "|": "bars", ",": "commas"}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_COMMENT = re.compile(r"#(?!N/?A|\w+[!?])")  # but not a spreadsheet's error
_MIN_RUN_LENGTH = 30
_COUNTER_NAME = re.compile(
    r"(?i)^(.|nr|no\.?|num)$|id$|^id|index|number|row|obs|case|rank|order|run|trial|step|subject|sample|item|record"
    r"|time|period|month|week|day|year|epoch|iter"
)


@dataclass(frozen=True)
class FieldSplitter:
    """Splits lines into fields."""

    separator: str
    quotes: bool = True
    aligned: Alignment | None = None

    def make_reader(self, lines: Sequence[str], padded: bool = True, strict: bool = False) -> Reader:
        return csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            skipinitialspace=padded,
            strict=strict,
        )

    def has_prose_spacing(self, line: str) -> bool:
        """Whether a line's separators are spaced as in a sentence."""
        if self.aligned:
            return not re.search(r"^ |  |\t", line)
        return line.count(self.separator) == line.count(f"{self.separator} ")

    def split_lines(self, lines: Sequence[str]) -> tuple[list[list[str]], list[int]]:
        """Return the rows of `lines`, and the 1-based line number on which each row ends."""
        if self.aligned is not None:
            lines = self.aligned.convert_to_tsv("\n".join(line.rstrip("\r\n") for line in lines)).split("\n")
        reader, rows, end_lines = self.make_reader(lines), [], []
        for row in reader:
            rows.append(row)
            end_lines.append(reader.line_num)
        return rows, end_lines


@dataclass(frozen=True)
class TextDialect:
    fields: FieldSplitter
    names: list[str]
    body_line_offset: int  # the number of lines above the first data row
    sample: list[list[str]]  # the first rows of data
    quotes_text: bool  # whether all text is quoted and nothing else is, as R writes it
    notes: list[str]
    is_conclusive: bool  # whether the lines end within a long run of data, so that more lines would change nothing

    @classmethod
    def from_lines(cls, lines: Sequence[str], name: str, options: ReadOptions) -> TextDialect:
        separator_directive = re.fullmatch(r'"?sep=([\t -~])"?\W*', lines[0]) if lines else None
        lines = ["\n", *lines[1:]] if separator_directive else lines
        fields = _infer_field_splitter(
            lines, options.separator or (separator_directive[1] if separator_directive else None), options
        )
        rows, end_lines = fields.split_lines(lines)
        quotes_text = fields.quotes and _has_r_style_quoting(lines, fields)
        indices = [index for index in range(options.skip_rows or 0, len(rows)) if is_filled(rows[index])]
        run = find_longest_run(rows, indices) if indices else [0]
        comment_indices = list(
            takewhile(lambda index: index < run[0] and _COMMENT.match(lines[end_lines[index] - 1]), indices)
        )
        for index in comment_indices:
            # The last comments above the data can be its names and units. On a first line, # can be a name itself.
            is_last = index in comment_indices[-2:] and indices[len(comment_indices)] == run[0]
            first, *rest = rows[index]
            if len(comment_indices) > 1 or (fields.aligned and len(rest) == len(rows[run[0]])):
                rows[index] = rest if fields.aligned and first == "#" else [first.removeprefix("#"), *rest]
            is_name = len(comment_indices) == 1 and first == "#"
            if not is_name and not (is_last and len(rows[index]) >= len(rows[run[0]]) - (not fields.aligned)):
                rows[index] = [lines[end_lines[index] - 1].strip()]

        def is_prose(index: int) -> bool:
            return fields.has_prose_spacing(lines[end_lines[index] - 1]) > fields.has_prose_spacing(
                lines[end_lines[run[-1]] - 1]
            )

        short_header_index = _find_short_header(rows, options)
        has_row_names = short_header_index is not None and (
            options.row_names
            or _has_row_names(rows[short_header_index], rows[short_header_index + 1 :], fields, quotes_text)
        )
        if short_header_index is not None and has_row_names:
            rows[short_header_index] = ["", *rows[short_header_index]]
            options = replace(options, skip_rows=short_header_index, header=True)
        layout = TableLayout.from_rows(rows, name, options, is_prose, is_aligned=bool(fields.aligned))

        sample = [row for row in rows[layout.body_index :] if is_filled(row)]
        if layout.names is None:
            names = make_column_names(max(i + 1 for row in sample[:10] for i, cell in enumerate(row) if cell.strip()))
        else:
            names = [str(cell).strip() for cell in layout.names]
            while not names[-1] and not any(is_filled(row[len(names) - 1 :]) for row in sample[:10]):
                names.pop()

        notes = []
        if fields.aligned is not None:
            notes.append("Fields are separated by spaces.")
        elif fields.separator in ";\t|" and len(names) > 1:
            notes.append(f"Fields are separated by {_SEPARATOR_NAMES[fields.separator]}.")
        if has_row_names:
            notes.append("The rows have one more field than the header, so their first is the row's name.")
        body_line_offset = end_lines[layout.body_index - 1] if layout.body_index else 0
        sample = [rows[index] for index in run if index >= layout.body_index] or sample
        is_conclusive = run[-1] == indices[-1] and len(run) >= _MIN_RUN_LENGTH
        return cls(fields, names, body_line_offset, sample, quotes_text, notes + layout.notes, is_conclusive)

    @property
    def width(self) -> int:
        """The most common field count of a row. With trailing separators it exceeds the number of names."""
        return max(len(self.names), _find_modal_width(self.sample))

    @property
    def has_blanks_in_last_column(self) -> bool:
        """Whether the last column has blanks, so that an extra empty field could indicate shifted values."""
        return not all(is_filled(row[len(self.names) - 1 :]) for row in self.sample)


def _find_modal_width(rows: Sequence[Sequence[str]]) -> int:
    widths = Counter(map(len, filter(is_filled, rows)))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _infer_field_splitter(lines: Sequence[str], separator: str | None, options: ReadOptions) -> FieldSplitter:
    if separator not in (None, " "):
        return FieldSplitter(str(separator), options.quotes)
    table = lines[options.skip_rows or 0 :]
    lines = [line for line in table if line.strip()]
    lines = [line for line in lines if not _COMMENT.match(line)] or lines
    delimited = FieldSplitter(_infer_separator(lines), options.quotes)
    if separator is None and not _may_be_aligned(lines, delimited):
        return delimited
    aligned = FieldSplitter("\t", options.quotes, Alignment.from_lines(table))
    return (
        aligned
        if separator or _count_numeric_fields(lines, aligned) > _count_numeric_fields(lines, delimited)
        else delimited
    )


def _may_be_aligned(lines: Sequence[str], delimited: FieldSplitter) -> bool:
    """Whether the lines have no other separator, or have tabs beside runs of spaces."""
    if delimited.separator == "\t":
        return 2 * sum(bool(re.search(r"[\d.]  +[-+.\d]", line)) for line in lines) > len(lines)
    # A title or a quoted name may hold the separator, but then few other lines do.
    unquoted = re.sub(r'"[^"]*"', "", "".join(lines)).splitlines()
    unquoted = [line for line in unquoted if re.search(r"\d\W*$", line)] or unquoted
    return 2 * sum(delimited.separator in line for line in unquoted) <= len(unquoted)


def _count_numeric_fields(lines: Sequence[str], fields: FieldSplitter) -> int:
    """Count the fields that are plain numbers, in the rows of the most common width."""
    rows = fields.split_lines(lines)[0]
    width = _find_modal_width(rows)
    return sum(bool(_NUMBER.fullmatch(cell.strip())) for row in rows if len(row) == width for cell in row)


def _count_equal_width_rows(lines: Sequence[str], fields: FieldSplitter) -> int:
    """Return the largest number of rows that share a width of at least two fields."""
    rows = list(fields.make_reader(lines))
    # A row that ends in an empty field may have a trailing separator, so it counts for both widths.
    widths = Counter([*map(len, rows), *(len(row) - 1 for row in rows if row and not row[-1])])
    return max((row_count for width, row_count in widths.items() if width > 1), default=0)


def _infer_separator(lines: Sequence[str]) -> str:
    """Return the separator that gives the most rows of one width.

    csv.Sniffer fails on a title line, and misreads decimal commas as separators.
    """
    name, *cells = lines or [""]
    is_single_column = "," not in name and all(re.fullmatch(r"[^,;|\t]*(\d,\d[^,;|\t]*)?", cell) for cell in cells)
    if is_single_column and any("," in cell for cell in cells):
        return ";"  # the commas are decimal marks
    text = "".join(lines)
    candidates = [separator for separator in _SEPARATOR_NAMES if separator in text]
    scores = {separator: _count_equal_width_rows(lines, FieldSplitter(separator)) for separator in candidates}
    best = max(scores, key=scores.__getitem__, default=",")
    return best if scores.get(best, 0) > 1 or 2 * scores.get(best, 0) >= len(lines) else ","


def _has_r_style_quoting(lines: Sequence[str], fields: FieldSplitter) -> bool:
    if not lines or not lines[0].startswith('"'):
        return False
    unquoted = re.sub(r'"[^"]*"', "", "".join(lines))
    unquoted_tokens = re.findall(rf"[^\s{re.escape(fields.separator)}]+", unquoted)
    return bool(unquoted_tokens) and all(
        is_numeric_cell(token) or token in ("NA", "NaN", "TRUE", "FALSE") for token in unquoted_tokens
    )


def _find_short_header(rows: Sequence[Sequence[str]], options: ReadOptions) -> int | None:
    """Return the index of the header row just above the data, if it has one field fewer than the data rows."""
    if options.row_names is False or options.header is False:
        return None
    start = options.skip_rows or 0
    width = _find_modal_width(rows[start + 1 :])
    body_index = next((i for i in range(start + 1, len(rows)) if len(rows[i]) == width), None)
    if (
        body_index is None
        or len(rows[body_index - 1]) != width - 1
        or not all(map(str.strip, rows[body_index - 1] or [""]))
    ):
        return None
    if (
        options.row_names
        or any(map(is_numeric_cell, rows[body_index]))
        and not any(map(is_numeric_cell, rows[body_index - 1]))
    ):
        return body_index - 1
    return None


def _has_row_names(
    names: Sequence[str], rows: Sequence[Sequence[str]], fields: FieldSplitter, quotes_text: bool
) -> bool:
    """Whether the extra field of each row is its first, as R writes it, and not a spurious or trailing separator."""
    rows = [row for row in rows if len(row) == len(names) + 1]
    first_fields = [row[0].strip() for row in rows]
    if len(set(first_fields)) < len(first_fields):
        return False
    is_increasing = all(map(str.isdecimal, first_fields)) and all(int(a) < int(b) for a, b in pairwise(first_fields))
    is_row_numbering = first_fields == [str(i) for i in range(1, len(first_fields) + 1)] and not _COUNTER_NAME.search(
        names[0].strip()
    )
    if not any(row[-1].strip() for row in rows):
        # Values 1, 2, 3, ... are row names unless the first header name matches _COUNTER_NAME.
        return (quotes_text and is_increasing) or (is_row_numbering and len(rows) >= 10)
    if quotes_text or is_row_numbering:
        return True
    # An unquoted 1,200 in every row also makes one field too many, and so does a title above two columns.
    return fields.separator != "," and len(names) > 1 and (is_increasing or not any(map(is_numeric_cell, first_fields)))
