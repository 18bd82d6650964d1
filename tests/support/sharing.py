"""Other processes for the tests of shared memory, and what those run."""

import ast
import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import devbuf
from support import PATIENCE, ROOT, noise

DATA = noise(1024)
SHARED_KINDS = ["device", "pinned", "host"]


def shared(data, device, kind="device"):
    buffer = devbuf.Buffer(len(data), device, kind=kind, shareable=True)
    buffer.copy_from(data)
    return buffer


def descriptors():
    """What each of this process's descriptors is."""
    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            found.append(os.readlink(f"/proc/self/fd/{name}"))
    return found


def traces():
    """How many descriptors and mappings of shared memory, or of a GPU's, this process has."""
    places = [*descriptors(), *Path("/proc/self/maps").read_text().splitlines()]
    on_gpu = places.count("/dev/nvidiactl")
    return on_gpu + sum("memfd:devbuf" in it or "memfd:test_gpu" in it for it in places)


def has_driver():
    return "libcuda" in Path("/proc/self/maps").read_text()


def swap(memory, value):
    """Returns what it was, having filled it."""
    before = bytearray(memory.nbytes)
    devbuf.copy(before, memory)
    devbuf.fill(memory, value)
    return bytes(before), memory.kind


def swap_from_queue(inbox, outbox):
    outbox.put(swap(inbox.get(), b"q"))


def put_new(outbox, data):
    outbox.put(shared(data, "cpu"))


def put_new_and_answer_slowly(outbox, data):
    """As if the system had paused the serving thread just before it sends the descriptor."""
    send = socket.socket.sendmsg
    socket.socket.sendmsg = lambda *arguments: time.sleep(0.2) or send(*arguments)
    put_new(outbox, data)


def hand_over_by(method):
    context, buffer = multiprocessing.get_context(method), shared(DATA, "cpu")
    inbox, outbox = context.Queue(), context.Queue()
    children = [
        context.Process(target=swap, args=(buffer[:4], b"a")),
        context.Process(target=swap_from_queue, args=(inbox, outbox)),
        context.Process(target=put_new, args=(outbox, b"last words")),
    ]
    for child in children[:2]:
        child.start()
    inbox.put(buffer[4:8])
    assert outbox.get(timeout=PATIENCE) == (DATA[4:8], "host")
    children[2].start()
    assert outbox.get(timeout=PATIENCE).tobytes() == b"last words"
    for child in children:
        child.join()
    assert buffer.tobytes() == b"aaaaqqqq" + DATA[8:]
    # This worker ends as soon as it has sent its result.
    with context.Pool(1, maxtasksperchild=1) as pool:
        assert pool.apply_async(shared, (DATA, "cpu")).get(PATIENCE).tobytes() == DATA


class Peer:
    """An unrelated process. Calling it runs a statement there, or gives an expression's value."""

    def __init__(self, **environment):
        path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
        self.process = subprocess.Popen(
            [sys.executable, "-m", "support.sharing"],
            env={**os.environ, "PYTHONPATH": path, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __call__(self, code):
        print(repr(code), file=self.process.stdin, flush=True)
        return ast.literal_eval(self.process.stdout.readline())

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.communicate()
        assert self.process.returncode in (0, -9)


def serve():
    names = {**globals(), "Buffer": devbuf.Buffer}
    for line in sys.stdin:
        code = ast.literal_eval(line)
        is_expression = isinstance(ast.parse(code).body[0], ast.Expr)
        try:
            result = (eval if is_expression else exec)(code, names)
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
        print(repr(result), flush=True)


if __name__ == "__main__":
    serve()
