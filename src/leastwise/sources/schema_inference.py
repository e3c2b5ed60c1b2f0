"""Sample cells for one job's schemas: the first rows and, where those are inconclusive, all rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any

import polars as pl

from leastwise.formatting import format_list, quote_text
from leastwise.sources.batch import RawBatch, ReadRequest, TrainingFormat
from leastwise.sources.engines.engine import Engine, Scan
from leastwise.sources.formats.delimited import DelimitedTable
from leastwise.sources.formats.spool import FrameCache
from leastwise.sources.formats.table import ScanOptions
from leastwise.sources.options import ColumnType, ReadOptions
from leastwise.sources.parsing import type_inference, value_labels
from leastwise.sources.parsing.column_inference import ColumnEvidence, infer_column_schema
from leastwise.sources.parsing.column_sample import ColumnSample
from leastwise.sources.parsing.context import TableContext
from leastwise.sources.parsing.parse_schema import ColumnSchema, ParseSchema
from leastwise.sources.parsing.text import normalize_text
from leastwise.sources.parsing.type_inference import InferredType
from leastwise.sources.threads import get_cpu_count
from leastwise.sources.total_search import TotalSearch

HEAD_ROWS = 5_000
_MAX_HEAD_CELLS, _MIN_HEAD_ROWS = 1_000_000, 100
_USER_TYPES = {"number": type_inference.NUMBER, "date": type_inference.DATE, "text": type_inference.TEXT}


class InferenceAttempt(Enum):
    FIRST = auto()  # infer from the first rows, and abort at a cell that does not match the schema
    SECOND = auto()  # infer from all rows
    ONLY = auto()  # as SECOND, for irreversible output; but detects only totals that the first rows suggest


class SchemaInferrer:
    def __init__(
        self,
        engine: Engine,
        options: ReadOptions,
        aligned: bool,
        attempt: InferenceAttempt,
        mismatched_label: str | None = None,
    ) -> None:
        """`mismatched_label` is the column that did not match the first attempt's schema."""
        self.engine, self.options, self.aligned = engine, options, aligned
        self.attempt, self.mismatched_label = attempt, mismatched_label
        self.tables = engine.tables
        self.user_types = {self.tables[0].header.find(name): column_type for name, column_type in options.types.items()}
        self.contexts: list[TableContext] = []
        self.totals = TotalSearch(engine, options, aligned, partial(_make_scan_options, options, aligned))
        self.inferred_types: dict[str, InferredType] = {}
        is_one_text = len(self.tables) == 1 and isinstance(self.tables[0], DelimitedTable)
        self.cache = FrameCache() if is_one_text else None
        self._head_rows = HEAD_ROWS
        self._pooled_samples: dict[str, ColumnSample] = {}
        self._columns: dict[tuple[str, ColumnType], list[ColumnSchema | None]] = {}

    def infer_types(self, names: Iterable[str]) -> dict[str, InferredType]:
        names = list(names)
        new_names = [name for name in names if name not in self.inferred_types]
        self._read_heads(new_names)
        self.inferred_types |= {name: self._infer_type(name) for name in new_names}
        undecided = [
            name
            for name in new_names
            if self.inferred_types[name].needs_full_scan
            or self._is_provisional(self._infer_column_schemas(name, self.inferred_types[name].kind, TrainingFormat()))
        ]
        self.inferred_types |= {name: self._infer_type(name) for name in self._sample_all_rows(undecided)}
        return {name: self.inferred_types[name] for name in names}

    def infer_schemas(self, request: ReadRequest) -> list[ParseSchema]:
        """Return a parse schema for each table."""
        new_names = {
            name: column_type
            for name, column_type in request.column_types.items()
            if (name, column_type) not in self._columns
        }
        self._read_heads(new_names, request.optional)
        schemas_by_name = {
            name: list(self._infer_column_schemas(name, column_type, request.training_format))
            for name, column_type in new_names.items()
        }
        undecided = [
            name
            for name, columns in schemas_by_name.items()
            if any(column_schema and column_schema.needs_full_scan for column_schema in columns)
            or self._is_provisional(columns)
        ]
        schemas_by_name |= {
            name: list(self._infer_column_schemas(name, new_names[name], request.training_format))
            for name in self._sample_all_rows(undecided)
        }
        self._columns |= {(name, new_names[name]): columns for name, columns in schemas_by_name.items()}
        return [
            ParseSchema(
                {
                    name: column
                    for name, column_type in request.column_types.items()
                    if (column := self._columns[name, column_type][i])
                },
                self.totals.get_rows(i),
            )
            for i in range(len(self.tables))
        ]

    @property
    def has_sampled_all_rows(self) -> bool:
        return all(context.is_complete for context in self.contexts)

    def is_given(self, name: str) -> bool:
        """Whether the user set a column's type."""
        return self.tables[0].header.find(name) in self.user_types

    def get_head_cells(self, label: str) -> pl.Series:
        return self.contexts[0].head[label]

    def list_notes(self) -> list[str]:
        notes = self.totals.list_notes()
        user_tokens = [str(token).strip() for token in self.options.missing_values]
        parsed_tokens = [
            token for context in self.contexts[:1] for token in context.user_missing_values if token not in user_tokens
        ]
        if parsed_tokens and any("," in token for token in user_tokens):
            notes.append(f"Counted {format_list(map(quote_text, parsed_tokens))} as missing.")
        remarks: dict[str, set[str]] = {}
        for (name, column_type), columns in self._columns.items():
            inferred_type = self.inferred_types.get(name)
            type_remarks = (
                [inferred_type.remark]
                if inferred_type and inferred_type.remark and inferred_type.kind == column_type
                else []
            )
            for remark in (*type_remarks, *(remark for column in columns if column for remark in column.remarks)):
                remarks.setdefault(remark, set()).update(column.label for column in columns[:1] if column)
        return notes + [
            f"Read {format_list(map(quote_text, sorted(names)))} {description}."
            for description, names in sorted(remarks.items())
        ]

    def _find_labels(self, name: str) -> list[str | None]:
        """Return each table's spelling of a name, or None where it has no such column."""
        return [table.header.find(name) if table.header.matches(name) else None for table in self.tables]

    def _read_heads(self, names: Iterable[str], optional: frozenset[str] = frozenset()) -> None:
        names, is_first = list(names), not self.contexts
        if is_first:
            first = self.tables[0]
            column_count = len(self.tables) * min(len(names) + first.context_column_count, len(first.header.names)) or 1
            self._head_rows = min(HEAD_ROWS, max(_MAX_HEAD_CELLS // column_count, _MIN_HEAD_ROWS))
        for i, table in enumerate(self.tables):
            header = table.header
            requested_labels = [header.find(name) for name in names if name not in optional or header.matches(name)]
            if is_first:
                labels = (
                    list(dict.fromkeys([*header.labels[: table.context_column_count], *requested_labels]))
                    or header.labels[:1]
                )
            else:
                labels = [label for label in dict.fromkeys(requested_labels) if label not in self.contexts[i].head]
                if not labels:
                    continue
            head = table.read_head(ScanOptions(labels, self._head_rows, aligned=self.aligned))
            columns = {label: head.cells[label] for label in labels}
            if is_first:
                self.contexts.append(self._build_context(i, columns, head.is_complete))
            else:
                self.contexts[i].head |= self._drop_total_rows(i, columns)
        if is_first:
            # A label such as Total in a column of years fails the first attempt before the table's end is searched.
            self.totals.search_heads(self.contexts, always_scan=self.attempt is InferenceAttempt.SECOND)
            for i, context in enumerate(self.contexts):
                if self.totals.get_rows(i):
                    self.contexts[i] = self._build_context(
                        i, self._drop_total_rows(i, context.head), context.is_complete
                    )
            for context in self.contexts:
                context.table_contexts = self.contexts

    def _build_context(self, table_index: int, head: Mapping[str, pl.Series], is_complete: bool) -> TableContext:
        declared = self.tables[table_index].format_metadata
        context = TableContext(head, is_complete, declared)
        if not self.options.missing_values:
            return context
        user_tokens = (str(token).strip() for token in self.options.missing_values)
        missing_values = [
            token
            for missing_value in user_tokens
            for token in context.expand_missing_value(missing_value, self.options.decimal)
        ]
        return TableContext(head, is_complete, declared, list(dict.fromkeys(missing_values)))

    def _drop_total_rows(self, table_index: int, head: Mapping[str, pl.Series]) -> dict[str, pl.Series]:
        totals = self.totals.get_rows(table_index)
        if not totals:
            return dict(head)
        return {
            label: cells.filter(~pl.int_range(len(cells), eager=True).is_in(totals)) for label, cells in head.items()
        }

    def _get_pooled_sample(self, name: str) -> ColumnSample:
        if name not in self._pooled_samples:
            pairs = zip(self.contexts, self._find_labels(name), strict=True)
            self._pooled_samples[name] = ColumnSample.from_samples(
                [context.get_sample(label) for context, label in pairs if label is not None]
            )
        return self._pooled_samples[name]

    def _is_provisional(self, columns: Iterable[ColumnSchema | None]) -> bool:
        """Whether this attempt must sample all of a column's cells before it relies on the schemas in `columns`."""
        if self.attempt is InferenceAttempt.FIRST:
            return False
        return any(column and (not column.is_final or column.label == self.mismatched_label) for column in columns)

    def _sample_all_rows(self, names: Sequence[str]) -> list[str]:
        """Resample the columns in `names` from all rows. Return the names whose samples changed."""
        names = [name for name in names if not self._get_pooled_sample(name).is_complete]
        labels: dict[int, dict[str, None]] = {}
        for name in names:
            del self._pooled_samples[name]
            for i, label in enumerate(self._find_labels(name)):
                if label is not None and not self.contexts[i].get_sample(label).is_complete:
                    labels.setdefault(i, {})[label] = None
        if labels:
            scans = [
                Scan(_make_scan_options(self.options, self.aligned, list(labels[i])), self.totals.get_rows(i))
                if i in labels
                else None
                for i in range(len(self.tables))
            ]
            missing_values = [context.user_missing_values for context in self.contexts]
            for (i, label), sample in self.engine.map_reduce(
                scans, partial(_sample_batch, labels, missing_values)
            ).items():
                self.contexts[i].samples[label] = sample
        return names

    def _infer_type(self, name: str) -> InferredType:
        label = self.tables[0].header.find(name)
        labels = self._find_labels(name)
        dtype = self.contexts[0].head[label].dtype
        pooled = self._get_pooled_sample(name)
        order = tuple(normalize_text(dtype.categories).drop_nulls()) if isinstance(dtype, pl.Enum) else None
        if self.user_types.get(label, "text") != "text":
            return _USER_TYPES[self.user_types[label]]
        declared = self._get_declared_labels(name)
        if any(declared):
            codes = pooled.cells.unique().sort().to_list()
            if label in self.user_types or (
                codes and all(any(code in mapping for mapping in declared) for code in codes)
            ):
                reconciled_labels = self._resolve_value_labels(name)
                levels = pl.Series(
                    [mapping[code] for mapping in reconciled_labels for code in codes if code in mapping],
                    dtype=pl.String,
                )
                order = tuple(normalize_text(levels).drop_nulls().unique(maintain_order=True))
                return InferredType("text", "text", order, needs_full_scan=True)
        in_tables = zip(self.tables, self.contexts, labels, strict=True)
        is_category = any(
            table_label in table.format_metadata.categories
            or isinstance(context.head[table_label].dtype, pl.Categorical | pl.Enum)
            for table, context, table_label in in_tables
            if table_label is not None
        )
        if label in self.user_types or is_category:
            return InferredType("text", "text", order or ())
        return type_inference.infer_type(label, pooled, is_typed=self.contexts[0].format_metadata.has_nulls)

    def _get_declared_labels(self, name: str) -> list[Mapping[Any, str]]:
        pairs = zip(self.tables, self._find_labels(name), strict=True)
        return [table.format_metadata.value_labels.get(label or "", {}) for table, label in pairs]

    def _resolve_value_labels(self, name: str) -> list[Mapping[Any, str]]:
        declared = self._get_declared_labels(name)
        return (
            declared if self._find_labels(name)[0] in self.user_types else value_labels.reconcile_labels(name, declared)
        )

    def _infer_column_schemas(
        self, name: str, column_type: ColumnType, training_format: TrainingFormat
    ) -> Iterable[ColumnSchema | None]:
        labels, inferred_type = self._find_labels(name), self.inferred_types.get(name)
        is_user_typed = labels[0] in self.user_types
        is_inferred = (
            inferred_type is not None
            and inferred_type.kind == column_type
            and inferred_type.levels is None
            and not is_user_typed
        )
        labels_by_table = self._resolve_value_labels(name) if column_type == "text" else [{}] * len(labels)
        for context, label, code_labels in zip(self.contexts, labels, labels_by_table, strict=True):
            if label is None:
                yield None
                continue
            evidence = ColumnEvidence(
                label,
                context.get_sample(label),
                self._get_pooled_sample(name),
                context,
                self._get_pooled_sample(name).is_complete,
                is_user_typed,
                is_inferred,
            )
            column = infer_column_schema(
                evidence, column_type, self.options, training_format, training_format.get_column_format(name)
            )
            yield replace(column, value_labels=code_labels) if code_labels else column


def _make_scan_options(options: ReadOptions, aligned: bool, labels: Sequence[str], **overrides: Any) -> ScanOptions:
    batch_rows = min(max((1 << 21) // len(labels), 1 << 14), 1 << 18)
    return ScanOptions(labels, batch_rows, options.threads or get_cpu_count(), aligned, **overrides)


def _sample_batch(
    labels: Mapping[int, Iterable[str]], missing_values: Sequence[Sequence[str]], raw_batch: RawBatch
) -> dict[tuple[int, str], ColumnSample]:
    table_index = raw_batch.location.table
    cells = raw_batch.cells if raw_batch.totals is None else raw_batch.cells.filter(~raw_batch.totals)
    return {
        (table_index, label): ColumnSample.from_cells(cells[label], True, missing_values[table_index]).downsample()
        for label in labels[table_index]
    }
