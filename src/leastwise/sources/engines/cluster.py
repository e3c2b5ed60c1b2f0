"""Base of the Dask and Spark engines: each partition is a local table, parsed with the whole frame's schema."""

import os
import pickle
import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from leastwise.errors import LeastwiseError
from leastwise.sources.batch import PARTITION_STRIDE, RawBatch
from leastwise.sources.engines.engine import Engine, Scan, Scans, T
from leastwise.sources.engines.local import LocalEngine
from leastwise.sources.formats.table import FrameTable, ScanOptions, TableHead, TableMetadata
from leastwise.sources.names import Header, deduplicate_names
from leastwise.sources.threads import limit_blas_threads, merge

Task = Callable[[Any, int, int], Any]  # arguments: rows, partition index, row offset in the partition
_Job = Callable[[LocalEngine, Scans], Any]


class ClusterEngine(Engine, TableMetadata):
    """An engine that is also the only element of its `tables`."""

    size = None

    keeps_order = False
    context_column_count = 0  # each additional column requires another read

    def __init__(self, frame: Any, index: Sequence[str] = ()) -> None:
        self.data, self.header, self.tables = frame, Header([*frame.columns, *index], index=index), [self]

    @abstractmethod
    def _read_first_rows(self, labels: Sequence[str], row_count: int) -> Any:
        """Return at most `row_count` first rows, in the container type that a task receives."""

    @abstractmethod
    def _make_empty_rows(self, labels: Sequence[str]) -> Any:
        """Return an empty container of the type that a task receives, with at least the columns `labels`."""

    @staticmethod
    @abstractmethod
    def _convert_rows(rows: Any, /) -> FrameTable: ...

    @abstractmethod
    def _reduce_partitions(self, labels: Sequence[str], task: Task) -> Any:
        """Run `task` on the columns `labels` of every partition, and combine the results with `merge_results`."""

    @abstractmethod
    def _build_lazy_frame(self, labels: Sequence[str], task: Task, example: pl.DataFrame) -> Any:
        """Return the engine's lazy frame of the input's columns and those that `task` computes from `labels`."""

    def read_head(self, scan_options: ScanOptions) -> TableHead:
        return TableHead(
            self._convert_rows(self._read_first_rows(scan_options.labels, scan_options.batch_size)).frame,
            is_complete=False,
        )

    def map_reduce(self, scans: Scans, map_batch: Callable[[RawBatch], T]) -> T:
        (scan,) = filter(None, scans)
        task = self._make_task(scan, lambda engine, scans: engine.map_reduce(scans, map_batch))
        result = self._reduce_partitions(scan.scan_options.labels, task)
        merged: T = unwrap_result(
            task(self._make_empty_rows(scan.scan_options.labels), 0, 0) if result is None else result
        )
        return merged

    def map_to_frame(self, scans: Scans, map_batch: Callable[[RawBatch], pl.DataFrame]) -> Any:
        (scan,) = filter(None, scans)
        input_labels = [label for label in self.header.labels if label not in self.header.index]

        def compute_added_columns(engine: LocalEngine, scans: Scans) -> pl.DataFrame:
            frame = engine.map_to_frame(scans, map_batch)
            frame.columns = deduplicate_names([*input_labels, *frame.columns])[len(input_labels) :]
            return frame

        task = self._make_task(scan, compute_added_columns)
        return self._build_lazy_frame(
            scan.scan_options.labels, task, unwrap_result(task(self._make_empty_rows(scan.scan_options.labels), 0, 0))
        )

    def _make_task(self, scan: Scan, job: _Job) -> Task:
        return partial(_run_on_worker, job, self._convert_rows, Scan(replace(scan.scan_options, threads=1)))


def _run_on_worker(
    job: _Job, make_table: Callable[[Any], FrameTable], scan: Scan, rows: Any, partition: int, offset: int
) -> Any:
    try:
        with limit_blas_threads(1):
            return job(LocalEngine([make_table(rows)], start=(partition + 1) * PARTITION_STRIDE + offset), [scan])
    except LeastwiseError as error:
        return error  # as a value, so that the engine neither retries nor wraps it


def merge_results(*results: Any) -> Any:
    """Merge `results`, or return the first LeastwiseError among them or raised by the merge."""
    merged = None
    try:
        for result in results:
            merged = merge(merged, unwrap_result(result))
    except LeastwiseError as error:
        return error
    return merged


def unwrap_result(result: Any) -> Any:
    if isinstance(result, LeastwiseError):
        raise result
    return result


def wrap_single_threaded(function: Callable[..., Any], dumps: Callable[[Any], bytes]) -> Callable[..., Any]:
    """Wrap a worker's function so that Polars, whose thread pool is sized on import, starts with one thread."""
    pickled = dumps(function)

    def run_function(*args: Any, **kwargs: Any) -> Any:
        if "polars" not in sys.modules:
            os.environ.setdefault("POLARS_MAX_THREADS", "1")
        return pickle.loads(pickled)(*args, **kwargs)

    return run_function
