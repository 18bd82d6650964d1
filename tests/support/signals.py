"""Runs Python code in the middle of a long call."""

import contextlib
import signal


@contextlib.contextmanager
def interrupting(handler, after=0.03):
    """Calls `handler()` once, from a signal handler, soon after the block has begun.

    The timer is the kernel's. Starting a thread would put this one to sleep, and on a busy machine
    it might not wake until after the signal.
    """
    before = signal.signal(signal.SIGALRM, lambda *_: handler())
    try:
        signal.setitimer(signal.ITIMER_REAL, after)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def press_ctrl_c():
    raise KeyboardInterrupt
