"""Working on several frames at once, with the results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

Item = TypeVar("Item")
Output = TypeVar("Output")


def overlapped(
    work: Callable[[Item], Output], items: Iterable[Item], threads: int, most_pending: int
) -> Generator[Output, None, None]:
    """`map(work, items)` on other threads, taking up to `most_pending` items ahead.

    If `items` raises, the results of the items before that still come first.
    """
    pending: deque[Future[Output]] = deque()
    source = iter(items)
    with ThreadPoolExecutor(threads) as pool:
        while True:
            try:
                item = next(source)
            except StopIteration:
                break
            except BaseException:
                with suppress(Exception):  # the same cause may have ended their work
                    yield from (future.result() for future in pending)
                raise
            pending.append(pool.submit(work, item))
            if len(pending) >= most_pending:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
