"""A dataset over a matrix and a vector of any Array API library, read on their own device."""

from collections.abc import Callable, Sequence
from functools import reduce

from leastwise.numerics.devices import is_on_host
from leastwise.sources.batch import Arrays, Batch, BatchLocation, ReadRequest
from leastwise.sources.dataset import Dataset, T
from leastwise.sources.names import Header
from leastwise.sources.threads import get_cpu_count, map_in_threads, merge


class ArrayDataset(Dataset):
    """Supports one model: the target on every column of X, in order."""

    def __init__(self, names: Sequence[str], arrays: Arrays) -> None:
        self.header = Header(names)
        self.arrays = arrays
        self.row_count: int = arrays.features.shape[0]
        self.is_on_host = is_on_host(arrays.features)

    def map_reduce(self, request: ReadRequest, map_batch: Callable[[Batch], T]) -> T:
        features, target, weights = self.arrays
        batch_cells, thread_count = (1 << 22, get_cpu_count()) if is_on_host(features) else (1 << 27, 1)
        batch_rows = max(batch_cells // features.shape[1], 1 << 13)

        def slice_batch(start: int) -> Batch:
            row_slice = slice(start, min(start + batch_rows, self.row_count))
            arrays = Arrays(features[row_slice, :], target[row_slice], None if weights is None else weights[row_slice])
            return Batch({}, row_slice.stop - start, BatchLocation(start), arrays=arrays)

        merged: T = reduce(
            merge, map_in_threads(map_batch, map(slice_batch, range(0, self.row_count, batch_rows)), thread_count)
        )
        return merged
