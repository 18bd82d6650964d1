"""docs/examples/server.py at full size, with its clients in another process."""

import asyncio
import itertools
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from messages import SIZE, STREAMS, TASKS, make_frames, senders
from peers import example

import devbuf
from devbuf._cli.harness import summarise

server = example("server")
EACH = 20


def run_clients(path):
    """For each line of input, connects and sends. Prints the seconds that it took."""
    messages = [server.encode(make_frames(False, seed)) for seed in range(TASKS)]

    def talk(connection, message, times):
        for _ in range(times):
            connection.sendall(message)
            assert connection.recv(4, socket.MSG_WAITALL) == server.LENGTH.pack(SIZE)

    for _ in sys.stdin:
        connections = [socket.socket(socket.AF_UNIX) for _ in messages]
        for connection in connections:
            connection.connect(path)
        with ThreadPoolExecutor(TASKS) as pool:
            for times in (1, EACH):  # the first is to warm up
                start = time.perf_counter()
                list(pool.map(talk, connections, messages, [times] * TASKS))
                seconds = time.perf_counter() - start
        for connection in connections:
            connection.close()
        print(seconds, flush=True)


def handler_for(make_stream, make_sender):
    """The example's, on the same pinned memory, with a baseline in place of the Writer."""
    streams = itertools.cycle([make_stream() for _ in range(STREAMS)])

    async def handle(connection, dst, _):
        stream, inbox = next(streams), np.asarray(devbuf.Buffer(2 * SIZE, kind="pinned"))
        send = None
        with connection:
            async for frames in server.messages(connection, inbox):
                # Every message has the same layout, so a baseline is spared making its views again.
                send = send or make_sender(stream, dst, frames)
                await send()
                await asyncio.get_running_loop().sock_sendall(connection, server.LENGTH.pack(SIZE))

    return handle


def serving(peers):
    handlers = {"devbuf": server.handle}
    for side, makers in senders(peers.names).items():
        if not side.startswith("devbuf"):
            handlers[side] = handler_for(*makers)
    dsts, samples = [devbuf.Buffer(SIZE) for _ in range(TASKS)], {side: [] for side in handlers}
    expected = [b"".join(make_frames(False, seed)) for seed in range(TASKS)]
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen(TASKS)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen([sys.executable, __file__, f"{folder}/socket"], **pipes) as clients:
            for _, side in itertools.product(range(3), handlers):
                for dst in dsts:
                    dst.fill(0)
                clients.stdin.write(b"\n")
                asyncio.run(server.serve(listener, dsts, handlers[side]))
                samples[side].append(float(clients.stdout.readline()) / (EACH * TASKS))
                assert [dst.tobytes() for dst in dsts] == expected, side
    yield summarise("server: a message of 256 frames from a socket", samples, nbytes=SIZE)


if __name__ == "__main__":
    run_clients(sys.argv[1])
