"""Runs Python code in the middle of a long call."""

import contextlib
import os
import signal
import threading


@contextlib.contextmanager
def interrupting(handler):
    """Calls `handler()` once, from a signal handler, soon after the block has begun."""
    before = signal.signal(signal.SIGUSR1, lambda *_: handler())
    timer = threading.Timer(0.03, os.kill, [os.getpid(), signal.SIGUSR1])
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)
