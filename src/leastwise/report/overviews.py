"""Text and HTML rendering of the result of `explore`."""

import polars as pl

from leastwise.analysis import exploration
from leastwise.formatting import UNDEFINED, format_count, format_data_value, format_percent
from leastwise.report.grid import DisplayTable
from leastwise.report.views import wrap_notebook_html, wrap_text
from leastwise.sources.parsing import dates


class Exploration(exploration.ExplorationResult):
    def __str__(self) -> str:
        ranked = f", ranked by correlation with {self.target}" if self.target else ""
        parts = [wrap_text(f"{format_count(self.rows, 'row')}{ranked}"), self._build_column_table().to_text()]
        if len(self.pairs):
            parts += [f"Strongly correlated pairs ({len(self.pairs):,})", self._build_pair_table().to_text()]
        return "\n\n".join(parts)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return wrap_notebook_html(
            self._build_column_table().to_html() + (self._build_pair_table().to_html() if len(self.pairs) else ""), []
        )

    def _build_pair_table(self) -> DisplayTable:
        return DisplayTable.from_frame(self.pairs.head(20), {"correlation": "{:.2f}".format})

    def _build_column_table(self) -> DisplayTable:
        def format_values(kind: str, levels: int | None, low: float | None, high: float | None) -> str:
            if kind == "category":
                return "many levels" if levels is None else format_count(levels, "level")
            if low is None or high is None:
                return ""
            return " to ".join(
                dates.format_iso(end) if kind == "date" else format_data_value(end, 6) for end in (low, high)
            )

        rows = self.columns.select("type", "levels", "min", "max").rows()
        descriptions = pl.Series("values", [format_values(*row) for row in rows], dtype=pl.String)
        frame = self.columns.select(
            "column", "type", "missing", descriptions, "correlation", caution=pl.col("left_out").fill_null("")
        )
        styles = {
            "missing": lambda share: format_percent(share) if share else "",
            "correlation": lambda r: UNDEFINED if r is None else f"{r:.2f}",
        }
        return DisplayTable.from_frame(frame if self.target else frame.drop("correlation"), styles)
