"""A table of formatted cells, rendered as text, Markdown, LaTeX or HTML."""

import html
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl
from rich.cells import cell_len

from leastwise.formatting import UNDEFINED, escape_unprintable, format_number, format_p_value

_LATEX_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "²": "$^2$"}
_LATEX_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX_ESCAPES |= {sign: "\\" + sign for sign in "&%$#_{}"}


@dataclass(frozen=True)
class DisplayTable:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    is_text_column: Sequence[bool]  # text is left-aligned, and numbers are right-aligned
    rule_indices: frozenset[int] = frozenset()  # rows preceded by a horizontal rule in LaTeX

    @classmethod
    def from_frame(cls, frame: pl.DataFrame, styles: Mapping[str, Callable[[Any], str]] | None = None) -> DisplayTable:
        styles = {"p": format_p_value, **(styles or {})}
        columns = [[styles.get(series.name, _format_cell)(value) for value in series.to_list()] for series in frame]
        return cls(frame.columns, list(zip(*columns, strict=True)), [not series.dtype.is_numeric() for series in frame])

    def to_text(self) -> str:
        columns = []
        for i, (title, is_text) in enumerate(zip(self.header, self.is_text_column, strict=True)):
            cells = [escape_unprintable(row[i]) for row in self.rows]
            cells = [escape_unprintable(title), *(cells if is_text else _align_decimal_points(cells))]
            width = max(map(cell_len, cells))
            padded = [
                cell + padding if is_text else padding + cell
                for cell in cells
                for padding in [" " * (width - cell_len(cell))]
            ]
            columns.append([padded[0], "─" * width, *padded[1:]])
        return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))

    def to_markdown(self) -> str:
        lines = [[escape_markdown(cell) for cell in row] for row in (self.header, *self.rows)]
        lines.insert(1, [":--" if is_text else "--:" for is_text in self.is_text_column])
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def to_latex(self) -> str:
        header, *rows = (" & ".join(map(_format_latex_cell, row)) + r" \\" for row in (self.header, *self.rows))
        layout = "".join("l" if is_text else "r" for is_text in self.is_text_column)
        rows = [f"\\midrule\n{row}" if i in self.rule_indices else row for i, row in enumerate(rows)]
        top = [rf"\begin{{tabular}}{{{layout}}}", r"\toprule", header, r"\midrule"]
        return "\n".join([*top, *rows, r"\bottomrule", r"\end{tabular}"])

    def to_html(self) -> str:
        def render_row(tag: str, row: Sequence[str]) -> str:
            alignments = (' style="text-align:left"' if is_text else "" for is_text in self.is_text_column)
            cells = (
                f"<{tag}{alignment}>{html.escape(escape_unprintable(cell))}</{tag}>"
                for alignment, cell in zip(alignments, row, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = "\n".join(render_row("td", row) for row in self.rows)
        return f"<table>\n<thead>{render_row('th', self.header)}</thead>\n<tbody>\n{body}\n</tbody>\n</table>"


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", escape_unprintable(text))


def escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in escape_unprintable(text))


def _format_latex_cell(text: str) -> str:
    """Escape `text`. In a number, use a mathematical minus sign and superscript significance stars."""
    if match := re.fullmatch(r"(-?)([0-9][0-9,.]*(?:e[-+][0-9]+)?)(\**)", text):
        sign, digits, stars = match.groups()
        return ("$-$" if sign else "") + digits + (f"$^{{{stars}}}$" if stars else "")
    return escape_latex(text)


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else ""
    if isinstance(value, list):
        return ", ".join(value)
    if isinstance(value, int):
        return f"{value:,}"
    return format_number(value) if isinstance(value, float) else UNDEFINED if value is None else str(value)


def _align_decimal_points(cells: Sequence[str]) -> list[str]:
    """Right-pad numeric `cells` to align their decimal points. Other cells are not padded."""
    numeric_cells = {cell for cell in cells if cell == UNDEFINED or not re.search(r"[^\W\de]|, ", cell)}
    fraction_lengths = {
        cell: len(cell) - (cell.find(".") if "." in cell else len(cell.rstrip(")*"))) for cell in numeric_cells
    }
    max_fraction_length = max(fraction_lengths.values(), default=0)
    return [cell + " " * (max_fraction_length - fraction_lengths.get(cell, max_fraction_length)) for cell in cells]
