"""Keeps a multiprocessing child that is ending alive, until its handles have been received.

A handle ends with its sender, and a Pool waits for ever for a result that cannot be unpickled. So a
child is patient, unless it can tell that nobody is going to read what it sent.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import multiprocessing.queues
import multiprocessing.util
import re
import time
from pathlib import Path

from devbuf import _handover

PATIENCE = 30.0  # seconds for which a child stays while none of its handles is taken
GRACE = 1.0  # the same, once nobody is expected to take one
NAME = "devbuf-ending"  # of a child that is staying, as its siblings and top see it
# The kernel's functions in which a thread waits for a child, a lock or a descriptor.
BLOCKED = re.compile(r"do_wait|_*futex|do_sys_poll|poll_schedule_timeout")


def _could_receive(process: Path) -> bool:
    command = (process / "cmdline").read_bytes()  # which is empty once it has ended
    ending = not command or (process / "comm").read_bytes().strip() == NAME.encode()
    return not ending and b"multiprocessing.resource_tracker" not in command


def _is_only_joining(parent: int | None) -> bool:
    """Whether the parent waits for a child to end, and has no thread or child that is at work.

    A join alone proves nothing, since the receiver may be a sibling or another thread.
    """
    try:
        threads = list(Path(f"/proc/{parent}/task").iterdir())
        return (
            Path(f"/proc/{parent}/wchan").read_text() == "do_wait"
            and all(BLOCKED.match((it / "wchan").read_text()) for it in threads)
            and not any(
                _could_receive(Path("/proc", child))
                for it in threads
                for child in (it / "children").read_text().split()
            )
        )
    except OSError:
        return False  # one of them has just ended, or the kernel does not tell


@functools.cache
def _abandoned_feeders() -> set[object]:
    """The threads that pickle for Queues on which cancel_join_thread() was called.

    That call says that the messages may be lost, and a DataLoader's worker makes it when the loader
    is dropped. multiprocessing keeps no list of its Queues, so the garbage collector finds them.
    """
    gc.unfreeze()
    queues = [it for it in gc.get_objects() if issubclass(type(it), multiprocessing.queues.Queue)]
    return {it._thread for it in queues if getattr(it, "_joincancelled", False)}


def _linger() -> None:
    parent, left = multiprocessing.parent_process(), _handover.handles()
    if parent is None or not left:
        return
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(NAME)
    # These count only our own pauses. A receiver can get nothing while this process is stopped or
    # starved, and meanwhile it looks like a thread that only waits.
    since_taken = since_free = 0.0
    while left and since_taken < PATIENCE:
        if not _is_only_joining(parent.pid):
            since_free = 0.0
        if since_taken > GRACE and (
            since_free > GRACE
            or not parent.is_alive()
            or all(it.sender in _abandoned_feeders() for it in left.values())
        ):
            return
        time.sleep(pause := 0.002 if since_taken < GRACE else 0.02)
        before, left = left, _handover.handles()
        since_taken = 0.0 if before.keys() - left.keys() else since_taken + pause
        since_free += pause


def _add_finalizer(_: object = None) -> None:
    # It comes after a Queue's own finalizer, of -5, has sent what was left.
    multiprocessing.util.Finalize(None, _linger, exitpriority=-10)


def install() -> None:
    """Makes this process linger, and each child that it forks.

    A child starts by clearing its finalizers, and lists them before it runs them. Its first handle
    can come later than that, from a Queue's thread, so the finalizer cannot wait for one.
    """
    _add_finalizer()
    multiprocessing.util.register_after_fork(_linger, _add_finalizer)
