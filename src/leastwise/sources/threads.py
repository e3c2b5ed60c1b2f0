"""Map over batches on threads, merge the results, and release what a job holds when it ends."""

import multiprocessing
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from itertools import chain, islice
from typing import Any

import numpy as np
import polars as pl
from threadpoolctl import get_cached_controller

from leastwise.errors import require

_THREAD_TIMEOUT_SECONDS = 2  # at exit, Python freezes the thread that is waited for
_POOL_TIMEOUT_SECONDS = 5
_IMPORT_PID = os.getpid()
_polars_pool_pid: int | None = None  # of the process that has Polars' threads, once they are known to have started

# Called after each batch with the rows done in this pass and the expected total.
progress_callback: ContextVar[Callable[[int, int | None], None]] = ContextVar(
    "progress", default=lambda done, total: None
)


def merge(a: Any, b: Any) -> Any:
    """Merge the results of adjacent batches: tuples by field, dicts by key, others by `merge` or `+`."""
    if a is None or b is None:
        return b if a is None else a
    if hasattr(a, "merge"):
        return a.merge(b)
    if isinstance(a, tuple):
        merged = map(merge, a, b, strict=True)
        return a._make(merged) if hasattr(a, "_make") else tuple(merged)
    if isinstance(a, dict):
        return a | {key: merge(a.get(key), value) for key, value in b.items()}
    return a + b


def get_cpu_count() -> int:
    """Return the number of usable CPUs. Polars sizes its pool by the container's quota, which Python ignores."""
    global _polars_pool_pid
    _polars_pool_pid = _polars_pool_pid or os.getpid()  # asking for its size starts the pool
    return min(pl.thread_pool_size(), os.process_cpu_count() or 1)


def check_polars_pool() -> None:
    """Raise if this process was forked after Polars started its threads: a query would deadlock."""
    global _polars_pool_pid
    if _polars_pool_pid is None:
        if os.getpid() == _IMPORT_PID and multiprocessing.parent_process() is None:
            return
        # The parent may have used Polars directly, which only a query reveals.
        probe = threading.Thread(target=pl.LazyFrame({"x": [0]}).select(pl.col("x") + 1).collect, daemon=True)
        probe.start()
        probe.join(_POOL_TIMEOUT_SECONDS)
        _polars_pool_pid = None if probe.is_alive() else os.getpid()
    require(
        _polars_pool_pid == os.getpid(),
        "This process was forked after its parent used leastwise or Polars, whose threads do not survive a fork. "
        'Start processes with multiprocessing.get_context("spawn") or "forkserver", or use threads.',
    )


class _ActiveJobs(threading.local):
    def __init__(self) -> None:
        self.resources: list[ExitStack] = []  # of each job on this thread, the outermost first


_active_jobs = _ActiveJobs()


@contextmanager
def collect_resources() -> Iterator[ExitStack]:
    """Run the callbacks of `release_after_job` on exit. A traceback can delay garbage collection indefinitely."""
    with ExitStack() as resources:
        _active_jobs.resources.append(resources)
        try:
            yield resources
        finally:
            _active_jobs.resources.pop()


def release_after_job(release: Callable[[], object], is_outermost: bool = False) -> None:
    if _active_jobs.resources:
        _active_jobs.resources[0 if is_outermost else -1].callback(release)


def close_after_job[I: Iterable[Any]](items: I) -> I:
    """Return `items`. If it is a generator, it is closed when the job ends."""
    if isinstance(items, Generator):
        release_after_job(items.close)
    return items


def map_in_threads[A, T](
    map_item: Callable[[A], T], items: Iterable[A], thread_count: int, blas_threads: int = 1
) -> Iterator[T]:
    """Yield `map_item(item)` in order, with a bounded number of items in flight."""
    return close_after_job(_map_in_order(map_item, close_after_job(items), thread_count, blas_threads))


def _map_in_order[A, T](
    map_item: Callable[[A], T], items: Iterable[A], thread_count: int, blas_threads: int
) -> Iterator[T]:
    remaining = iter(items)
    first_items = list(islice(remaining, 2))
    if len(first_items) < 2 or thread_count == 1:
        yield from map(map_item, chain(first_items, remaining))
        return
    remaining = chain(iter(first_items), remaining)
    del first_items
    # Once a block this large has been freed, glibc keeps freed memory for reuse instead of faulting in new pages.
    np.empty(31 << 20, np.uint8)
    with limit_blas_threads(blas_threads):
        pool = ThreadPoolExecutor(thread_count)
        futures: deque[Future[T]] = deque()
        try:
            for item in remaining:
                futures.append(pool.submit(map_item, item))
                if len(futures) > thread_count:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


class _BlasLimit:
    """BLAS has one thread count per process, so the minimum of the concurrent limits applies.

    threadpoolctl restores a limit only in the thread that set it, so a dedicated thread holds the limit.
    """

    def __init__(self) -> None:
        self._reset_state()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._reset_state)  # another thread may hold the lock at that moment

    def _reset_state(self) -> None:
        self.lock = threading.Lock()
        self.limits: list[int] = []
        self.active_limit = ExitStack()

    @contextmanager
    def __call__(self, thread_count: int) -> Iterator[None]:
        try:
            self._update_limits(self.limits.append, thread_count)
            yield
        finally:
            self._update_limits(self.limits.remove, thread_count)

    def _update_limits(self, update: Callable[[int], None], thread_count: int) -> None:
        with self.lock:
            previous = min(self.limits, default=None)
            update(thread_count)
            if (current := min(self.limits, default=None)) != previous:
                self.active_limit.close()
                if current:
                    self.active_limit.enter_context(_hold_blas_limit(current))


@contextmanager
def _hold_blas_limit(thread_count: int) -> Iterator[None]:
    libraries = get_cached_controller().select(user_api="blas")
    limits = {
        library["filepath"]: min(thread_count, library["num_threads"] or thread_count) for library in libraries.info()
    }
    is_set = threading.Event()
    is_released = threading.Event()

    def hold_limit() -> None:
        with libraries.limit(limits=limits):
            is_set.set()
            is_released.wait()

    holder = threading.Thread(target=hold_limit, daemon=True)
    try:
        holder.start()
        is_set.wait(_THREAD_TIMEOUT_SECONDS)
        yield
    finally:
        is_released.set()
        holder.join(_THREAD_TIMEOUT_SECONDS)


def limit_blas_to_quota() -> AbstractContextManager[None]:
    """BLAS starts a thread for each CPU of the host, whatever the container's quota."""
    return limit_blas_threads(get_cpu_count()) if get_cpu_count() < (os.process_cpu_count() or 1) else nullcontext()


limit_blas_threads = _BlasLimit()
