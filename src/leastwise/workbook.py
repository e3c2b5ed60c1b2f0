"""Tables as sheets of an Excel workbook. Text is written as text, so no cell becomes a formula or a link."""

import datetime as dt
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

from leastwise.errors import LeastwiseError, require
from leastwise.formatting import quote_text

MAX_ROWS, MAX_COLUMNS = 1_048_575, 16_384  # under the header
_MAX_TEXT_LENGTH, _MAX_TITLE_LENGTH = 32_767, 31
MAX_DIGITS = 15  # significant digits of an Excel number
_FIRST_DAY = dt.date(1900, 3, 1)  # before it, Excel's calendar is wrong
_TIME_FORMATS = {
    dt.date: "yyyy-mm-dd",
    dt.datetime: "yyyy-mm-dd hh:mm:ss",
    dt.time: "hh:mm:ss",
    dt.timedelta: "[h]:mm:ss",
}

AddRows = Callable[[Iterable[Sequence[object]]], None]


class Workbook:
    def __init__(self, book: Any) -> None:
        self.book = book
        self.heading = book.add_format({"bold": True, "bottom": 1})
        self.plain = book.add_format()
        self.wrapped = book.add_format({"text_wrap": True, "valign": "top"})
        self.times = {kind: book.add_format({"num_format": text}) for kind, text in _TIME_FORMATS.items()}

    def add_sheet(self, title: str, header: Sequence[str], widths: Sequence[int] = ()) -> AddRows:
        """Add a sheet, and return a function that appends rows. `widths` are each column's maximum text length."""
        require(len(header) <= MAX_COLUMNS, f"A sheet holds at most {MAX_COLUMNS:,} columns. Write a .csv file.")
        sheet = self.book.add_worksheet(self._make_unique_title(title))
        done = 0
        sheet.freeze_panes(1, 0)
        for i, name in enumerate(header):
            width = max(len(name), widths[i] if widths else 0, 10) + 2
            sheet.set_column(i, i, min(width, 90), self.wrapped if width > 90 else None)
        for i, name in enumerate(header):
            self._write_text(sheet, 0, i, name, self.heading)

        def add(rows: Iterable[Sequence[object]]) -> None:
            nonlocal done
            for row in rows:
                done += 1
                check_row_count(done)
                for i, value in enumerate(row):
                    if isinstance(value, str) and len(value) > _MAX_TEXT_LENGTH:
                        raise LeastwiseError(
                            f"Column {quote_text(header[i])} has {len(value):,} characters at data row {done:,}, and a "
                            f"workbook's cell holds {_MAX_TEXT_LENGTH:,}. Write a .csv file."
                        )
                    if value is not None:
                        self._write_cell(sheet, done, i, value)

        return add

    def _make_unique_title(self, requested_title: str) -> str:
        stem = re.sub(r"[\[\]:*?/\\'\x00-\x1f]", " ", requested_title).strip()[: _MAX_TITLE_LENGTH - 4] or "Sheet"
        used_titles = {worksheet.name.lower() for worksheet in self.book.worksheets()}
        titles = (stem if number == 1 else f"{stem} {number}" for number in range(1, len(used_titles) + 2))
        return next(title for title in titles if title.lower() not in used_titles)

    def _write_cell(self, sheet: Any, row: int, column: int, value: object) -> None:
        if isinstance(value, bool):
            sheet.write_boolean(row, column, value)
        elif isinstance(value, float):
            if math.isfinite(value):
                sheet.write_number(row, column, value)
            elif not math.isnan(value):
                sheet.write_string(row, column, str(value))
        elif isinstance(value, int | Decimal) and len(Decimal(value).normalize().as_tuple().digits) <= MAX_DIGITS:
            sheet.write_number(row, column, float(value))
        elif type(value) in self.times and _has_serial(value):
            sheet.write_datetime(row, column, value, self.times[type(value)])
        else:  # which keeps every digit of a long identifier
            self._write_text(sheet, row, column, ", ".join(map(str, value)) if isinstance(value, list) else str(value))

    def _write_text(self, sheet: Any, row: int, column: int, text: str, style: object = None) -> None:
        if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would take it for its own markup
            sheet.write_rich_string(row, column, text[0], self.plain, text[1:])
        else:
            sheet.write_string(row, column, text, style)


def _has_serial(value: object) -> bool:
    if isinstance(value, dt.date):
        return value.toordinal() >= _FIRST_DAY.toordinal() and getattr(value, "tzinfo", None) is None
    return not isinstance(value, dt.timedelta) or value >= dt.timedelta(0)


def check_row_count(row_count: int) -> None:
    if row_count > MAX_ROWS:
        raise LeastwiseError(f"A sheet holds at most {MAX_ROWS:,} rows. Write a .csv or .parquet file.")


@contextmanager
def create_workbook(path: Path) -> Iterator[Workbook]:
    """Rows are streamed to temporary files in the directory of `path`, so memory use is constant."""
    import xlsxwriter
    from xlsxwriter.exceptions import FileCreateError, FileSizeError

    book = xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": str(path.parent)})
    try:
        yield Workbook(book)
        book.close()
    except FileCreateError as error:
        raise error.args[0] from None  # the OSError behind it
    except FileSizeError:
        raise LeastwiseError("The workbook would pass 2 GB, which Excel cannot open. Write a .csv file.") from None
    finally:
        for sheet in book.worksheets():  # after a failure, XlsxWriter leaves each sheet's temporary file open
            sheet.row_data_fh.close()
