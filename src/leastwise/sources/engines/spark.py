"""Spark DataFrames, through `mapInArrow`."""

import json
import pickle
import re
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
import pyarrow as pa
from pyspark import TaskContext, cloudpickle
from pyspark.sql.functions import col
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructField, StructType

from leastwise.sources.engines.cluster import ClusterEngine, Task, merge_results, unwrap_result, wrap_single_threaded
from leastwise.sources.formats.arrow_columns import convert_table
from leastwise.sources.formats.table import FrameTable

_BATCH_CELL_COUNT = 1 << 21  # Spark's batches are small, so they are concatenated up to this many cells
# In the JSON of a field: the types that PySpark cannot convert to Arrow, which are intervals that count months.
_MONTH_INTERVAL = re.compile(r'(?<=[tT]ype": )"interval(?: (?:year|month)[a-z ]*)?"')


class SparkEngine(ClusterEngine):
    ordered = False

    def __init__(self, frame: Any) -> None:
        """Encode month intervals as bytes, which raise an error only if used. `_build_lazy_frame` decodes them."""
        self.encoded_columns = {}
        for field in frame.schema:
            text_json, replacement_count = _MONTH_INTERVAL.subn('"string"', json.dumps(field.jsonValue()))
            if replacement_count:
                text_type = StructField.fromJson(json.loads(text_json)).dataType
                text = col(_quote_name(field.name)).cast(text_type)
                frame = frame.withColumn(field.name, text.cast("binary") if text_type.typeName() == "string" else text)
                self.encoded_columns[field.name] = col(_quote_name(field.name)).cast(text_type).cast(field.dataType)
        super().__init__(frame)

    @staticmethod
    def _convert_rows(rows: Any) -> FrameTable:
        return FrameTable(convert_table(rows, rows.column_names))

    def _select_columns(self, labels: Sequence[str]) -> Any:
        return self.data.select(*map(_quote_name, labels))

    def _read_first_rows(self, labels: Sequence[str], row_count: int) -> Any:
        """`toArrow` gives timestamps in UTC, but workers receive them in the session's time zone."""
        table = self._select_columns(labels).limit(row_count).toArrow()
        local_type = pa.timestamp("us", self.data.sparkSession.conf.get("spark.sql.session.timeZone"))
        fields = (field.with_type(local_type) if getattr(field.type, "tz", None) else field for field in table.schema)
        return table.cast(pa.schema(fields))

    def _make_empty_rows(self, labels: Sequence[str]) -> Any:
        return self._read_first_rows(labels, 0)

    def _reduce_partitions(self, labels: Sequence[str], task: Task) -> Any:
        def reduce_partition(batches: Iterator[Any]) -> Iterator[Any]:
            merged = None
            for _, result in _iterate_task_results(task, batches):
                merged = merge_results(merged, result)
            yield pa.record_batch({"result": [pickle.dumps(merged)]})

        results = (
            self._select_columns(labels)
            .mapInArrow(wrap_single_threaded(reduce_partition, cloudpickle.dumps), "result binary")
            .rdd
        )
        merge_pair = wrap_single_threaded(merge_results, cloudpickle.dumps)
        return results.map(lambda row: bytes(row[0])).treeAggregate(
            None, lambda a, b: merge_pair(a, pickle.loads(b)), merge_pair
        )

    def _build_lazy_frame(self, labels: Sequence[str], task: Task, example: pl.DataFrame) -> Any:
        added_schema = from_arrow_schema(example.to_arrow(compat_level=pl.CompatLevel.oldest()).schema)
        schema = to_arrow_schema(added_schema)

        def extend_partition(batches: Iterator[Any]) -> Iterator[Any]:
            for rows, result in _iterate_task_results(
                lambda rows, *position: task(rows.select(labels), *position), batches
            ):
                for field, values in zip(schema, unwrap_result(result).to_arrow().cast(schema).columns, strict=True):
                    rows = rows.append_column(field, values)
                yield from rows.to_batches()

        extended_frame = self.data.mapInArrow(
            wrap_single_threaded(extend_partition, cloudpickle.dumps), StructType([*self.data.schema, *added_schema])
        )
        return extended_frame.withColumns(self.encoded_columns) if self.encoded_columns else extended_frame


def _quote_name(label: str) -> str:
    return f"`{label.replace('`', '``')}`"


def _iterate_task_results(task: Task, batches: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
    offset, partition = 0, TaskContext.get().partitionId()
    for first_batch in batches:
        pending = [first_batch]
        while (
            sum(map(len, pending)) * first_batch.num_columns < _BATCH_CELL_COUNT
            and (batch := next(batches, None)) is not None
        ):
            pending.append(batch)
        rows = pa.Table.from_batches(pending)
        yield rows, task(rows, partition, offset)
        offset += len(rows)
