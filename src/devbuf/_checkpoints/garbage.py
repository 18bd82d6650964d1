"""Keeps the garbage collector out of loops that make a few containers for each tensor."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """So many new containers would set off a full collection, which takes 90 ms once PyTorch is
    imported."""
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()
