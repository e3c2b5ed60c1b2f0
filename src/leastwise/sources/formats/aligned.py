"""Conversion of whitespace-separated and fixed-width text to tab-separated text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile, groupby, pairwise

import polars as pl

_FIELD_PATTERN = r'"(?:[^"]|"")*"|\S+'


@dataclass(frozen=True)
class Alignment:
    """Fields split at any run of spaces or, if some are blank or contain spaces, at `separator_positions` only."""

    separator_positions: tuple[int, ...] = ()  # character indices at which every line has a space

    @classmethod
    def from_lines(cls, lines: Sequence[str]) -> Alignment:
        non_comment_lines = (line.rstrip() for line in lines if not line.startswith("#"))
        table = max(
            (list(block) for is_filled, block in groupby(non_comment_lines, bool) if is_filled), key=len, default=[]
        )
        table = list(dropwhile(lambda line: not re.search("^ |  ", line), table)) or table  # prose above the table
        has_equal_field_counts = len({len(re.findall(_FIELD_PATTERN, line)) for line in table}) < 2
        if has_equal_field_counts or any('"' in line or "\t" in line for line in table):
            return cls()
        used_positions = sorted({i for line in table for i, character in enumerate(line) if character != " "})
        gutters = []
        for last, first in pairwise(used_positions):
            if first > last + 1:
                # Beyond the sample, longer text extends to the right and a longer number to the left.
                ends_in_digit = any(line[last : last + 1].isdigit() for line in table[1:])
                is_left_aligned = all(line[first : first + 1].strip() for line in table)
                gutters.append(first - 1 if is_left_aligned and not ends_in_digit else last + 1)
        alignment = cls(tuple(gutters))
        names, *rows = (row.split("\t") for row in alignment.convert_to_tsv("\n".join(table)).split("\n"))
        has_merged_numbers = any(re.fullmatch(r"[-\d.]+ +[-\d.]+.*", cell) for row in rows for cell in row)
        return alignment if all(names[1:]) and not has_merged_numbers else cls()

    def convert_to_tsv(self, text: str) -> str:
        lines = pl.Series("line", [text]).str.split("\n").explode()
        split_by_spaces = lines.str.extract_all(_FIELD_PATTERN).list.join("\t")
        if not self.separator_positions:
            return "\n".join(split_by_spaces)
        boundaries = (-1, *self.separator_positions)
        pattern = "".join(f"(.{{{right - left - 1}}}) " for left, right in pairwise(boundaries)) + "(.*)"
        fields = (
            lines.str.strip_chars_end()
            .str.pad_end(boundaries[-1] + 1)
            .str.extract_groups(f"^{pattern}$")
            .struct.unnest()
        )
        # A line that overlaps a separator position, such as a title, is split at spaces; its width is checked later.
        split_by_position = fields.select(pl.concat_str(pl.all().str.strip_chars(), separator="\t")).to_series()
        return "\n".join(split_by_position.zip_with(split_by_spaces != "", split_by_spaces).fill_null(split_by_spaces))
