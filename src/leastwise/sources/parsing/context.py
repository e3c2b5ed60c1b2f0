"""The first rows of a table, and format evidence shared between its columns."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import polars as pl

from leastwise.sources.formats.table import FormatMetadata
from leastwise.sources.missing_tokens import NUMERIC_MISSING_TOKENS
from leastwise.sources.parsing import numbers
from leastwise.sources.parsing.column_sample import ColumnSample
from leastwise.sources.parsing.type_inference import infer_type

_MAX_NUMBER_COLUMNS, _MAX_NAME_COLUMNS = 10, 5  # columns
_NUMBER_PREFIX = re.compile(r"\s*([A-Za-z]{2,3}\.? )?\W*\d(?!\d*[-/:]\d)")


class SharedFormat(NamedTuple):
    """The format of the numeric columns in all tables that are read together."""

    decimal: str | None = None
    missing_tokens: frozenset[str] = frozenset()


class TableContext:
    def __init__(
        self,
        head: Mapping[str, pl.Series],
        is_complete: bool,
        declared: FormatMetadata,
        missing_values: Sequence[str] = (),
    ) -> None:
        self.head = dict(head)
        self.is_complete = is_complete
        self.format_metadata = declared
        self.user_missing_values = tuple(missing_values)
        self.samples: dict[str, ColumnSample] = {}
        self.table_contexts: Sequence[TableContext] = [self]  # of all tables that are read together

    @property
    def shared(self) -> SharedFormat:
        return self.table_contexts[0]._shared

    @cached_property
    def _shared(self) -> SharedFormat:
        decimal_marks = {context.decimal for context in self.table_contexts} - {None}
        tokens = frozenset(token for context in self.table_contexts for token in context.missing_tokens)
        return SharedFormat(decimal_marks.pop() if len(decimal_marks) == 1 else None, tokens)

    def get_sample(self, label: str) -> ColumnSample:
        if label not in self.samples:
            self.samples[label] = ColumnSample.from_cells(self.head[label], self.is_complete, self.user_missing_values)
        return self.samples[label]

    @cached_property
    def numbers(self) -> dict[str, ColumnSample]:
        """The first few columns that hold numbers."""
        samples: dict[str, ColumnSample] = {}
        for label, cells in self.head.items():
            if len(samples) == _MAX_NUMBER_COLUMNS:
                break
            if label in self.format_metadata.categories or not (cells.dtype.is_numeric() or cells.dtype == pl.String):
                continue
            looks_numeric = cells.dtype.is_numeric() or _has_numeric_head(cells)
            if looks_numeric and infer_type(label, self.get_sample(label)).kind == "number":
                samples[label] = self.get_sample(label)
        return samples

    @cached_property
    def names(self) -> list[str]:
        """The first few columns that may name a row: text and dates."""
        others = (
            label for label, cells in self.head.items() if label not in self.numbers and not cells.dtype.is_numeric()
        )
        if len(self.numbers) == _MAX_NUMBER_COLUMNS:  # later numeric columns are text that nothing has examined
            others = (
                label
                for label in others
                if self.head[label].dtype != pl.String or not _has_numeric_head(self.head[label])
            )
        return list(islice(others, _MAX_NAME_COLUMNS))

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark on which the numeric columns agree."""
        decimal_marks = {sample.required_decimal for sample in self.numbers.values()} - {None}
        return decimal_marks.pop() if len(decimal_marks) == 1 else None

    @cached_property
    def missing_tokens(self) -> frozenset[str]:
        """The tokens that mean missing in the numeric columns."""
        return frozenset(token for sample in self.numbers.values() for token in sample.missing_tokens)

    def expand_missing_value(self, missing_value: str, decimal: str | None) -> Iterator[str]:
        """Yield the tokens that `missing_value` denotes. -999,0 is one number, or a list of two."""
        yield missing_value
        number = numbers.parse_plain(pl.Series([missing_value]), "," if (decimal or self.decimal) == "," else ".")
        if number.item() is not None:
            yield from numbers.format_labels(number) if re.search("[.,]", missing_value) else ()
        elif not any(
            missing_value in cells.str.strip_chars() for cells in self.head.values() if cells.dtype == pl.String
        ):
            yield from filter(None, map(str.strip, missing_value.split(",")))


def _has_numeric_head(cells: pl.Series) -> bool:
    """A fast check of the first cells, which skips type inference for names, identifiers and dates."""
    non_missing = (
        cell for cell in cells.head(200).to_list() if cell and cell.strip().lower() not in NUMERIC_MISSING_TOKENS
    )
    first_cells = list(islice(non_missing, 5))
    return 2 * sum(bool(_NUMBER_PREFIX.match(cell)) for cell in first_cells) >= len(first_cells) > 0
