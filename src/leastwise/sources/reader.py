"""A dataset over a source: one schema converts every batch, and every pass must read the same rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import polars as pl

from leastwise.errors import DataError, LeastwiseError
from leastwise.sources.batch import (
    Batch,
    BatchLocation,
    ColumnFormat,
    ColumnIssue,
    RawBatch,
    ReadRequest,
    RescanHint,
    TrainingFormat,
)
from leastwise.sources.dataset import Dataset, Ranges, T
from leastwise.sources.engines.engine import Scan
from leastwise.sources.engines.local import LocalEngine
from leastwise.sources.fingerprint import Fingerprint
from leastwise.sources.formats.table import FrameTable, ScanOptions
from leastwise.sources.options import ColumnType
from leastwise.sources.parsing.codes import MISSING_CODES, CodeEvidence
from leastwise.sources.parsing.converting import convert_column
from leastwise.sources.parsing.dates import strip_time_zone
from leastwise.sources.parsing.parse_schema import ParseSchema, SchemaMismatchError
from leastwise.sources.parsing.type_inference import InferredType
from leastwise.sources.schema_inference import InferenceAttempt, SchemaInferrer
from leastwise.sources.threads import get_cpu_count, merge
from leastwise.sources.total_search import TableEnd

_FIRST_ROW_LOCATION = BatchLocation(0)


@dataclass(frozen=True)
class _PassObservations:
    """Data collected during a pass to validate its schema and detect changed rows."""

    fingerprint: Fingerprint | None
    ends: dict[int, TableEnd]  # by table index

    def merge(self, other: _PassObservations) -> _PassObservations:
        return _PassObservations(merge(self.fingerprint, other.fingerprint), merge(self.ends, other.ends))


@dataclass(frozen=True)
class _BatchTask[T]:
    """Converts and maps one raw batch. It holds only values, so that it can be sent to a worker."""

    schemas: Sequence[ParseSchema]
    map_batch: Callable[[Batch], T]
    unencoded_names: frozenset[str]
    collects_issues: bool
    needs_fingerprint: bool
    order_matters: bool
    monitored_tables: frozenset[int]  # those whose last rows may be totals
    local_time_names: frozenset[str]

    def __call__(self, raw_batch: RawBatch) -> tuple[T, _PassObservations]:
        batch, table = self.convert_batch(raw_batch), raw_batch.location.table
        result, fingerprint = self.map_batch(batch), None
        if self.needs_fingerprint:
            typed_columns = {
                f"{name}:{column.kind}": batch.columns[name] for name, column in self.schemas[table].columns.items()
            }
            fingerprint = Fingerprint.from_columns(
                typed_columns, batch.row_count, raw_batch.location.start if self.order_matters else None
            )
        ends = {table: TableEnd.from_batch(batch, self.schemas[table])} if table in self.monitored_tables else {}
        return result, _PassObservations(fingerprint, ends)

    def convert_batch(self, raw_batch: RawBatch) -> Batch:
        columns, issues, local_times = {}, {}, {}
        for name, column in self.schemas[raw_batch.location.table].columns.items():
            cells = raw_batch.cells.get_column(column.label)
            if raw_batch.totals is not None:
                cells = pl.select(pl.when(~pl.Series(raw_batch.totals)).then(cells)).to_series()
            values, issue = convert_column(column, cells, raw_batch.location, name in self.unencoded_names)
            columns[name] = values.rechunk()  # once, so that later NumPy views need no copy
            if name in self.local_time_names and (naive_cells := strip_time_zone(cells)) is not None:
                local_times[name] = convert_column(column, naive_cells, raw_batch.location, False)[0]
            if issue is not None:
                if not self.collects_issues:
                    raise SchemaMismatchError(issue.message, column.label)
                issues[name] = issue
        return Batch(
            columns,
            len(raw_batch.cells),
            raw_batch.location,
            raw_batch.cells,
            raw_batch.totals,
            issues,
            local_times=local_times,
        )


class Reader(Dataset):
    def __init__(self, inferrer: SchemaInferrer) -> None:
        self.inferrer, self.engine, self.options = inferrer, inferrer.engine, inferrer.options
        self.tables = inferrer.tables
        self.header, self.is_ordered = self.tables[0].header, self.engine.ordered
        self.row_count = self.engine.size
        self.is_in_memory = all(isinstance(table, FrameTable) for table in self.tables)
        self._fingerprint: Fingerprint | None = None
        self._order_matters = False
        self._monitored_names: set[str] = set()

    @property
    def is_local(self) -> bool:
        return isinstance(self.engine, LocalEngine)

    def infer_types(self, names: Iterable[str]) -> dict[str, InferredType]:
        """Return the inferred type of each column in `names`."""
        return self.inferrer.infer_types(names)

    def map_reduce(self, request: ReadRequest, map_batch: Callable[[Batch], T]) -> T:
        task = self._build_task(request, map_batch)
        result, observations = self.engine.map_reduce(self._build_scans(request), task)
        self._validate_pass(task, observations)
        return result

    def map_batches(self, request: ReadRequest, map_batch: Callable[[Batch], T]) -> Iterator[T]:
        """Yield the result of each batch, in order."""
        if not isinstance(self.engine, LocalEngine):
            raise LeastwiseError("Leave out `output`, and write the lazy frame that is returned with its own engine.")
        task, observations = self._build_task(request, map_batch), None
        for result, batch_observations in self.engine.map_batches(self._build_scans(request), task):
            observations = merge(observations, batch_observations)
            yield result
        self._validate_pass(task, observations)

    def map_to_frame(self, request: ReadRequest, map_batch: Callable[[Batch], pl.DataFrame]) -> Any:
        """Return the results of `map_batch` as one frame. On Dask and Spark it is that engine's lazy frame."""
        if self.is_local:
            return pl.concat(self.map_batches(request, map_batch), rechunk=False)
        task = self._build_task(request, map_batch)
        return self.engine.map_to_frame(
            self._build_scans(request), lambda raw_batch: map_batch(task.convert_batch(raw_batch))
        )

    def fix_row_order(self, request: ReadRequest) -> None:
        self.engine = self.engine.in_fixed_order(self._build_scans(request))
        self._order_matters = True

    def find_missing_codes(self, request: ReadRequest, ranges: Ranges) -> dict[str, ColumnIssue]:
        column_types = {}
        for name, value_range in ranges.items():
            column_type = request.column_types.get(name)
            extreme_codes = MISSING_CODES.get(column_type, frozenset()).intersection(value_range)
            if column_type is None or not extreme_codes or self.inferrer.is_given(name):
                continue
            column = self.inferrer.infer_schemas(request)[0].columns[name].finalize()
            first_values, _ = convert_column(column, self.inferrer.get_head_cells(column.label), _FIRST_ROW_LOCATION)
            if not all(
                map(
                    CodeEvidence.from_values(first_values.to_numpy(), column_type, _FIRST_ROW_LOCATION).is_near,
                    extreme_codes,
                )
            ):  # otherwise no extra pass is needed
                column_types[name] = column_type
        if not column_types:
            return {}
        evidence_by_name = self.map_reduce(
            replace(request, column_types=column_types, width=0), partial(_collect_code_evidence, column_types)
        )
        return {name: issue for name, codes in evidence_by_name.items() if (issue := codes.find_issue(name))}

    def training_format(self, request: ReadRequest) -> TrainingFormat:
        columns: dict[str, ColumnFormat] = {}
        schemas = self.inferrer.infer_schemas(request)
        for schema in schemas:
            for name, column in schema.columns.items():
                if column.column_format != ColumnFormat():
                    columns.setdefault(name, column.column_format)
        column_schemas = [column for schema in schemas for column in schema.columns.values()]
        missing_values = tuple(
            dict.fromkeys(missing_value for column in column_schemas for missing_value in column.user_missing_values)
        )
        return TrainingFormat(missing_values, columns)

    @property
    def decimal(self) -> str | None:
        """The decimal mark of the first table, if known."""
        return self.options.decimal or self.inferrer.contexts[0].decimal

    def list_notes(self) -> list[str]:
        return list(
            dict.fromkeys([*(note for table in self.tables for note in table.notes), *self.inferrer.list_notes()])
        )

    def _build_task(self, request: ReadRequest, map_batch: Callable[[Batch], T]) -> _BatchTask[T]:
        schemas = self.inferrer.infer_schemas(request)
        is_first = self.inferrer.attempt is InferenceAttempt.FIRST
        has_new_columns = is_first and not self._monitored_names.issuperset(request.column_types)
        monitored_tables = frozenset(
            filter(self.inferrer.totals.is_end_monitored, range(len(schemas) if has_new_columns else 0))
        )
        needs_fingerprint = request.rescan_hint is not RescanHint.NEVER and any(
            table.may_change for table in self.engine.tables
        )
        if (
            (memo := self.inferrer.cache)
            and needs_fingerprint
            and memo.scan_options == self._build_scans(request)[0].scan_options
        ):
            needs_fingerprint = False  # the cached copy cannot change
        # A cell that fails under the first attempt's schema may parse under the second's.
        is_lenient = request.is_lenient and (not is_first or self.inferrer.has_sampled_all_rows)
        return _BatchTask(
            schemas,
            map_batch,
            request.unencoded_columns,
            is_lenient,
            needs_fingerprint,
            self._order_matters,
            monitored_tables,
            request.local_time_columns,
        )

    def _build_scans(self, request: ReadRequest) -> list[Scan]:
        width = request.fixed_width or max(len(request.column_types), request.width, 1)
        # Each thread holds several width x width matrices, so wide fits use fewer threads and threaded BLAS.
        thread_count = self.options.threads or min(get_cpu_count(), max(2, 40_000_000 // width**2))
        batch_rows = self.options.batch_rows or min(max(self.tables[0].batch_cells // width, 1 << 14), 1 << 19)
        scans = []
        for table, schema in zip(self.tables, self.inferrer.infer_schemas(request), strict=True):
            header, columns = table.header, schema.columns.values()
            if not request.reads_all_columns:
                labels = list(dict.fromkeys(column.label for column in columns)) or header.labels[:1]
                types = {column.label: column.native_dtype for column in columns if column.native_dtype}
                provisional_labels = frozenset(
                    column_schema.label
                    for column_schema in columns
                    if column_schema.is_type_inferred and not column_schema.is_final
                )
                scan_options = ScanOptions(
                    labels,
                    batch_rows,
                    thread_count,
                    self.inferrer.aligned,
                    types,
                    provisional_labels.intersection(types),
                )
            elif set(header.labels) == set(self.header.labels):
                scan_options = ScanOptions(header.labels, batch_rows, thread_count, self.inferrer.aligned)
            else:
                raise DataError(f"{header.owner} has other columns than {self.header.owner}. Score them one at a time.")
            scan_options = replace(scan_options, has_fixed_batch_size=bool(request.fixed_width))
            scans.append(
                Scan(
                    scan_options,
                    schema.totals,
                    self.inferrer.cache,
                    will_rescan=request.rescan_hint is RescanHint.SURELY,
                )
            )
        return scans

    def _validate_pass(self, task: _BatchTask[T], observations: _PassObservations | None) -> None:
        """Raise DataError if the fingerprint changed, or SchemaMismatchError if the schema missed total rows."""
        if observations is None:
            return
        if (latest := observations.fingerprint) is not None:
            earlier = self._fingerprint or latest
            if change := latest.describe_change(earlier):
                raise DataError(
                    f"The data changed between two passes over it: {change}. Wait until it is written; or, if it is "
                    "computed with random numbers or from something that changes, save or persist it first."
                )
            self._fingerprint = Fingerprint(latest.row_count, earlier.products | latest.products)
        self._monitored_names.update(*(schema.columns for schema in task.schemas))
        if self.inferrer.totals.search_ends(observations.ends, task.schemas):
            raise SchemaMismatchError("The data has totals.")


def _collect_code_evidence(column_types: Mapping[str, ColumnType], batch: Batch) -> dict[str, CodeEvidence]:
    return {
        name: CodeEvidence.from_values(values.to_numpy(), column_types[name], batch.location)
        for name, values in batch.columns.items()
    }
