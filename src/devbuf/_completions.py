"""Turns the signals of finished work into the results of Futures, on each event loop."""

from __future__ import annotations

import asyncio
import itertools
import weakref
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from devbuf._native import CompletionQueue, Cursor, Event, Stream

if TYPE_CHECKING:
    from devbuf._native import _Pieces

_keys = itertools.count()


class Transfer(asyncio.Future[int]):
    """A Future that has let go of its pageable memory by the time it is cancelled."""

    __slots__ = ("cancelling", "completion_queue", "key", "taken")
    key: int
    taken: int
    cancelling: bool
    completion_queue: CompletionQueue

    def cancel(self, msg: Any = None) -> bool:
        if not self.done():
            # If Ctrl-C ends this method early, the transfer that it stopped must not seem whole.
            self.cancelling = True
            self.completion_queue.cancel(self.key)
        return super().cancel(msg)


class Mailbox:
    """One loop's pending waits. Only the loop refers to it, so it goes when that closes."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.completion_queue = CompletionQueue()
        self.pending: dict[int, asyncio.Future[Any]] = {}
        # Given the object itself, the loop keeps the descriptor open until it stops watching.
        loop.add_reader(self.completion_queue, self.deliver)

    def deliver(self) -> None:
        """Ctrl-C may end this anywhere, so each step can be repeated and drop() comes last.

        Until then the descriptor stays readable, and the loop calls again.
        """
        for key, problem, device_fault, receipt in self.completion_queue.peek():
            future = self.pending.get(key)
            if future is None or future.done():
                pass
            elif not isinstance(future, Transfer):
                future.set_result((problem, receipt))
            elif future.cancelling:
                future.cancel()
            elif problem is None:
                future.set_result(future.taken)
            else:
                future.set_exception(problem)
                self.completion_queue.acknowledge(receipt)
                if device_fault:
                    # Every later wait reports it too, so a dropped Future need not log it.
                    future.exception()
            self.pending.pop(key, None)
        self.completion_queue.drop()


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
            try:
                raise problem
            except Exception:
                # Only now is it sure to be raised, or to be the context of a KeyboardInterrupt. A
                # wait that is cancelled or interrupted sooner leaves it with the stream.
                mailbox.completion_queue.acknowledge(receipt)
                raise


def start_transfer(cursor: Cursor, pieces: _Pieces, *, exact: bool) -> asyncio.Future[int]:
    mailbox = running_mailbox()
    future = Transfer(loop=mailbox.loop)
    future.completion_queue = mailbox.completion_queue
    future.key = next(_keys)
    future.cancelling = False
    try:
        future.taken, over = cursor.start(mailbox.completion_queue, future.key, pieces, exact)
        if over:
            future.set_result(future.taken)
        else:
            mailbox.pending[future.key] = future
        return future
    except BaseException:
        # After Ctrl-C the caller has no Future, so it could not tell when its memory is free.
        future.cancel()
        raise
