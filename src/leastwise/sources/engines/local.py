"""The local engine: reads tables sequentially and maps their batches on a thread pool."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np
import polars as pl

from leastwise.sources.batch import BatchLocation, RawBatch
from leastwise.sources.engines.engine import Engine, Scans, T
from leastwise.sources.engines.versions import check_versions
from leastwise.sources.formats.spool import Spool
from leastwise.sources.formats.table import Table
from leastwise.sources.threads import close_after_job, get_cpu_count, map_in_threads, merge, progress_callback


class LocalEngine(Engine):
    tables: Sequence[Table]

    def __init__(self, tables: Sequence[Table], start: int = 0) -> None:
        self.tables, self.start = tables, start

    def map_reduce(self, scans: Scans, map_batch: Callable[[RawBatch], T]) -> T:
        merged: T = reduce(merge, self.map_batches(scans, map_batch))
        return merged

    def map_to_frame(self, scans: Scans, map_batch: Callable[[RawBatch], pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(self.map_batches(scans, map_batch), rechunk=False)

    def map_batches(self, scans: Scans, map_batch: Callable[[RawBatch], T]) -> Iterator[T]:
        """Yield the result of each batch, in order."""
        thread_count = max(scan.scan_options.threads for scan in scans if scan)
        expected_row_count = self.size

        def map_and_count(batch: RawBatch) -> tuple[int, T]:
            return len(batch.cells), map_batch(batch)

        processed_row_count, report_progress = 0, progress_callback.get()
        for row_count, result in map_in_threads(
            map_and_count, self._iterate_batches(scans), thread_count, max(1, get_cpu_count() // thread_count)
        ):
            processed_row_count += row_count
            report_progress(processed_row_count, expected_row_count)
            yield result
        check_versions(self.versions)  # before an output of these results is committed

    def in_fixed_order(self, scans: Scans) -> Engine:
        tables = list(self.tables)
        for i, (table, scan) in enumerate(zip(self.tables, scans, strict=True)):
            if scan and not table.keeps_order:
                tables[i] = Spool(table.iterate_frames(scan.scan_options))
                tables[i].header.owner = table.header.owner
        engine = LocalEngine(tables, self.start)
        engine.versions = self.versions
        return engine

    def _iterate_batches(self, scans: Scans) -> Iterator[RawBatch]:
        position = self.start
        for table_index, (table, scan) in enumerate(zip(self.tables, scans, strict=True)):
            if scan is None:
                continue
            table_start, rows_read = position - self.start, 0
            file_name = table.header.owner if len(self.tables) > 1 else None
            frames = (
                scan.cache.iterate_frames(table, scan.scan_options, scan.will_rescan)
                if scan.cache
                else table.iterate_frames(scan.scan_options)
            )
            for frame in close_after_job(frames):
                total_mask = np.isin(np.arange(rows_read, rows_read + len(frame)), scan.totals) if scan.totals else None
                rows_read += len(frame)
                if total_mask is not None and not scan.scan_options.aligned:
                    frame, total_mask = frame.filter(~total_mask), None
                yield RawBatch(frame, BatchLocation(position, table_index, table_start, file_name), total_mask)
                position += len(frame)
