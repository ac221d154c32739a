"""Working on several samples at once, within the number of threads that the user allows."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeVar

from threadpoolctl import threadpool_limits

from hssvd_onnx.system.memory import release

T = TypeVar("T")
U = TypeVar("U")
CORES = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 16)
_limit = ContextVar[int | None]("threads", default=None)


@contextmanager
def limit_threads(count: int | None) -> Iterator[None]:
    """Keep `parallel` and the numerical libraries to this many threads. `None` leaves them as they are."""
    token = _limit.set(count or _limit.get())
    try:
        with threadpool_limits(count):
            yield
    finally:
        _limit.reset(token)


def thread_limit() -> int | None:
    return _limit.get()


def thread_count() -> int:
    return thread_limit() or CORES


class Mapper(Protocol):
    """`map`, or `parallel`."""

    def __call__(self, work: Callable[[T], U], items: Iterable[T], /) -> Iterator[U]: ...


def parallel(work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map` on every allowed core, in order, holding only a few results at a time."""
    threads = thread_count()
    if threads == 1:  # the caller works on each result while the pool would be working on the next
        for item in items:
            yield work(item)
            release()
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[U]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
                release()
        while pending:
            yield pending.popleft().result()
