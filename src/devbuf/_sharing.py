"""The two ways to hand over shareable memory: tokens, and handles that multiprocessing carries.

It is imported when a process first has such memory.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from devbuf import _handover, _lingering
from devbuf._native import (
    Array,
    Buffer,
    SharedMemory,
    _arguments_to_send,
    _buffer_over_all,
    _map_shared,
    _shared_array,
    _shared_buffer,
)

PART = struct.Struct("=QQ?")  # a token's offset, size and read-only flag


class Allocation:
    """The offers that were made of some memory. Every Buffer and Array over it refers to this."""

    tokens: set[bytes] = set()  # noqa: RUF012 (__del__ finds this one if __init__ has failed)

    def __init__(self, memory: SharedMemory) -> None:
        self.memory = memory
        self.tokens = set()
        self.handles: set[bytes] = set()

    def share(self, before: str | None, part: tuple[int, int, bool]) -> str:
        """Returns `before` if that token is still offered, and otherwise a new one."""
        if before is not None and _handover.parse(before)[1] in _handover.offers:
            return before
        details = PART.pack(*part) + self.memory.facts
        return _handover.offer(_handover.Offer(self.memory, details, self.tokens))

    def __reduce__(self) -> tuple[Callable[[str], Buffer], tuple[str]]:
        """Makes a handle. A pickler does that once, however many views of the memory it meets."""
        made = _handover.Offer(
            self.memory, self.memory.facts, self.handles, threading.current_thread()
        )
        return receive, (_handover.offer(made),)

    def revoke(self, token: str) -> None:
        _handover.withdraw(_handover.parse(token)[1])

    def revoke_all(self) -> None:
        for secret in self.tokens | self.handles:
            _handover.withdraw(secret)

    # The function is bound here because the module may be gone by then, at exit.
    def __del__(self, withdraw: Callable[[bytes], None] = _handover.withdraw) -> None:
        """Handles outlive it, so that a worker can return a Buffer and forget it."""
        while self.tokens:
            withdraw(self.tokens.pop())


def attach(token: str) -> Buffer:
    why_unknown = "the token is wrong, or the Buffer that it was for has been closed or dropped"
    with _handover.fetch(token, why_unknown) as (descriptor, details):
        whole = _map_shared(descriptor, details[PART.size :])
    offset, nbytes, readonly = PART.unpack_from(details)
    return _shared_buffer(whole, offset, nbytes, readonly, True)


def receive(token: str) -> Buffer:
    why_unknown = "the sender has closed this Buffer, or the message was received before"
    with _handover.fetch(token, why_unknown) as (descriptor, facts):
        return _map_shared(descriptor, facts)


def unreceived() -> list[Buffer]:
    """Each has an Allocation of its own, so closing it revokes no token and no later handle."""
    found: dict[bytes, tuple[Buffer, Allocation]] = {}
    for secret, handle in _handover.unclaimed().items():
        if (facts := handle.memory.facts) not in found:
            found[facts] = _buffer_over_all(handle.memory)
        found[facts][1].handles.add(secret)
    return [buffer for buffer, _ in found.values()]


def _reducer(rebuild: Callable[..., object]) -> Callable[[Any], tuple[Any, ...]]:
    def reduce(memory: Buffer | Array) -> tuple[Any, ...]:
        arguments = _arguments_to_send(memory)
        # A reducer is not told the protocol, and the form for 4 suits every one.
        return memory.__reduce_ex__(4) if arguments is None else (rebuild, arguments)

    return reduce


ForkingPickler.register(Buffer, _reducer(_shared_buffer))
ForkingPickler.register(Array, _reducer(_shared_array))
_lingering.install()
