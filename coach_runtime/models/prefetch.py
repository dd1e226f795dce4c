"""Does work in threads ahead of its consumer."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from coach_runtime.models.devices import usable_cores

In = TypeVar("In")
Out = TypeVar("Out")


def prefetched(
    work: Callable[[In], Out], items: Iterable[In], ahead: int, threads: int | None = None
) -> Iterator[Out]:
    """Map `work` over the items in threads, at most `ahead` in front, so memory stays flat."""
    pending: deque[Future[Out]] = deque()
    with ThreadPoolExecutor(threads or min(usable_cores(), ahead)) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
