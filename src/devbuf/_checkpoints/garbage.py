"""Keeps the garbage collector out of loops that make a few containers for each tensor."""

import contextlib
import gc
import os
from collections.abc import Iterator

_disabling: set[object] = set()  # the open blocks that have turned the collector off


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """So many new containers would set off a full collection, which takes 90 ms once PyTorch is
    imported."""
    if not gc.isenabled():  # if another thread's block turned it off, that will turn it on
        yield
        return
    block = object()
    try:
        _disabling.add(block)
        gc.disable()
        yield
    finally:
        gc.enable()
        _disabling.discard(block)


def _end_blocks() -> None:
    """A forked child lacks the threads that would end theirs."""
    if _disabling:
        _disabling.clear()
        gc.enable()


os.register_at_fork(after_in_child=_end_blocks)
