"""Detect total rows: check each table's first and last rows, and scan all rows only if those suggest totals."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from leastwise.errors import DataError
from leastwise.formatting import format_count, format_list
from leastwise.sources.batch import Batch, BatchLocation, ColumnFormat, RawBatch, TrainingFormat
from leastwise.sources.engines.engine import Engine, Scan
from leastwise.sources.formats.table import ScanOptions, TableMetadata
from leastwise.sources.options import ReadOptions, format_flag, format_option
from leastwise.sources.parsing.column_inference import ColumnEvidence, infer_column_schema
from leastwise.sources.parsing.context import TableContext
from leastwise.sources.parsing.converting import convert_column
from leastwise.sources.parsing.parse_schema import ColumnSchema, ParseSchema
from leastwise.sources.parsing.total_evidence import LAST_ROW_COUNT, TotalRowEvidence, read_labels
from leastwise.sources.parsing.totals import Totals, find_totals

_MIN_MAGNITUDE_RATIO = 4  # of a possible total to the largest of the first rows
_MAX_WATCHED_COLUMNS = 8


@dataclass(frozen=True, eq=False)
class TableEnd:
    """The last rows that a pass read from one table."""

    start: int
    cells: pl.DataFrame
    numbers: Mapping[str, pl.Series]  # converted, by requested name

    @classmethod
    def from_batch(cls, batch: Batch, schema: ParseSchema) -> TableEnd:
        names = [name for name, column in schema.columns.items() if column.kind == "number"][:_MAX_WATCHED_COLUMNS]
        numbers = {
            name: batch.columns[name].tail(1_000).drop_nans().drop_nulls().tail(LAST_ROW_COUNT) for name in names
        }
        return cls(batch.location.start if batch.row_count else -1, batch.original.tail(LAST_ROW_COUNT), numbers)

    def merge(self, other: TableEnd) -> TableEnd:
        earlier, later = sorted((self, other), key=lambda end: end.start)
        joined = {name: pl.concat([earlier.numbers[name], values]) for name, values in later.numbers.items()}
        return replace(later, numbers={name: values.tail(LAST_ROW_COUNT) for name, values in joined.items()})


class TotalSearch:
    def __init__(
        self, engine: Engine, options: ReadOptions, aligned: bool, make_scan_options: Callable[..., ScanOptions]
    ) -> None:
        self.engine, self.options, self.aligned = engine, options, aligned
        self.make_scan_options = make_scan_options
        self.contexts: dict[int, TableContext] = {}  # by table index, as are the next two
        self.provisional: dict[int, Totals] = {}  # from the first rows alone
        self.final: dict[int, Totals] = {}

    def get_rows(self, table_index: int) -> tuple[int, ...]:
        return self.final.get(table_index, Totals()).rows

    def search_heads(self, contexts: Sequence[TableContext], always_scan: bool) -> None:
        candidate_indices = []
        for index, (table, context) in enumerate(zip(self.engine.tables, contexts, strict=True)):
            # A prediction for a total is harmless, so an aligned read of unordered rows skips the search.
            if not self.options.detects_totals or (self.aligned and not table.keeps_order):
                continue
            self.contexts[index] = context
            numeric = self._infer_numeric_schemas(context)
            cells = pl.DataFrame({name: context.head[name] for name in _list_columns(context)})
            if len(cells) < 3 or not numeric:
                self.final[index] = Totals()
                continue
            evidence = TotalRowEvidence.from_cells(cells, numeric, 0)
            totals = self.provisional[index] = find_totals(evidence, context.is_complete, bool(context.names))
            if context.is_complete:
                self._accept_totals(index, totals)
                continue
            # A grand total can be the first row or, if labelled, any of the first rows.
            is_candidate = np.strings.startswith(evidence.labels, "sum")
            is_candidate &= ~np.isin(evidence.labels, list(totals.ordinary_labels))
            is_first_labelled, is_candidate[0] = is_candidate[0], True
            baseline = evidence.magnitudes[~is_candidate].max(axis=0, initial=0)
            is_large = (evidence.magnitudes[is_candidate] > _MIN_MAGNITUDE_RATIO * baseline).sum(axis=1) > 1
            if always_scan or totals.rows or totals.unproven or is_first_labelled or is_large.any():
                candidate_indices.append(index)
        self._scan_tables(candidate_indices)

    def is_end_monitored(self, table_index: int) -> bool:
        return table_index in self.contexts and table_index not in self.final

    def search_ends(self, ends: Mapping[int, TableEnd], schemas: Sequence[ParseSchema]) -> bool:
        """Return whether any table in `ends` has total rows."""
        candidate_indices = [
            index for index, end in ends.items() if self._has_total_candidate(index, end, schemas[index])
        ]
        self._scan_tables(candidate_indices)
        return any(map(self.get_rows, candidate_indices))

    def list_notes(self) -> list[str]:
        notes = []
        for index, totals in self.final.items():
            table = self.engine.tables[index]
            table_suffix = f" of {table.header.owner}" if len(self.engine.tables) > 1 else ""
            if rows := totals.rows:
                notes.append(
                    f"{'Made no prediction for' if self.aligned else 'Skipped'} "
                    f"{format_count(len(rows), 'row')}{table_suffix} with "
                    f"totals or averages of other rows (row{'s' if len(rows) > 1 else ''} "
                    f"{format_list((f'{row + 1:,}' for row in rows), most=5)} under the header)."
                )
            if totals.last_is_labelled and not self.aligned:
                notes.append(
                    f"The last row{table_suffix} is labelled like a total, but the other rows do not add up to it, "
                    f"so it is data. If it is a total, {_describe_removal(table, 1)}."
                )
        return notes

    def _has_total_candidate(self, index: int, end: TableEnd, schema: ParseSchema) -> bool:
        context = self.contexts[index]
        labels = read_labels([end.cells[name] for name in context.names if name in end.cells], len(end.cells))
        for label in set(labels.tolist()) - self.provisional[index].ordinary_labels - {""}:
            is_unique = np.count_nonzero(labels == label) == 1
            if is_unique and (label.startswith(("sum", "mean")) or label == labels[-1]):
                return True
        for name, values in end.numbers.items():
            column = schema.columns[name]
            if column.label in context.head and len(magnitudes := values.abs().to_numpy()):
                converted = convert_column(column.finalize(), context.head[column.label], BatchLocation(0))[0]
                first_values = converted.to_numpy()
                # The minimum of the last values prevents a false positive for an increasing column, such as a time.
                baseline = max(np.fmax.reduce(np.abs(first_values), initial=0), magnitudes.min())
                if magnitudes.max() > _MIN_MAGNITUDE_RATIO * baseline:
                    return True
        return False

    def _infer_numeric_schemas(self, context: TableContext) -> dict[str, ColumnSchema]:
        columns = (
            ColumnEvidence(name, sample, sample, context, is_complete=True) for name, sample in context.numbers.items()
        )
        return {
            column.label: infer_column_schema(column, "number", self.options, TrainingFormat(), ColumnFormat())
            for column in columns
        }

    def _scan_tables(self, indices: Sequence[int]) -> None:
        """Search all rows of the tables at `indices`."""
        if not indices:
            return
        scans: list[Scan | None] = [None] * len(self.engine.tables)
        requests = {}
        for index in indices:
            table, context = self.engine.tables[index], self.contexts[index]
            if not table.context_column_count:
                # Its first rows were read in the requested columns only, without the labels.
                head = table.read_head(
                    self.make_scan_options(table.header.labels[: TableMetadata.context_column_count])
                ).cells
                context = self.contexts[index] = TableContext(
                    head.to_dict(), False, table.format_metadata, context.user_missing_values
                )
            numeric = self._infer_numeric_schemas(context)
            bare_types = {name: pl.Float64 for name, column in numeric.items() if column.native_dtype == pl.Float64}
            scans[index] = Scan(self.make_scan_options(_list_columns(context), parse_dtypes=bare_types))
            requests[index] = _list_columns(context), numeric, self.provisional[index].ordinary_labels
        for index, evidence in self.engine.map_reduce(scans, partial(_collect_evidence, requests)).items():
            self._accept_totals(index, find_totals(evidence, True, bool(self.contexts[index].names)))

    def _accept_totals(self, index: int, totals: Totals) -> None:
        table = self.engine.tables[index]
        location = BatchLocation(0, file=table.header.owner if len(self.engine.tables) > 1 else None)
        keep_hint = f"To fit every row, pass {format_flag('keep_totals')}."
        if totals.unproven and not self.aligned:
            raise DataError(
                f"A total seems to stand at {location.describe(totals.unproven[0])}, but the other rows add up to it "
                f"only in part, or include subtotals that have no label. Remove the totals. {keep_hint}"
            )
        if totals.uncovered and not self.aligned:
            raise DataError(
                f"{table.header.owner} has {format_count(len(totals.uncovered), 'row')} beyond the total of the "
                f"others, from {location.describe(totals.uncovered[0])}. If those are data, remove the total; if not, "
                f"{_describe_removal(table, len(totals.uncovered))}. {keep_hint}"
            )
        if totals.rows and not table.keeps_order:
            raise DataError(
                f"A total of other rows stands at {location.describe(totals.rows[0])}, in a frame whose rows have no "
                f"fixed order. Filter it out. {keep_hint}"
            )
        self.final[index] = totals


def _list_columns(context: TableContext) -> list[str]:
    return [name for name in context.head if name in context.numbers or name in context.names]


def _describe_removal(table: TableMetadata, row_count: int) -> str:
    if "skip_footer" in table.supported_options:
        return f"pass {format_option('skip_footer', str(row_count))}"
    return f"remove the last {format_count(row_count, 'row')}"


def _collect_evidence(
    requests: Mapping[int, tuple[Sequence[str], Mapping[str, ColumnSchema], frozenset[str]]], raw_batch: RawBatch
) -> dict[int, TotalRowEvidence]:
    names, numeric, ordinary_labels = requests[raw_batch.location.table]
    cells = pl.DataFrame({name: raw_batch.cells[name] for name in names})
    evidence = TotalRowEvidence.from_cells(cells, numeric, raw_batch.location.start - raw_batch.location.table_start)
    return {raw_batch.location.table: evidence.compress(ordinary_labels)}
