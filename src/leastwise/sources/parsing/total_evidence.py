"""The labels and sums of a table's rows, from which `totals.py` decides which rows are totals."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from leastwise.sources.batch import BatchLocation
from leastwise.sources.parsing.converting import convert_column
from leastwise.sources.parsing.parse_schema import ColumnSchema
from leastwise.sources.parsing.text import is_text

_STATISTIC_WORDS = {
    "sum": r"(sub|grand ?)?tota(l|ls|le|al|ux)|sum|summe|summa|suma|somme|soma|gesamt\w*|insgesamt|\w+summe|"
    r"yhteensä|razem|toplam|итого|всего|合計|合计|小計|小计|总计|総計",
    "mean": r"averages?|avg|mean|mittel(wert)?|durchschnitt|moyenne|promedio|m[eé]dia|gemiddelde?|平均",
    "all": r"all|overall|both|combined",
    "median": r"median",
    "sd": r"sd|std?|stdev|dev|deviation",
    "other": r"min(imum)?|max(imum)?|count|n|sem?|var(iance)?|cv|range|iqr|mode|skew\w*|kurt\w*|q[13]|\d+%",
}
_WORD = re.compile(r"[^\W_]+%?")
_STATISTIC = re.compile("|".join(f"(?P<{name}>{words})" for name, words in _STATISTIC_WORDS.items()))
_MAX_LABEL_LENGTH = 60
LAST_ROW_COUNT = 12  # the rows at a table's end, where a mean or a median can stand
IN_NUMBER_COLUMN = "sum:"  # the label of a last row that has Total where the others start with a number
_FIRST_ROW_COUNT = 200  # of each batch: they stay individual entries, to show each column's usual values


@dataclass(frozen=True, eq=False)
class TotalRowEvidence:
    """Each entry is one row, or a run of consecutive rows that have no label. Matrices have a column per number."""

    row_indices: np.ndarray  # of each entry's first row
    row_counts: np.ndarray
    labels: np.ndarray  # "statistic:text" for a row that names a statistic, "blank:columns" for one that lacks a name
    sums: np.ndarray
    value_counts: np.ndarray
    magnitudes: np.ndarray  # the largest absolute value

    @classmethod
    def from_cells(cls, cells: pl.DataFrame, numeric: Mapping[str, ColumnSchema], start: int) -> TotalRowEvidence:
        converted = [
            convert_column(column, cells[name], BatchLocation(start))[0].to_numpy() for name, column in numeric.items()
        ]
        values = np.array(converted, float).reshape(len(numeric), len(cells)).T
        is_present = np.isfinite(values)
        sums = np.where(is_present, values, 0)
        # A number column has a label only in a cell that is no number, as Total is in a column of years.
        has_text = dict(zip(numeric, (~is_present).sum(axis=0), strict=True))
        label_columns = [column for column in cells if has_text.get(column.name, np.inf) > column.null_count()]
        first_column = cells.to_series()
        if first_column.name in numeric and first_column.has_nulls():
            label_columns.append(first_column)
        row_indices = start + np.arange(len(cells))
        labels = read_labels(label_columns, len(cells))
        if len(cells) and first_column.name in numeric and labels[-1] == f"sum:{first_column[-1]}":
            labels[-1] = IN_NUMBER_COLUMN
        return cls(row_indices, np.ones_like(row_indices), labels, sums, is_present.astype(np.int64), np.abs(sums))

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, index: np.ndarray | slice) -> TotalRowEvidence:
        return TotalRowEvidence(*(array[index] for array in vars(self).values()))

    def merge(self, other: TotalRowEvidence) -> TotalRowEvidence:
        return TotalRowEvidence(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    def compress(self, ordinary_labels: frozenset[str]) -> TotalRowEvidence:
        """Aggregate the runs of rows that cannot be totals, so that memory does not grow with the row count."""
        if len(self) <= _FIRST_ROW_COUNT:
            return self
        repeats = np.logical_and.reduce([self.labels == np.roll(self.labels, shift) for shift in range(1, 5)])
        ordinary_labels = ordinary_labels.union(np.unique(self.labels[repeats]).tolist())  # five in a row are a level
        labels = np.where(np.isin(self.labels, list(ordinary_labels)), "", self.labels)
        is_individual = labels != ""
        is_individual[:_FIRST_ROW_COUNT] = is_individual[-LAST_ROW_COUNT:] = True
        starts = np.flatnonzero(is_individual | np.roll(is_individual, 1))
        added = (np.add.reduceat(array, starts) for array in (self.row_counts, self.sums, self.value_counts))
        row_counts, sums, value_counts = added
        magnitudes = np.maximum.reduceat(self.magnitudes, starts)
        return TotalRowEvidence(self.row_indices[starts], row_counts, labels[starts], sums, value_counts, magnitudes)


def read_labels(columns: Sequence[pl.Series], row_count: int) -> np.ndarray:
    """Return each row's entry for `TotalRowEvidence.labels`, or "" for an ordinary row."""
    labels = np.full(row_count, "", np.dtypes.StringDType())
    for column in columns:
        if column.has_nulls():
            is_blank = column.is_null().to_numpy()
            labels[is_blank] = np.where(labels[is_blank] == "", "blank:", labels[is_blank]) + f"{column.name}\n"
    for column in reversed(list(filter(is_text, columns))):
        cells = [cell for cell in set(column.to_list()) if cell and len(cell) <= _MAX_LABEL_LENGTH]
        if any(map(_STATISTIC.fullmatch, set(_WORD.findall(" ".join(cells).lower())))):  # fast check of all cells
            labels_by_cell = {cell: f"{statistic}:{cell}" for cell in cells if (statistic := _get_statistic(cell))}
            statistic_labels = (
                column.cast(pl.String).replace_strict(labels_by_cell, default="", return_dtype=pl.String).fill_null("")
            )
            is_named = (statistic_labels != "").to_numpy()
            labels[is_named] = statistic_labels.filter(is_named).to_list()
    return labels


def _get_statistic(cell: str) -> str | None:
    words = _WORD.findall(cell.lower())
    statistics = {match.lastgroup for word in words if (match := _STATISTIC.fullmatch(word))}
    # A sum or a mean can name its group, as East Total does. The other words are too common for that.
    allowed = list(_STATISTIC_WORDS)[: None if len(words) == 1 else -1]
    return next((statistic for statistic in allowed if statistic in statistics), None)
