"""Work on many files at once. Reading, hashing and decoding all let go of the interpreter."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
MOST_THREADS = 16
AHEAD_A_THREAD = 8  # bounds the results that wait in memory


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Future[Result]]:
    """A future for each item, in order. `result()` gives what `work` returned, or raises."""
    # A cluster's job may use only some of its node's cores.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(MOST_THREADS, cores or 1)
    started: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            started.append(pool.submit(work, item))
            if len(started) > AHEAD_A_THREAD * threads:
                yield started.popleft()
        yield from started
