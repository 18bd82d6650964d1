"""Kills one side of a hand-over at each of its steps in turn, and checks the other side.

    python -m support.killing DEVICE KIND VICTIM STRIDE

It prints how many times the receiver got the memory, and how many times it got an error.
"""

import collections
import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import threading

import devbuf._lingering
import devbuf._sharing
from support import eventually, noise
from support.sharing import shared, traces

DATA = noise(4096)
devbuf._lingering.PATIENCE = 0


def die_at(step):
    """A step is a line of devbuf's, on any thread."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("devbuf."):
            return None
        if event == "line" and next(lines) == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    threading.settrace(trace)
    sys.settrace(trace)


@contextlib.contextmanager
def leaving_no_trace(device, kind):
    shared(DATA, device, kind).close()
    devbuf.Device(device).trim()
    before = traces()
    yield
    assert eventually(lambda: devbuf.Device(device).trim() or traces() == before)


def send(pipe, other_end, device, kind, step):
    other_end.close()
    with leaving_no_trace(device, kind), shared(DATA, device, kind) as buffer:
        die_at(step)
        with contextlib.suppress(EOFError, ConnectionError):
            pipe.send(buffer)
            pipe.recv()
        sys.settrace(None)
        assert buffer.tobytes() == DATA


def receive(pipe, other_end, device, kind, step):
    """Its exit status is 0 for the memory and 3 for an error."""
    other_end.close()
    with leaving_no_trace(device, kind):
        die_at(step)
        try:
            buffer = pipe.recv()
        except (EOFError, ValueError) as error:
            assert isinstance(error, EOFError) or "has ended" in str(error), error
            buffer = None
        sys.settrace(None)
        pipe.close()
        if buffer is not None:
            assert buffer.tobytes() == DATA
            buffer.close()
    sys.exit(3 if buffer is None else 0)


def main(device, kind, victim, stride):
    context, outcomes = multiprocessing.get_context("fork"), collections.Counter()
    for step in itertools.count(0, int(stride)):
        ends = context.Pipe()
        sides = {
            it.__name__: context.Process(
                target=it, args=(*pipes, device, kind, step if it.__name__ == victim else -1)
            )
            for it, pipes in [(send, ends), (receive, ends[::-1])]
        }
        for side in sides.values():
            side.start()
        for end in ends:
            end.close()
        for name, side in sides.items():
            side.join()
            assert side.exitcode in (0, 3, -9 if name == victim else 0), (step, name, side.exitcode)
        outcomes[sides["receive"].exitcode == 0] += 1
        if sides[victim].exitcode != -9:
            return print(outcomes[True], outcomes[False])


if __name__ == "__main__":
    main(*sys.argv[1:])
