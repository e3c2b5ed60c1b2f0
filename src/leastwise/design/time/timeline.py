"""The time and panel columns that order the rows of a table."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from leastwise.design.time.periods import Period
from leastwise.errors import DataError
from leastwise.formatting import format_list, quote_text
from leastwise.sources.batch import Batch
from leastwise.sources.options import ColumnType
from leastwise.sources.parsing import dates
from leastwise.sources.parsing.label_keys import compute_label_keys

WindowUnit = Literal["periods", "rows"]  # the unit of a window's length
_PANEL_KEY_MULTIPLIER = np.int64(0x61C8864680B583EB)  # its multiples lie far apart, so keys of two panels never collide


@dataclass(frozen=True)
class Timeline:
    time: str
    kind: Literal["number", "date"]
    period: Period | None  # None if the times are irregularly spaced
    panel: str | None = None
    panel_kind: ColumnType = "text"
    within: str | None = None  # if the time is a year, the column that numbers its months or quarters from 1
    per_year: int = 1

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the time columns."""
        return (self.time, self.within) if self.within else (self.time,)

    @property
    def label(self) -> str:
        return format_list(map(quote_text, self.columns))

    @property
    def local(self) -> frozenset[str]:
        """The columns to read in local time, on which calendar periods are based."""
        return frozenset(self.columns if self.kind == "date" else ())

    @property
    def column_types(self) -> dict[str, ColumnType]:
        column_types: dict[str, ColumnType] = dict.fromkeys(self.columns, self.kind)
        return column_types | ({self.panel: self.panel_kind} if self.panel else {})

    def require_period(self, feature: str) -> Period:
        if self.period is None:
            raise DataError(
                f"{feature} needs evenly spaced times, which those in {self.label} are not. Add a column that "
                "numbers the periods, or that rounds the times to a day or month, and give it as the time."
            )
        return self.period

    def attach_timing(self, batch: Batch) -> Batch:
        """Return `batch` with `timing` set, which the methods below read."""
        timing = {name: batch.get_local_times(name) for name in self.column_types if name in batch.columns}
        if self.within:
            years, subperiods = (timing[name].to_numpy() for name in self.columns)
            is_valid = np.isin(subperiods, range(1, self.per_year + 1))
            timing[self.time] = pl.Series(np.where(is_valid, years + (subperiods - 1) / self.per_year, np.nan))
        return replace(batch, timing=timing)

    def compute_times(self, batch: Batch) -> np.ndarray:
        return batch.timing[self.time].to_numpy()

    def compute_column_values(self, times: np.ndarray) -> dict[str, np.ndarray]:
        """Return the values of the time columns at `times`."""
        if not self.within:
            return {self.time: times}
        years, subperiods = np.divmod(np.rint(times * self.per_year), self.per_year)
        return {self.time: years, self.within: subperiods + 1}

    def gaps(self, batch: Batch) -> dict[str, np.ndarray]:
        """Return masks of the rows whose time or panel is missing, by column name."""
        is_known = np.isfinite(self.compute_times(batch))
        missing_masks = {} if is_known.all() else {self.time: ~is_known}
        if self.panel:
            labels = batch.timing[self.panel]
            if labels.dtype.is_float():
                missing_masks[self.panel] = np.isnan(labels.to_numpy())
            elif labels.has_nulls():
                missing_masks[self.panel] = labels.is_null().to_numpy()
        return {name: mask for name, mask in missing_masks.items() if mask.any()}

    def find_timed_rows(self, batch: Batch) -> np.ndarray | slice:
        """Return an index of the rows whose time and panel are not missing."""
        missing_masks = self.gaps(batch)
        return np.flatnonzero(~np.any(list(missing_masks.values()), axis=0)) if missing_masks else slice(None)

    def compute_keys(self, batch: Batch, index: np.ndarray | slice) -> np.ndarray:
        """Return an integer key for each row in `index`, which increases by 1 per period within a panel."""
        keys = self.require_period("Going by period").compute_indices(self.compute_times(batch)[index])
        if self.panel:
            keys += compute_label_keys(batch.timing[self.panel])[index] * _PANEL_KEY_MULTIPLIER
        return keys

    def format_time(self, time: float) -> str:
        if self.kind == "date":
            return dates.format_iso(time)
        return ", ".join(f"{value:.10g}" for value in self.compute_column_values(np.array(time)).values())
