"""The parsing rules of a table: inferred once, then applied to every batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from leastwise.errors import DataError
from leastwise.sources.batch import ColumnFormat
from leastwise.sources.options import ColumnType
from leastwise.sources.parsing.dates import DateFormat


@dataclass(frozen=True)
class Ambiguity:
    """Why a column cannot be read without an option."""

    cause: str
    remedy: str
    cell: str | None = None  # the cell to report, if not the first


@dataclass(frozen=True)
class ColumnSchema:
    label: str  # its name in the table
    kind: ColumnType
    user_missing_values: tuple[str, ...] = ()  # tokens that the user declared missing
    decimal: str | None = None  # None: a cell that needs one is ambiguous
    date_format: DateFormat = DateFormat()
    column_format: ColumnFormat = (
        ColumnFormat()
    )  # its unit, missing-value tokens and other settings that a model stores
    value_labels: Mapping[Any, str] = field(default_factory=dict)
    ambiguity: Ambiguity | None = None
    native_dtype: type[pl.DataType] | None = None  # the dtype that the file reader may parse directly, for speed
    expected_levels: tuple[str, ...] = ()  # levels of the first rows, if later rows are unlikely to add any
    remarks: tuple[str, ...] = ()  # how it is read, to follow "Read 'x'"
    allows_footer: bool = False  # whether its table takes `skip_footer`
    has_text_values: bool = False  # whether it is requested as numbers or dates but inferred to be text
    is_type_inferred: bool = False  # from its cells, and not set by the user, the format, a formula or a model
    is_final: bool = False  # whether a larger sample cannot change this schema
    needs_full_scan: bool = False  # whether the first rows leave a setting undetermined that later rows may resolve

    def finalize(self) -> ColumnSchema:
        """Return a schema for which `convert_column` never raises SchemaMismatchError."""
        return replace(self, is_final=True)


@dataclass(frozen=True)
class ParseSchema:
    columns: Mapping[str, ColumnSchema]  # by requested name
    totals: tuple[int, ...] = ()  # zero-based indices of total rows


class SchemaMismatchError(DataError):
    """A cell that the schema cannot parse. It triggers one retry with a full scan; a second one propagates."""

    def __init__(self, message: str, label: str | None = None) -> None:
        super().__init__(message)
        self.label = label
