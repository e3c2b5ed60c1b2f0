"""Dask DataFrames."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import cloudpickle
import dask
import dask.dataframe
import polars as pl

from leastwise.sources.engines.cluster import ClusterEngine, Task, merge_results, unwrap_result, wrap_single_threaded
from leastwise.sources.formats.frames import build_table_from_pandas, find_index_levels

_FAN_IN = 8


class DaskEngine(ClusterEngine):
    _convert_rows = staticmethod(build_table_from_pandas)

    def __init__(self, frame: Any) -> None:
        super().__init__(frame, list(find_index_levels(dask.dataframe.utils.make_meta(frame))))

    def _select_columns(self, labels: Sequence[str]) -> Any:
        """Select before anything else, so that Dask reads only these columns of its files."""
        names_by_label = dict(zip(self.header.labels, self.data.columns, strict=False))  # the index levels come last
        columns = [names_by_label[label] for label in labels if label in names_by_label]
        try:
            return self.data[columns].optimize()
        except ValueError:  # Dask's optimiser fails on a selection after categorize()
            return self.data.map_partitions(itemgetter(columns))

    def _read_first_rows(self, labels: Sequence[str], row_count: int) -> Any:
        return (
            self._select_columns(labels)
            .partitions[0]
            .map_partitions(lambda partition: partition.head(row_count))
            .compute()
        )

    def _make_empty_rows(self, labels: Sequence[str]) -> Any:
        empty_frame = dask.dataframe.utils.make_meta(self.data).copy()
        for name in empty_frame.select_dtypes("category"):
            if not self.data[name].cat.known:  # its levels are a placeholder
                empty_frame[name] = empty_frame[name].cat.set_categories([])
        return empty_frame

    def _reduce_partitions(self, labels: Sequence[str], task: Task) -> Any:
        run_task, merge_group = (
            dask.delayed(wrap_single_threaded(function, cloudpickle.dumps)) for function in (task, merge_results)
        )
        results = [run_task(partition, i, 0) for i, partition in enumerate(self._select_columns(labels).to_delayed())]
        while len(results) > 1:
            results = [merge_group(*results[i : i + _FAN_IN]) for i in range(0, len(results), _FAN_IN)]
        return results[0].compute()

    def _build_lazy_frame(self, labels: Sequence[str], task: Task, example: pl.DataFrame) -> Any:
        def append_columns(rows: Any, added_columns: pl.DataFrame) -> Any:
            return rows.assign(**{column.name: column.to_pandas().array for column in added_columns})

        def extend_partition(rows: Any, partition_info: Any = None) -> Any:
            return append_columns(rows, unwrap_result(task(rows, partition_info["number"], 0)))

        return self.data.map_partitions(
            extend_partition, meta=append_columns(dask.dataframe.utils.make_meta(self.data), example)
        )
