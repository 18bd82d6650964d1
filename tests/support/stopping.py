"""Stops a load or a save just before each of its calls to the system in turn."""

import contextlib
import itertools
import sys

FILE_CALLS = {"open", "tobytes", "copy_batch", "copy_from", "flush"}


@contextlib.contextmanager
def stopped_at(step, meanwhile):
    """Calls `meanwhile` at that step of this thread. Gives a list that then has its result."""
    steps, results = itertools.count(), []

    def watch(frame, event, call):
        if event != "c_call":
            return
        of_system = getattr(call, "__module__", None) in ("posix", "fcntl")
        of_system = of_system and call.__name__ not in ("fspath", "_path_normpath")
        if (of_system or call.__name__ in FILE_CALLS) and next(steps) == step:
            results.append(meanwhile())

    sys.setprofile(watch)
    try:
        yield results
    finally:
        sys.setprofile(None)
