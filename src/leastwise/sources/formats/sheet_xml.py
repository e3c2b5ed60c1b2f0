"""A sheet's cells from calamine, with the hidden rows and isolated cells that only the sheet's XML records."""

import io
import re
import zipfile
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from python_calamine import CalamineWorkbook

from leastwise.errors import DataError
from leastwise.formatting import quote_text

PARSE_ERRORS = (zipfile.BadZipFile, zlib.error, ElementTree.ParseError, KeyError)
# Calamine allocates the whole bounding box of a sheet's cells, however few of them are filled.
_MAX_UNCHECKED_AREA, _MAX_AREA = 1_000_000, 50_000_000
_MAX_ISOLATED_CELLS = 20
_MIN_COLUMN_GAP, _MIN_ROW_GAP = 100, 10_000
_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>.*?</(?:\w+:)?c>', re.S)
_ODS_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class MergedRange(NamedTuple):
    first_row: int
    last_row: int
    column: int


@dataclass(frozen=True)
class SheetGrid:
    """Rows and columns count from 0."""

    rows: list[list[Any]]
    merged_ranges: list[MergedRange] = field(default_factory=list)
    hidden_rows: list[int] = field(default_factory=list)
    isolated_cells: list[str] = field(default_factory=list)  # references of the cells excluded from `rows`


def read_grid(book: CalamineWorkbook, content: bytes, title: str) -> SheetGrid:
    if not content.startswith(b"PK"):
        return SheetGrid(*_read_cells(book, title))
    archive = zipfile.ZipFile(io.BytesIO(content))
    if "content.xml" in archive.namelist():
        rows = book.get_sheet_by_name(title, load_merged_cells=False).to_python(skip_empty_area=False)
        return SheetGrid(rows, *_read_ods_layout(archive, title, len(rows)))
    if (part := _find_xlsx_part(archive, title)) is None:
        return SheetGrid(*_read_cells(book, title))
    xml = archive.read(part)
    tags = re.findall(rb"<(?:\w+:)?row [^>]*\bhidden=\"(?:1|true)\"[^>]*>", xml) if b" hidden=" in xml else []
    hidden_rows = [int(number) - 1 for tag in tags for number in re.findall(rb' r="(\d+)"', tag)]
    if isolated_cells := _find_isolated_cells(xml, title):
        pruned_xml = _CELL.sub(lambda cell: b"" if (cell[1] + cell[2]).decode() in isolated_cells else cell[0], xml)
        book = CalamineWorkbook.from_filelike(_replace_part(archive, part, pruned_xml))
    return SheetGrid(*_read_cells(book, title), hidden_rows, isolated_cells)


def _read_cells(book: CalamineWorkbook, title: str) -> tuple[list[list[Any]], list[MergedRange]]:
    sheet = book.get_sheet_by_name(title, load_merged_cells=True)
    rows = sheet.to_python(skip_empty_area=False)
    merged = [MergedRange(first[0], last[0], first[1]) for first, last in sheet.merged_cell_ranges or ()]
    return rows, merged


def _find_xlsx_part(archive: zipfile.ZipFile, title: str) -> str | None:
    """Return the name in the archive of a sheet's XML, if it has any."""
    if "xl/workbook.xml" not in archive.namelist():
        return None
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {relationship.get("Id"): relationship.get("Target", "") for relationship in relationships}
    for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet"):
        if sheet.get("name") == title:
            target = next((targets[value] for key, value in sheet.items() if key.endswith("}id")), "")
            part = target[1:] if target.startswith("/") else f"xl/{target}"
            return part if part in archive.namelist() else None
    return None


def _find_isolated_cells(xml: bytes, title: str) -> list[str]:
    """Return the references of the few distant cells that would make the sheet's bounding box very large."""
    if dimension_match := re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', xml[:5000]):
        area = _parse_column_letters(dimension_match[1]) * int(dimension_match[2])
        if area <= max(_MAX_UNCHECKED_AREA, len(xml) // 4):
            return []
    references = _CELL.findall(xml)
    column_numbers = {letters: _parse_column_letters(letters) for letters in {letters for letters, _ in references}}
    columns = np.array([column_numbers[letters] for letters, _ in references], int)
    rows = np.array([int(row) for _, row in references], int)
    if columns.max(initial=0) * rows.max(initial=0) <= _MAX_UNCHECKED_AREA:
        return []
    isolated_mask = _compute_isolated_mask(columns, _MIN_COLUMN_GAP) | _compute_isolated_mask(rows, _MIN_ROW_GAP)
    width = columns[~isolated_mask].max(initial=0)
    height = rows[~isolated_mask].max(initial=0)
    if width * height > max(_MAX_AREA, 4 * len(references)):
        raise DataError(
            f"Sheet {quote_text(title)} is mostly empty, but its cells are scattered over {height:,} rows and "
            f"{width:,} columns; the limit is {_MAX_AREA:,} cells. Copy the table alone to a new sheet."
        )
    return [b"".join(references[i]).decode() for i in np.flatnonzero(isolated_mask)]


def _compute_isolated_mask(positions: np.ndarray, min_gap: int) -> np.ndarray:
    """Return a mask of the `positions` after the first gap wider than `min_gap` that has only a few after it."""
    unique_positions = np.unique(positions)
    for gap_start in unique_positions[:-1][np.diff(unique_positions) > min_gap]:
        beyond_mask = positions > gap_start
        if beyond_mask.sum() <= min(_MAX_ISOLATED_CELLS, len(positions) // 4):
            return beyond_mask
    return np.zeros(len(positions), bool)


def _parse_column_letters(letters: bytes) -> int:
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number


def _replace_part(archive: zipfile.ZipFile, part: str, xml: bytes) -> io.BytesIO:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as output_archive:
        for name in archive.namelist():
            output_archive.writestr(name, xml if name == part else archive.read(name))
    buffer.seek(0)
    return buffer


def _read_ods_layout(archive: zipfile.ZipFile, title: str, row_count: int) -> tuple[list[MergedRange], list[int]]:
    """Return the merged cells and the hidden rows of an OpenDocument sheet."""
    merged_ranges: list[MergedRange] = []
    hidden_rows: list[int] = []
    xml = archive.read("content.xml")
    if b"rows-spanned" not in xml and b"visibility" not in xml:
        return merged_ranges, hidden_rows
    for table in ElementTree.fromstring(xml).iter(f"{_ODS_NAMESPACE}table"):
        if table.get(f"{_ODS_NAMESPACE}name") != title:
            continue
        row = 0
        for element in table.iter(f"{_ODS_NAMESPACE}table-row"):
            repeat_count = int(element.get(f"{_ODS_NAMESPACE}number-rows-repeated", 1))
            column = 0
            if element.get(f"{_ODS_NAMESPACE}visibility", "visible") != "visible":
                hidden_rows += range(row, min(row + repeat_count, row_count))
            for cell in element:
                if (row_span := int(cell.get(f"{_ODS_NAMESPACE}number-rows-spanned", 1))) > 1:
                    merged_ranges.append(MergedRange(row, row + row_span - 1, column))
                column += int(cell.get(f"{_ODS_NAMESPACE}number-columns-repeated", 1))
            row += repeat_count
    return merged_ranges, hidden_rows
