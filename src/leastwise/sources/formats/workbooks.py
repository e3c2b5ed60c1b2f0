"""Sheets of xlsx, xls and ods workbooks, cell by cell so that text among numbers is kept."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from leastwise.errors import DataError
from leastwise.formatting import format_count, format_list, quote_text, suggest_names
from leastwise.sources.formats import sheet_xml
from leastwise.sources.formats.frames import build_table_from_columns
from leastwise.sources.formats.headings import is_filled, is_numeric_cell, make_column_names, make_header
from leastwise.sources.formats.layout import TableLayout, find_table_end
from leastwise.sources.formats.sheet_xml import SheetGrid
from leastwise.sources.formats.table import FormatMetadata, FrameTable, ScanOptions, translate_read_errors
from leastwise.sources.options import GRID_OPTIONS, ReadOptions

_SAMPLE_ROW_COUNT = 500


class SheetTable(FrameTable):
    supported_options = GRID_OPTIONS | {"sheet"}

    def __init__(self, path: Path, name: str, options: ReadOptions, skipped_titles: tuple[str, ...] = ()) -> None:
        with translate_read_errors(name, CalamineError, *sheet_xml.PARSE_ERRORS):
            content = path.read_bytes()
            with path.open("rb") as file:
                book = CalamineWorkbook.from_filelike(file)
            titles = [title for title in _list_visible_titles(book) if title not in skipped_titles]
            title, grid = _select_sheet(book, content, name, options.sheet, titles)
        has_later_sheets = options.sheet is None and title != titles[-1]
        skipped_titles += tuple(titles[: titles.index(title) + 1]) if has_later_sheets else ()
        self.open_next = partial(SheetTable, path, name, options, skipped_titles) if has_later_sheets else None
        source_name, rows = f"sheet {quote_text(title)} of {name}", grid.rows
        for first, last, column in grid.merged_ranges:
            for row in rows[first + 1 : last + 1]:
                if column < len(row):
                    row[column] = rows[first][column]

        layout = TableLayout.from_rows(rows[: _SAMPLE_ROW_COUNT + (options.skip_rows or 0)], source_name, options)
        body = rows[layout.body_index :]
        headings = layout.names or [""] * len(rows[0])
        sample = list(filter(is_filled, body[:_SAMPLE_ROW_COUNT]))
        row_count, footer_notes = find_table_end(body, sample, source_name, options)
        body = body[:row_count]
        columns = [cells for cells in zip(headings, *body, strict=True) if any(cell != "" for cell in cells)]
        names = [str(_normalise_cells(cells[:1])[0]).strip() for cells in columns]
        names = make_column_names(len(columns)) if layout.names is None else names
        frame = build_table_from_columns(names, (_normalise_cells(cells[1:]) for cells in columns), source_name).frame
        header_hint = (
            "If those are not the names, pass --skip-rows, --sheet, --header or --no-header (in Python, to lw.source)."
        )
        header = make_header(names, frame.head(10).drop_nulls(frame.columns[0]).rows(), source_name, header_hint)
        frame.columns = header.labels
        super().__init__(frame, header, FormatMetadata(decimal=None, has_nulls=False))
        self.non_empty_mask = pl.Series(list(map(is_filled, body)), dtype=pl.Boolean)

        notes = [f"The table is on sheet {quote_text(title)}."] if len(book.sheet_names) > 1 else []
        notes += layout.notes + footer_notes
        if grid.isolated_cells:
            notes.append(f"Left out what stands far from the table, in {format_list(grid.isolated_cells)}.")
        if any(first < last and last >= layout.body_index for first, last, _ in grid.merged_ranges):
            notes.append("A merged cell's value counts in each row that it covers.")
        if hidden_count := sum(
            is_filled(rows[i]) for i in grid.hidden_rows if layout.body_index <= i < layout.body_index + row_count
        ):
            notes.append(
                f"The data includes {format_count(hidden_count, 'hidden or filtered row')}. To leave such rows out, "
                "copy the visible ones to a new sheet."
            )
        self.notes = notes

    def _select_columns(self, scan_options: ScanOptions) -> pl.DataFrame:
        # The first column has the label of any total row.
        selected = super()._select_columns(
            replace(scan_options, labels=list(dict.fromkeys([self.header.labels[0], *scan_options.labels])))
        )
        return selected if scan_options.aligned else selected.filter(self.non_empty_mask)


def _normalise_cells(cells: Sequence[Any]) -> list[Any]:
    """Undo three workbook conversions: integers to floats, midnight to a date, and 25:00 to a datetime."""
    types = set(map(type, cells))
    if float in types:
        cells = [
            int(cell) if type(cell) is float and cell.is_integer() and abs(cell) < 2**53 else cell for cell in cells
        ]
    if date in types and types & {datetime, time}:
        cells = [datetime.combine(cell, time()) if type(cell) is date else cell for cell in cells]
    if time in types and types & {datetime, date, timedelta}:
        cells = list(map(_convert_to_duration, cells))
    return list(cells)


def _convert_to_duration(cell: Any) -> Any:
    """Return the duration that `cell` represents, in either of the two date systems."""
    if type(cell) is time:
        return datetime.combine(date.min, cell) - datetime.min
    if type(cell) is not datetime or cell.year not in (1900, 1904):
        return cell
    if cell.year == 1904:
        return cell - datetime(1904, 1, 1)
    return cell - datetime(1899, 12, 31 if cell.month < 3 else 30)  # that system counts a 29 February 1900


def _list_visible_titles(book: CalamineWorkbook) -> list[str]:
    return [
        sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible
    ] or book.sheet_names


def _select_sheet(
    book: CalamineWorkbook, content: bytes, name: str, sheet: str | int | None, visible_titles: Sequence[str]
) -> tuple[str, SheetGrid]:
    """Return the sheet with this name or number (from 1), or else the first that has rows with numeric cells."""
    titles = book.sheet_names
    if sheet is not None:
        titles_by_key = {str(i): title for i, title in enumerate(titles, 1)} | {
            title.casefold(): title for title in titles
        }
        if (title := titles_by_key.get(str(sheet).casefold())) is None:
            raise DataError(
                f"There is no sheet {quote_text(sheet)} in {name}. {suggest_names(str(sheet), titles, 'sheets')}"
            )
        return title, sheet_xml.read_grid(book, content, title)
    for title in visible_titles:
        grid = sheet_xml.read_grid(book, content, title)
        numeric_row_count = sum(
            any(cell != "" and is_numeric_cell(cell) for cell in row) for row in grid.rows[:_SAMPLE_ROW_COUNT]
        )
        if numeric_row_count > 2 or len(visible_titles) == 1:
            return title, grid
    return visible_titles[0], sheet_xml.read_grid(book, content, visible_titles[0])
