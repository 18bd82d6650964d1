"""Turns the signals of finished work into the results of Futures, on each event loop."""

from __future__ import annotations

import asyncio
import itertools
import weakref
from collections import deque
from collections.abc import Generator
from typing import Any

from devbuf._native import CompletionQueue, Cursor, Event, Stream

_keys = itertools.count()


class Transfer(asyncio.Future[int]):
    """A Future that has let go of its pageable memory by the time it is cancelled."""

    __slots__ = ("completion_queue", "key", "taken")
    key: int
    taken: int
    completion_queue: CompletionQueue

    def cancel(self, msg: Any = None) -> bool:
        if not self.done():
            self.completion_queue.cancel(self.key)
        return super().cancel(msg)


class Mailbox:
    """One loop's pending waits. Only the loop refers to it, so it goes when that closes."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.completion_queue = CompletionQueue()
        self.pending: dict[int, asyncio.Future[Any]] = {}
        self.finished: deque[tuple[int, BaseException | None, bool, object]] = deque()
        # Given the object itself, the loop keeps the descriptor open until it stops watching.
        loop.add_reader(self.completion_queue, self.receive)

    def receive(self) -> None:
        idle = not self.finished
        self.finished.extend(self.completion_queue.drain())
        if idle:
            self.deliver()

    def deliver(self) -> None:
        # A few for each turn of the loop, so that a burst of woken tasks does not hold up timers.
        for _ in range(min(len(self.finished), 1 + len(self.finished) // 16)):
            key, problem, device_fault, receipt = self.finished.popleft()
            future = self.pending.pop(key, None)
            if future is None or future.done():
                continue
            if not isinstance(future, Transfer):
                future.set_result((problem, receipt))
            elif problem is None:
                future.set_result(future.taken)
            else:
                future.set_exception(problem)
                self.completion_queue.acknowledge(receipt)
                if device_fault:
                    # Every later wait reports it too, so a dropped Future need not log it.
                    future.exception()
        if self.finished:
            self.loop.call_soon(self.deliver)


_mailboxes: weakref.WeakValueDictionary[int, Mailbox] = weakref.WeakValueDictionary()


def running_mailbox() -> Mailbox:
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        raise RuntimeError(
            "devbuf can be awaited only in a running asyncio loop; elsewhere use synchronize()"
        ) from None
    mailbox = _mailboxes.get(id(loop))
    if mailbox is None:
        mailbox = _mailboxes[id(loop)] = Mailbox(loop)
    return mailbox


def wait_for(target: Event | Stream) -> Generator[Any, None, None]:
    """What `await stream` and `await event` run."""
    mailbox = running_mailbox()
    key = next(_keys)
    if not mailbox.completion_queue.watch(key, target):
        future = mailbox.loop.create_future()
        mailbox.pending[key] = future
        problem, receipt = yield from future
        if problem is not None:
            # Only here is it sure to be raised. A cancelled wait leaves it with the stream.
            mailbox.completion_queue.acknowledge(receipt)
            raise problem


def start_transfer(cursor: Cursor, pieces: object, *, exact: bool) -> asyncio.Future[int]:
    mailbox = running_mailbox()
    future = Transfer(loop=mailbox.loop)
    future.completion_queue = mailbox.completion_queue
    future.key = next(_keys)
    future.taken, over = cursor.start(mailbox.completion_queue, future.key, pieces, exact)
    if over:
        future.set_result(future.taken)
    else:
        mailbox.pending[future.key] = future
    return future
