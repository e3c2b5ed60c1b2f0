"""A sample of one column's cells, for type and schema inference."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from leastwise.sources.formats.table import LITERAL_PREFIX
from leastwise.sources.missing_tokens import MISSING_TOKENS, NUMERIC_MISSING_TOKENS
from leastwise.sources.parsing import numbers
from leastwise.sources.parsing.dates import TimestampParser, has_zone
from leastwise.sources.parsing.text import TEXT_TYPES, is_missing, is_opaque, normalize_text

_MAX_CELLS = 20_000
_MAX_PATTERNS = 500
_MAX_REPEATS = 3  # enough to distinguish a level from a typo


@dataclass(frozen=True, eq=False)
class ColumnSample:
    cells: pl.Series  # none is null
    is_complete: bool  # whether they represent the whole column, not only its first rows

    @classmethod
    def from_cells(cls, cells: pl.Series, is_complete: bool, missing_values: Sequence[str] = ()) -> ColumnSample:
        if is_opaque(cells):
            return cls(pl.Series(dtype=pl.Categorical), is_complete)
        cells = cells.drop_nulls() if cells.has_nulls() else cells
        if cells.dtype.is_float() and np.isnan(cells.to_numpy()).any():
            cells = cells.drop_nans()
        if missing_values and cells.dtype == pl.String:
            cells = cells.filter(~normalize_text(cells).is_in(list(missing_values)).fill_null(False))
        elif missing_values and cells.dtype.is_numeric():
            cells = cells.filter(~numbers.format_labels(numbers.to_floats(cells)).is_in(list(missing_values)))
        return cls(cells, is_complete)

    @classmethod
    def from_samples(cls, samples: Sequence[ColumnSample]) -> ColumnSample:
        is_complete = all(sample.is_complete for sample in samples)
        nonempty = [sample for sample in samples if len(sample.cells)] or samples[:1]
        if len(nonempty) == 1 and nonempty[0].is_complete == is_complete:
            return nonempty[0]
        parts = [sample.cells for sample in nonempty]
        if len({part.dtype for part in parts}) > 1:
            common_dtype = pl.Float64 if all(part.dtype.is_numeric() for part in parts) else pl.String
            parts = [part.cast(common_dtype) for part in parts if part.dtype != pl.Duration]
        return cls(pl.concat(parts or [nonempty[0].cells]), is_complete)

    def merge(self, other: ColumnSample) -> ColumnSample:
        return ColumnSample.from_samples([self, other]).downsample()

    def downsample(self) -> ColumnSample:
        """Keep a bounded, order-independent sample: the bottom k cells by hash, and one of each character pattern."""
        counts = self.cells.rename("cell").value_counts().with_columns(draw=pl.col("cell").hash())
        if len(counts) > _MAX_CELLS:
            kept = [counts.bottom_k(_MAX_CELLS, by="draw")]
            if self.dtype == pl.String:
                # Patterns distinguish a leading zero from other digits, and a token such as NA from other words.
                pattern = pl.col("cell").str.replace_all(r"\B\d|[1-9]", "9").str.replace_all(r"\p{L}+", "a")
                pattern = pl.when(pl.col("cell").is_in(MISSING_TOKENS)).then("cell").otherwise(pattern)
                representatives = counts.sort("draw").group_by(pattern.alias("shape")).first()
                kept.append(representatives.bottom_k(_MAX_PATTERNS, by=pl.col("shape").str.len_chars()).drop("shape"))
            counts = pl.concat(kept).unique("cell")
        repeated = counts.select(pl.col("cell").repeat_by(pl.col("count").clip(1, _MAX_REPEATS)).explode())
        return ColumnSample(repeated.to_series().drop_nulls(), self.is_complete)

    @cached_property
    def dtype(self) -> pl.DataType:
        return self.cells.dtype  # cached, since Polars rebuilds it on each access

    @property
    def is_text(self) -> bool:
        return isinstance(self.dtype, TEXT_TYPES)

    @cached_property
    def text(self) -> pl.Series:
        return self.cells.cast(pl.String)

    @cached_property
    def distinct(self) -> set[str]:
        return set(self.text.to_list())

    @cached_property
    def _lines(self) -> str:
        return "\n".join(["", *self.distinct, ""])

    def has_pattern(self, pattern: str) -> bool:
        """Whether the regex `pattern` matches any cell. A newline in it matches the start or end of a cell.

        This runs for every file, and on a small sample `re.search` is much faster than a Polars query.
        """
        return re.search(pattern, self._lines) is not None

    @cached_property
    def plain_values(self) -> pl.Series:
        """The value of each cell that is a plain numeric literal, and null for the others."""
        if self.dtype.is_numeric():
            return numbers.to_floats(self.cells)
        values = numbers.parse_plain(self.text, ".")
        if values.has_nulls() and self.has_pattern(rf"\n[ \t{LITERAL_PREFIX}]|[ \t]\n"):
            values = numbers.parse_plain(self.text.str.strip_chars(), ".").fill_null(numbers.parse_stored(self.text))
        return values

    @cached_property
    def non_plain_cells(self) -> pl.Series:
        """The normalized cells that are neither plain numbers nor missing."""
        if not self.plain_values.has_nulls():
            return pl.Series(dtype=pl.String)
        text = self.text.filter(self.plain_values.is_null())
        if NUMERIC_MISSING_TOKENS.issuperset(map(str.lower, set(text.to_list()))):
            return text.clear()
        text = normalize_text(text)
        return text.filter(~is_missing(text))

    @cached_property
    def distinct_text(self) -> pl.Series:
        """The distinct normalized cells that are stored as text and are not missing."""
        if self.dtype.is_numeric():
            return pl.Series(dtype=pl.String)
        text = self.text.unique(maintain_order=True)
        text = normalize_text(text.filter(numbers.parse_stored(text).is_null()))
        return text.filter(~is_missing(text)).unique(maintain_order=True)

    @cached_property
    def parsed_numbers(self) -> pl.DataFrame:
        """`distinct_text`, parsed as numbers."""
        return numbers.parse_formatted(self.distinct_text)

    @cached_property
    def timestamps(self) -> TimestampParser:
        """A date parser for `distinct_text`."""
        return TimestampParser(self.distinct_text)

    @cached_property
    def has_zone(self) -> bool:
        return has_zone(self.cells)

    @cached_property
    def missing_tokens(self) -> frozenset[str]:
        """The tokens among the cells that may mean missing."""
        if self.dtype != pl.String:
            return frozenset()
        return frozenset(MISSING_TOKENS).intersection(map(str.strip, self.distinct))

    @cached_property
    def required_decimal(self) -> str | None:
        """The decimal mark that most unambiguous cells require; None if all are ambiguous."""
        if not self.is_text:
            return None
        if self.non_plain_cells.is_empty():  # fast path
            if not self.has_pattern(r"\."):
                return None
            if self.has_pattern(r"\n *-?(\d*\.(\d\d?|\d{4,})|0\.\d+) *\n"):
                return "."
        point = self.parsed_numbers["."].is_not_null()
        comma = self.parsed_numbers[","].is_not_null()
        votes = {".": (point & ~comma).sum(), ",": (comma & ~point).sum()}
        return max(votes, key=votes.__getitem__) if any(votes.values()) else None
