"""Do one step of a stream of work on a second thread. Few items are held, so memory stays flat.

It is for a unit that cannot be split, such as a compressed file, and for waits on a disk or a network.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def read_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Yield the items, while another thread makes the next."""
    with ThreadPoolExecutor(1) as background:
        # A name for the future would make a cycle with its error, and keep the reader's buffers.
        coming = [background.submit(next, items, None)]
        while (item := coming.pop().result()) is not None:
            coming.append(background.submit(next, items, None))
            yield item


def write_behind(write: Callable[[T], object], items: Iterable[T], held: int = 1) -> None:
    """Write items in order on another thread, while the caller makes `held` more."""
    with ThreadPoolExecutor(1) as background:
        writing: deque[Future[object]] = deque()
        for item in items:
            if len(writing) == held:
                writing.popleft().result()
            writing.append(background.submit(write, item))
        while writing:
            writing.popleft().result()
