"""A thread for each client. Torch's own threads gain little on a minibatch's small operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def spread(jobs: int, most: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` that shares torch's allowance of threads among jobs, and keeps their order.

    It runs ``most`` jobs at a time. Each has one thread, unless there are threads for two each.
    Grad modes and the default device are a thread's own, so a job starts without the caller's.
    """
    allowed = torch.get_num_threads()
    workers = min(allowed, jobs, most)
    if workers <= 1:
        yield map
        return
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, allowed)
        torch.set_num_threads(1)
        pool = ThreadPoolExecutor(
            workers, "pyrofed", torch.set_num_threads, (max(1, allowed // jobs),)
        )
        stack.callback(pool.shutdown, cancel_futures=True)
        yield pool.map
