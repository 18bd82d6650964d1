"""Finishes a multiprocessing child's queued writes to files, and prints its unreported failures.

A forked child ends by os._exit, so devbuf's atexit handler never runs there. This is imported only
once the program itself has imported multiprocessing.
"""

from __future__ import annotations

import multiprocessing.util
import threading

from devbuf._native import _finish_file_writes


def _other_threads() -> list[threading.Thread]:
    """Those that the child waits for before it ends."""
    mine = threading.current_thread()
    return [
        it for it in threading.enumerate() if it is not mine and not it.daemon and it.is_alive()
    ]


def _finish_last() -> None:
    while others := _other_threads():
        others[0].join()
    _finish_file_writes()


def _finish() -> None:
    if not _other_threads():
        _finish_file_writes()
    else:
        # They may queue more, and some are told to end only after the finalizers have returned.
        threading.Thread(target=_finish_last, name="devbuf exit", daemon=False).start()


def _watch_child(_: object = None) -> None:
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _finish, exitpriority=-1000)


_watch_child()
# A child starts by clearing the finalizers.
multiprocessing.util.register_after_fork(_watch_child, _watch_child)
