"""Stops a load or a save just before each of its calls to the system in turn."""

import contextlib
import itertools
import sys

FILE_CALLS = {"open", "tobytes", "copy_batch", "copy_from", "flush"}
NOT_SYSTEM_CALLS = {"fspath", "_path_normpath", "_path_splitroot_ex"}
# A kill before one of these leaves the same files as a kill after it.
CHANGE_NO_FILE = {"stat", "lstat", "fstat", "listdir", "readlink", "getxattr", "close", "tobytes"}


@contextlib.contextmanager
def stopped_at(step, meanwhile, skipped=()):
    """Calls `meanwhile` at that step of this thread. Gives a list that then has its result."""
    steps, results = itertools.count(), []

    def watch(frame, event, call):
        if event != "c_call" or call.__name__ in NOT_SYSTEM_CALLS or call.__name__ in skipped:
            return
        of_system = getattr(call, "__module__", None) in ("posix", "fcntl")
        if (of_system or call.__name__ in FILE_CALLS) and next(steps) == step:
            results.append(meanwhile())

    sys.setprofile(watch)
    try:
        yield results
    finally:
        sys.setprofile(None)
