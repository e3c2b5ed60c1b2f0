"""Settings for reading, each of which overrides something that would be inferred."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from leastwise.errors import LeastwiseError, require, require_choice
from leastwise.formatting import quote_for_shell

# How a column is read. Numbers and dates arrive as float64; text and codes (numbers used as labels) as an Enum.
ColumnType = Literal["number", "date", "text", "code"]

GRID_OPTIONS = frozenset({"skip_rows", "skip_footer", "header"})
TEXT_OPTIONS = GRID_OPTIONS | {"encoding", "separator", "quotes", "row_names"}
FORMAT_OPTIONS = TEXT_OPTIONS | {"sheet", "query", "table"}  # each applies to some formats only


@dataclass(frozen=True)
class ReadOptions:
    sheet: str | int | None = None
    encoding: str = "utf-8"
    separator: str | None = None
    quotes: bool = True
    skip_rows: int | None = None
    header: bool | None = None
    row_names: bool | None = None
    skip_footer: int | None = None
    keep_totals: bool = False
    decimal: str | None = None
    date_order: str | None = None
    clock: str | None = None
    latest_year: int | None = None
    missing_values: Sequence[object] = ()
    types: Mapping[str, ColumnType] = field(default_factory=dict)
    query: str | None = None
    table: str | None = None
    batch_rows: int | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        require_choice("decimal", self.decimal, (None, ".", ","))
        require_choice("date_order", self.date_order, (None, "dmy", "mdy"))
        require_choice("clock", self.clock, (None, "h:mm", "m:ss"))
        for name in ("header", "row_names"):
            require_choice(name, getattr(self, name), (None, True, False))
        for name, column_type in self.types.items():
            require_choice(f"The type of {name!r}", column_type, ("number", "date", "text"))
        require(self.separator is None or len(self.separator.encode()) == 1, "separator must be one ASCII character.")
        require(isinstance(self.missing_values, list | tuple | set), "missing_values must be a list, such as ['?'].")
        minimums = {"skip_rows": 0, "skip_footer": 0, "latest_year": 100, "batch_rows": 1, "threads": 1}
        for name, minimum in minimums.items():
            value = getattr(self, name)
            require(value is None or value >= minimum, f"{name} must be at least {minimum}.")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise LeastwiseError(f"Unknown encoding {self.encoding!r}. Common ones are cp1252 and utf-16.") from None

    @property
    def detects_totals(self) -> bool:
        return not self.keep_totals and self.skip_footer != 0

    def is_given(self, name: str) -> bool:
        return bool(getattr(self, name) != getattr(ReadOptions, name))


def format_option(name: str, value: str) -> str:
    """Format an option for an error message, in its command-line and Python forms."""
    return f"--{name.replace('_', '-')} {value} (in Python, {name}= of lw.source)"


def format_flag(name: str, on: bool = True) -> str:
    """Format a Boolean option, in its command-line and Python forms."""
    return f"--{'' if on else 'no-'}{name.replace('_', '-')} (in Python, {name}={on} of lw.source)"


def format_type_option(column: str, column_type: str) -> str:
    """Format the `types` option that sets the type of `column`."""
    return format_option("types", quote_for_shell(f"{column}={column_type}"))
