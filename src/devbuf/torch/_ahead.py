"""Keeps a Mover busy ahead of a consumer, within a bound on memory."""

from __future__ import annotations

import collections
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from devbuf._checkpoints.held_file import HeldFile
from devbuf.torch._mover import Mover

Item = TypeVar("Item")
Result = TypeVar("Result")


def ahead(
    items: Iterable[tuple[Item, int]],
    start: Callable[[Item, Mover], Result],
    most_bytes: int,
    files: Iterable[HeldFile] = (),
) -> Generator[Result, None, None]:
    """Yields `start(item, mover)` for each item, once all that it gave to the mover has landed.

    Each item comes with the bytes that starting it allocates. Those that have been started, and
    that the consumer has not finished with, take at most `most_bytes`, or are a single item.
    """
    results: collections.deque[Result] = collections.deque()
    marks: collections.deque[tuple[int, int]] = collections.deque()  # mover.added, and the bytes
    started_bytes = 0
    # While one third is in flight and one is being consumed, the last can be allocated.
    with Mover(files, batch_bytes=most_bytes // 3) as mover:
        for item, size in items:
            while marks and started_bytes + size > most_bytes:
                count, freed = marks.popleft()
                mover.wait(count)
                yield results.popleft()
                started_bytes -= freed
            results.append(start(item, mover))
            del item
            marks.append((mover.added, size))
            started_bytes += size
        for count, _ in marks:
            mover.wait(count)
            yield results.popleft()
