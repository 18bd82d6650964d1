"""Passes descriptors of shared memory to this user's other processes, over an abstract Unix socket.

A process makes *offers*, each under a random secret, and one thread serves them all. A client
connects and sends a secret. The answer is one byte, then on success the offer's details, and the
descriptor. A *token* is the text that names the socket and the secret.
"""

from __future__ import annotations

import array
import contextlib
import errno
import os
import re
import select
import socket
import struct
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from devbuf._native import SharedMemory

TOKEN = re.compile(r"(devbuf1-[0-9a-f]{24})-([0-9a-f]{32})")
GRANTED, UNKNOWN = b"+", b"-"
PATIENCE = 10.0  # seconds that a client waits for a process that is stopped, or keeps the GIL
MOST_SILENT = 128  # clients that have yet to send their secret; the oldest are dropped


class Offer(NamedTuple):
    memory: SharedMemory
    details: bytes
    listed_in: set[bytes]  # the secrets of its allocation's offers
    sender: threading.Thread | None = None  # that made it, if it is a handle


# Each step on it is atomic, so it needs no lock. That lets a finalizer withdraw an offer.
offers: dict[bytes, Offer] = {}
# The secrets that are being answered. The client may have its descriptor before the answer ends.
_answering: set[bytes] = set()


def handles() -> dict[bytes, Offer]:
    """The offers that are withdrawn when they have been taken, and keep the memory until then."""
    return {secret: it for secret, it in offers.copy().items() if it.sender}


def unclaimed() -> dict[bytes, Offer]:
    """The handles that no client has asked for."""
    # A handle is withdrawn before it leaves _answering, so these are tested in this order.
    return {s: it for s, it in handles().items() if s not in _answering and s in offers}


def withdraw(secret: bytes) -> None:
    if (gone := offers.pop(secret, None)) is not None:
        gone.listed_in.discard(secret)


def user_of(peer: socket.socket) -> int:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[1])


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class Listener:
    """Its thread never blocks on a client, so one that stalls holds up no other."""

    def __init__(self) -> None:
        self.name = f"devbuf1-{os.urandom(12).hex()}"
        self.silent: dict[int, socket.socket] = {}
        self.poller = select.poll()  # unlike epoll, it is not shared with a forked child
        with contextlib.ExitStack() as on_failure:
            self.socket = on_failure.enter_context(new_socket())
            self.socket.bind(f"\0{self.name}")
            self.socket.listen(socket.SOMAXCONN)
            self.socket.setblocking(False)
            self.poller.register(self.socket, select.POLLIN)
            threading.Thread(target=self.serve, name="devbuf-sharing", daemon=True).start()
            on_failure.pop_all()

    def serve(self) -> None:
        while True:
            for number, _ in self.poller.poll():
                try:
                    self.accept() if number == self.socket.fileno() else self.answer(number)
                except BlockingIOError:
                    pass
                except (OSError, MemoryError):
                    time.sleep(0.001)  # such as no descriptor to accept with; it may pass

    def accept(self) -> None:
        client, _ = self.socket.accept()
        if user_of(client) != os.geteuid():
            return client.close()
        self.silent[client.fileno()] = client
        client.setblocking(False)
        self.poller.register(client, select.POLLIN)
        if len(self.silent) > MOST_SILENT:
            self.take(next(iter(self.silent))).close()

    def take(self, number: int) -> socket.socket:
        self.poller.unregister(number)
        return self.silent.pop(number)

    def answer(self, number: int) -> None:
        if number not in self.silent:
            return
        with self.take(number) as client, contextlib.suppress(ConnectionError):
            secret = client.recv(64)
            if (found := offers.get(secret)) is None:
                client.send(UNKNOWN, socket.MSG_NOSIGNAL)
                return
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", found.memory.descriptor)
            try:
                _answering.add(secret)
                client.sendmsg([GRANTED + found.details], [rights], socket.MSG_NOSIGNAL)
            finally:
                # Not before the send, since a worker that is ending exits once its offers are gone.
                if found.sender:
                    withdraw(secret)
                _answering.discard(secret)


# There is one, unless a signal handler made an offer while the first was starting.
_listeners: list[Listener] = []
_starting = threading.RLock()


def offer(made: Offer) -> str:
    """Returns its token."""
    with _starting:
        if not _listeners:
            _listeners.append(Listener())
    secret = os.urandom(16)
    made.listed_in.add(secret)
    offers[secret] = made
    return f"{_listeners[0].name}-{secret.hex()}"


def parse(token: str) -> tuple[str, bytes]:
    """Gives the socket's name and the secret."""
    if not (match := TOKEN.fullmatch(token.strip())):
        raise ValueError("the token is damaged, or is not one that Buffer.share() returned")
    return match[1], bytes.fromhex(match[2])


def _ask(name: str, secret: bytes, seconds: float) -> tuple[bytes, list[int]]:
    with new_socket() as server:
        server.settimeout(seconds)
        server.connect(f"\0{name}")
        # This comes first, so that a stranger who has taken the name never sees the secret.
        if user_of(server) != os.geteuid():
            raise PermissionError(errno.EACCES, "the shared memory is another user's")
        server.send(secret, socket.MSG_NOSIGNAL)
        answer, rights, _, _ = server.recvmsg(256, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
    return answer, [number for _, _, data in rights for number in array.array("i", data)]


def _ask_patiently(name: str, secret: bytes) -> tuple[bytes, list[int]]:
    deadline = time.monotonic() + PATIENCE
    while (left := deadline - time.monotonic()) > 0:
        try:
            answer, descriptors = _ask(name, secret, left)
            if answer:
                return answer, descriptors
        except ConnectionRefusedError:
            raise ValueError(
                "the process that shared this memory has ended, or is on another machine or in "
                "another network namespace; receive what a child has sent before you join it"
            ) from None
        except (ConnectionError, BlockingIOError, socket.timeout):
            pass  # it is crowded or has just died, and the next try tells which
        time.sleep(0.001)
    raise TimeoutError(
        errno.ETIMEDOUT, f"the process that shared this memory gave no answer in {PATIENCE:g} s"
    )


@contextlib.contextmanager
def fetch(token: str, why_unknown: str) -> Iterator[tuple[int, bytes]]:
    """Lends the offer's descriptor, and gives its details."""
    answer, descriptors = _ask_patiently(*parse(token))
    try:
        if not answer.startswith(GRANTED):
            raise ValueError(why_unknown)
        if not descriptors:
            raise OSError(errno.EMFILE, "no descriptor is left for shared memory; raise ulimit -n")
        yield descriptors[0], answer[1:]
    finally:
        for each in descriptors:
            os.close(each)


def _after_fork() -> None:
    """The offers stay the parent's, and must end when it does."""
    global _starting
    for listener in _listeners:
        for each in [listener.socket, *listener.silent.values()]:
            each.close()
    _listeners.clear()
    _starting = threading.RLock()
    offers.clear()
    _answering.clear()


os.register_at_fork(after_in_child=_after_fork)
